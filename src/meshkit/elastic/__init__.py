"""Steps that survive the loss of ranks, and take in new ones."""
