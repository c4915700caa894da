"""Links, which carry ordered bytes from one rank to another: over shared memory, a socket, or the master's relay."""
