"""What the commands share: flags are read as settings are, and errors end in one line."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from collections.abc import Callable
from typing import TypeVar

from meshkit import settings
from meshkit.errors import ConfigError, MeshError
from meshkit.text import printable

T = TypeVar("T")


def typed(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Turns one of the settings' parsers into a `type` for argparse."""

    def read(text: str) -> T:
        try:
            return settings.read("value", text, parse)
        except ConfigError as error:
            raise argparse.ArgumentTypeError(str(error).removeprefix("value=")) from None

    return read


def add_script(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments that name a script or a module to run, and its own arguments."""
    parser.add_argument("-m", "--module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument("script")
    parser.add_argument("args", nargs=argparse.REMAINDER, help="passed on to the script")


def check_script(arguments: argparse.Namespace) -> None:
    """Raises ConfigError if the script does not exist."""
    if not (arguments.module or os.path.exists(arguments.script)):
        hint = "Give only the script" if arguments.script.startswith("python") else "For a module, add -m"
        raise ConfigError(f"there is no file '{printable(arguments.script)}'. {hint}")


def exit_code_of(program: str, command: Callable[[], int]) -> int:
    """Runs a command, and returns its exit code. An error of meshkit's is printed as one line."""
    try:
        code = command()
        if sys.stdout:
            sys.stdout.flush()
        return code
    except BrokenPipeError:  # as with `| head`. Python would flush again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 128 + signal.SIGPIPE
    except MeshError as error:
        print(f"{program}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
