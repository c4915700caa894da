"""What the commands share: flags are read as settings are, and errors end in one line."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable
from typing import TypeVar

from meshkit import settings
from meshkit.errors import ConfigError, MeshError
from meshkit.text import printable

T = TypeVar("T")


def typed(parse: Callable[[str], T]) -> Callable[[str], T]:
    def read(text: str) -> T:
        try:
            return settings.read("value", text, parse)
        except ConfigError as error:
            raise argparse.ArgumentTypeError(str(error).removeprefix("value=")) from None

    return read


def add_script(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", "--module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument("script")
    parser.add_argument("args", nargs=argparse.REMAINDER, help="passed on to the script")


def check_script(arguments: argparse.Namespace) -> None:
    if not (arguments.module or os.path.exists(arguments.script)):
        cure = "Give only the script" if arguments.script.startswith("python") else "For a module, add -m"
        raise ConfigError(f"there is no file '{printable(arguments.script)}'. {cure}")


def exit_code_of(program: str, command: Callable[[], int]) -> int:
    try:
        code = command()
        if sys.stdout:
            sys.stdout.flush()
        return code
    except BrokenPipeError:  # as with `| head`. Python would flush again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 141
    except MeshError as error:
        print(f"{program}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
