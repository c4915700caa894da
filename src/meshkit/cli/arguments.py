"""What the commands share: flags are read as settings are, and errors end in one line."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from meshkit import settings
from meshkit.errors import ConfigError, MeshError

T = TypeVar("T")


def typed(parse: Callable[[str], T]) -> Callable[[str], T]:
    def read(text: str) -> T:
        try:
            return settings.read("value", text, parse)
        except ConfigError as error:
            raise argparse.ArgumentTypeError(str(error).removeprefix("value=")) from None

    return read


def token_in_file(path: str) -> str:
    try:
        token = settings.tidy(Path(settings.readable_file(path)).read_text(encoding="utf-8-sig"))
    except UnicodeError:
        raise ValueError("expected a text file") from None
    if not token:
        raise ValueError("the file is empty")
    return settings.short_text(token)


def exit_code_of(program: str, command: Callable[[], int]) -> int:
    try:
        return command()
    except MeshError as error:
        print(f"{program}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
