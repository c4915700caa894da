"""Serializes a value into a *treespec*, which is its structure as msgpack, and *blocks* of raw memory; and back.

`encode` and `decode` are the entry points, and `nodes` defines the format. Blocks are the value's own memory, and are
not copied. Unless `allow_pickle` is on, a receiver runs no code that the sender has chosen.
"""
