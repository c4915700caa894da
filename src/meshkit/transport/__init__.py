"""Ordered bytes from one rank to another: over shared memory, a socket, or the relay."""
