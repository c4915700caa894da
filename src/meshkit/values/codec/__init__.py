"""Turns values into a treespec and blocks of raw memory, and back. `encode` and `decode` are its entries."""
