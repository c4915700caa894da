"""Values to bytes and back: msgpack for the structure, with array and tensor memory outside it, uncopied."""
