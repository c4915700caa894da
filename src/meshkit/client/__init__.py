"""A rank's side of the master, and the other clients that a master has: stores, torchrun's agents and commands.

Read `client`, `watchdog` and `membership` first.
"""
