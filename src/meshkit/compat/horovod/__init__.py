"""Horovod's interface on meshkit: import `.torch` or `.keras` as `hvd`. See docs/migrating/horovod.md."""
