"""Pytrees, the operations on them, and the codec: msgpack for the structure, and arrays' memory uncopied."""
