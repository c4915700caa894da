"""Runs an unchanged script with meshkit.watch(). Under torchrun: torchrun ... -m meshkit watch train.py"""

from __future__ import annotations

import argparse
import os
import runpy
import sys
import types
from pathlib import Path

from meshkit.cli.arguments import add_script, check_script
from meshkit.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_script(parser)


def main(arguments: argparse.Namespace) -> int:
    """Only checks the arguments. `run_script` follows outside the command's handling of errors."""
    if arguments.script == "torchrun":
        raise ConfigError("torchrun comes first: torchrun ... -m meshkit watch train.py")
    check_script(arguments)
    return 0


def run_script(arguments: argparse.Namespace) -> None:
    """Starts watching, and runs the script as `python` would.

    The script stays `__main__` after its last line, for its threads and exit handlers. With `runpy`'s public functions
    it would not.
    """
    from meshkit.process import exits
    from meshkit.watching.torch.starting import wake_watcher, watch

    watch()
    path = os.path.abspath(arguments.script)
    sys.argv = [arguments.script, *arguments.args]
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.getcwd() if arguments.module else os.path.dirname(os.path.realpath(path))
    script = types.ModuleType("__main__")
    sys.modules["__main__"] = script
    try:
        if arguments.module:
            runpy._run_module_as_main(arguments.script)  # type: ignore[attr-defined]
        else:
            script.__file__ = path
            exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(script))
    except BaseException as error:
        exits.note_ending(error)
        wake_watcher()  # if a peer has crashed, the launcher is about to stop this process
        raise
    exits.note_ending(None)
