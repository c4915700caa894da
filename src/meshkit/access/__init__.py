"""Who gets in: the secret that a process shares with its master, and the proofs that it knows it."""
