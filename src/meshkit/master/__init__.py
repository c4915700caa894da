"""The master: a state machine without I/O (`state`) inside a gRPC shell (`server`)."""
