"""Horovod's interface on meshkit: import `.torch`, `.tensorflow` or `.keras` as `hvd`.

The modules here are what those have in common, and import no framework. See docs/migrating/horovod.md.
"""

from meshkit.compat.horovod._run import run

__all__ = ["run"]
