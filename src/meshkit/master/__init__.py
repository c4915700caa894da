"""The master, which introduces ranks to each other and tells them who has failed.

It is a state machine without I/O (`state_machine`) inside a gRPC shell (`server`). Read `state_machine`, `lobby` and
`attempt` first.
"""
