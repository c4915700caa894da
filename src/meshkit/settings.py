"""The settings, and the parsers for their values. Each setting is a keyword of `init` and a variable `MESHKIT_<NAME>`.

A parser takes text, and raises ValueError with what it expected. `read` turns that into a ConfigError.
"""

from __future__ import annotations

import dataclasses
import difflib
import math
import operator
import os
import re
import shlex
import stat
from collections.abc import Callable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

from meshkit.addresses import Address, SecureAddress, parse_address, parse_port
from meshkit.errors import ConfigError
from meshkit.text import format_size, printable

T = TypeVar("T")

MAX_WORLD_SIZE = 1 << 20
MIN_MESSAGE_SIZE = 64 << 10
MIN_LIVENESS_TIMEOUT = 1.0
DEFAULT_JOIN_TIMEOUT = 600.0
NO_FOLDER = "none"

# Kubernetes gives every pod such variables for a service called meshkit or meshkit-master.
_KUBERNETES_SERVICE = re.compile(r"(\w+_)?(SERVICE_(HOST|PORT\w*)|PORT(_\d+_\w+)?)")
# To ignore a variable with such a word would leave a job open, in the clear, or mixed with another.
_SECURITY_WORDS = re.compile(r"TOKEN|SECRET|PASSW|AUTH|TLS|SSL|CERT|JOB|_(CA|KEY|NAME|RUN_ID)(_|$)")
_SIZE_UNITS = {
    prefix + suffix: 1024**power
    for power, prefix in enumerate(["", "k", "m", "g", "t"])
    for suffix in (["", "b", "i", "ib"] if prefix else ["", "b", "bytes"])
}
_TIME_UNITS = {
    name: seconds
    for seconds, names in [
        (0.001, ["ms"]),
        (1, ["", "s", "sec", "secs", "second", "seconds"]),
        (60, ["m", "min", "mins", "minute", "minutes"]),
        (3600, ["h", "hr", "hour", "hours"]),
    ]
    for name in names
}


def _quantity(text: str, units: Mapping[str, float], expected: str) -> float:
    """Parses a number with an optional unit, and returns it in the base unit."""
    match = re.fullmatch(r"([\d_]*\.?\d+(?:e[+-]?\d{1,2})?)\s*([a-z]*)", text.lower())
    if not match or match[2] not in units:
        raise ValueError(f"expected {expected}")
    return float(match[1]) * units[match[2]]


def size(lowest: int, highest: int) -> Callable[[str], int]:
    """Returns a parser for a size in bytes, such as 64MiB, within the given bounds."""

    def parse(text: str) -> int:
        count = int(_quantity(text, _SIZE_UNITS, "a size such as 64MiB"))
        if not lowest <= count <= highest:
            raise ValueError(f"expected a size from {format_size(lowest)} to {format_size(highest)}")
        return count

    return parse


def duration(text: str) -> float:
    """Parses a time in seconds. "none" gives infinity."""
    if text.lower() in ("none", "off", "never", "inf"):
        return math.inf
    seconds = duration_or_zero(text)
    if seconds <= 0:
        raise ValueError("expected a time above zero, or 'none' for no limit")
    return seconds


def duration_or_zero(text: str) -> float:
    return _quantity(text, _TIME_UNITS, "a time such as 90, 90s or 5m")


def liveness(text: str) -> float:
    seconds = duration(text)
    if not MIN_LIVENESS_TIMEOUT <= seconds <= 86400:
        raise ValueError("expected a time from 1s to 24h")
    return seconds


def integer(lowest: int, highest: int) -> Callable[[str], int]:
    """Returns a parser for a whole number within the given bounds."""

    def parse(text: str) -> int:
        if not re.fullmatch(r"[+-]?\d{1,18}", text) or not lowest <= int(text) <= highest:
            raise ValueError(f"expected a whole number from {lowest} to {highest:,}")
        return int(text)

    return parse


rank_number = integer(0, MAX_WORLD_SIZE - 1)
rank_count = integer(1, MAX_WORLD_SIZE)
message_size = size(MIN_MESSAGE_SIZE, 2**31 - 1)


def switch(text: str) -> bool:
    if text.lower() in ("1", "true", "on", "yes", "y"):
        return True
    if text.lower() in ("0", "false", "off", "no", "n"):
        return False
    raise ValueError("expected on or off")


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"expected one of {', '.join(choices)}")
        return text.lower()

    return parse


def _auto_on_off(text: str) -> str:
    if text.lower() == "auto":
        return "auto"
    try:
        return "on" if switch(text) else "off"
    except ValueError:
        raise ValueError("expected auto, on or off") from None


def short_text(text: str) -> str:
    if len(text.encode()) > 1024:
        raise ValueError("expected at most 1 KiB of text")
    return text


def port_range(text: str) -> range:
    ports = [parse_port(part) for part in re.split(r"\s*(?:-|:|,|\.\.)\s*", text.strip("()[]"))]
    if len(ports) > 2 or ports[0] > ports[-1]:
        raise ValueError("expected a range such as 40000-40100")
    return range(ports[0], ports[-1] + 1)


def readable_file(text: str) -> str:
    path = os.path.abspath(os.path.expanduser(text))
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        raise ValueError("expected the path of a readable file")
    return path


def token_in_file(path: str) -> str:
    """Returns the token in a file, which other users must not be able to read."""
    file = Path(readable_file(path))
    if file.stat().st_mode & stat.S_IROTH:
        raise ValueError(f"every user can read it. Run: chmod 600 {printable(shlex.quote(str(file)))}")
    token = tidy(file.read_text(encoding="utf-8-sig", errors="replace"))
    if not token:
        raise ValueError("the file is empty")
    if "\ufffd" in token or not token.isprintable():
        raise ValueError("expected one line of text in UTF-8")
    return short_text(token)


def token_file(text: str) -> str:
    """Checks that a file holds a token, and returns its absolute path."""
    token_in_file(text)
    return readable_file(text)


def folder_or_none(text: str) -> str:
    if "\0" in text:
        raise ValueError("expected the path of a folder, or 'none'")
    return NO_FOLDER if text.lower() in (NO_FOLDER, "off") else os.path.abspath(os.path.expanduser(text))


def whole_number(name: str, value: Any, lowest: int, highest: int | None = None) -> int:
    """Returns a function's argument as an int, or raises ConfigError. Unlike a setting, it may not be text."""
    if hasattr(value, "__index__") and not isinstance(value, bool):
        number = operator.index(value)
        if lowest <= number and (highest is None or number <= highest):
            return number
    limit = "up" if highest is None else f"to {highest:,}"
    raise ConfigError(f"{name} must be a whole number from {lowest} {limit}, not {value!r:.100}")


def tidy(value: object) -> str:
    """Returns a value as text, without the spaces, quotes and marks that shells and editors leave. "" means unset."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    elif isinstance(value, range) and value:
        value = f"{value[0]}-{value[-1]}"
    text = "" if value is None else str(value).removeprefix("\ufeff").strip()
    if len(text) >= 2 and text[0] == text[-1] and text[0] in "'\"":
        text = text[1:-1].strip()
    return text


def read(name: str, value: object, parse: Callable[[str], T]) -> T:
    """Parses one value. `name` is the variable, keyword or flag as the user wrote it."""
    try:
        return parse(tidy(value))
    except ValueError as error:
        # What is given for a token's file may be the token itself.
        is_secret = name.lower().endswith("token") or ("token" in name.lower() and os.sep not in tidy(value))
        shown = "" if is_secret else f"='{printable(tidy(value), 100)}'"
        raise ConfigError(f"{name}{shown} is not valid: {error}") from None


def _setting(default: T, parse: Callable[[str], object], secret: bool = False) -> T:
    return dataclasses.field(default=default, metadata={"parse": parse}, repr=not secret)


@dataclasses.dataclass(frozen=True)
class Settings:
    """The values of all settings. docs/settings.md says what each does."""

    master: Address | None = _setting(None, parse_address)
    rank: int | None = _setting(None, rank_number)
    world_size: int | None = _setting(None, rank_count)
    job: str | None = _setting(None, short_text)
    token: str | None = _setting(None, short_text, secret=True)
    token_file: str | None = _setting(None, token_file)
    auth: bool = _setting(True, switch)
    transport: str = _setting("auto", one_of("auto", "tcp", "relay"))
    timeout: float = _setting(math.inf, duration)
    join_timeout: float | None = _setting(None, duration)
    liveness_timeout: float = _setting(60.0, liveness)
    stall_warning: float = _setting(30.0, duration)
    report_dir: str | None = _setting(None, folder_or_none)
    max_message_size: int = _setting(64 << 20, message_size)
    max_payload_size: int = _setting(16 << 30, size(1, 1 << 50))
    use_proxy: bool = _setting(False, switch)
    allow_pickle: bool = _setting(False, switch)
    check_tags: bool = _setting(True, switch)
    progress: bool = _setting(False, switch)
    nccl: str = _setting("auto", _auto_on_off)
    interface: str | None = _setting(None, short_text)
    port_range: range | None = _setting(None, port_range)
    tls_ca: str | None = _setting(None, readable_file)
    tls_cert: str | None = _setting(None, readable_file)
    tls_key: str | None = _setting(None, readable_file)
    # For each setting that was given, the keyword or variable that gave it.
    sources: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False, compare=False)

    def __post_init__(self) -> None:
        if bool(self.tls_cert) != bool(self.tls_key):
            raise ConfigError("tls_cert and tls_key go together: set both, or neither")

    @property
    def tls(self) -> bool:
        return bool(self.tls_ca or self.tls_cert) or isinstance(self.master, SecureAddress)

    @classmethod
    def load(cls, arguments: Mapping[str, object], keeping: Settings | None = None) -> Settings:
        """Reads the settings: an argument beats a variable, which beats the default.

        What was given as an argument for `keeping` still counts, and beats both.
        """
        _check_keywords(arguments)
        _check_variables()
        values: dict[str, Any] = {}
        sources = {}
        for name, parse in _PARSERS.items():
            if keeping and keeping.sources.get(name) == name:
                values[name], sources[name] = getattr(keeping, name), name
                continue
            variable = f"MESHKIT_{name.upper()}"
            for source, value in ((name, arguments.get(name)), (variable, os.environ.get(variable))):
                if tidy(value):
                    values[name], sources[name] = read(source, value, parse), source
                    break
        return cls(**values, sources=sources)


_PARSERS = {field.name: field.metadata["parse"] for field in dataclasses.fields(Settings) if field.metadata}
_VARIABLES = {f"MESHKIT_{name.upper()}" for name in _PARSERS}
_SECURITY_VARIABLES = sorted(filter(_SECURITY_WORDS.search, _VARIABLES))


def _check_keywords(arguments: Mapping[str, object]) -> None:
    for name in arguments:
        if name not in _PARSERS:
            close = difflib.get_close_matches(name, _PARSERS, n=1)
            hint = f"did you mean {close[0]}?" if close else f"the settings are {', '.join(_PARSERS)}"
            raise ConfigError(f"there is no setting called {name!r}: {hint}")


def _check_variables() -> None:
    """Raises ConfigError for a misspelt variable that would not be safe to ignore."""
    for variable, meant in unknown_variables().items():
        if (_SECURITY_WORDS.search(variable.upper()) or meant in _SECURITY_VARIABLES) and tidy(os.environ[variable]):
            hint = f"did you mean {meant}?" if meant else f"those are {', '.join(_SECURITY_VARIABLES)}"
            raise ConfigError(
                f"{printable(variable, 100)} is no setting, but looks like one for a token, TLS or the job's "
                f"name: {hint}"
            )


def unknown_variables() -> dict[str, str | None]:
    """Returns each MESHKIT_* variable that is no setting, with the one that may be meant."""
    known = [name.upper() for name in _PARSERS]
    unknown = {}
    for variable in sorted({name for name in os.environ if name.upper().startswith("MESHKIT_")} - _VARIABLES):
        name = variable.upper().removeprefix("MESHKIT_")
        if not _KUBERNETES_SERVICE.fullmatch(name):
            close = difflib.get_close_matches(name.removesuffix("_ADDR"), known, n=1, cutoff=0.8)
            unknown[variable] = f"MESHKIT_{close[0]}" if close else None
    return unknown


def master_in_environment() -> Address | None:
    value = os.environ.get("MESHKIT_MASTER")
    return read("MESHKIT_MASTER", value, parse_address) if tidy(value) else None
