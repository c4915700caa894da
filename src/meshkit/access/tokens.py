"""Finds the secret that a process shares with its master: a token that the user has given, or else the user's own."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import secrets
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from meshkit.errors import ConfigError
from meshkit.process import interrupts
from meshkit.settings import Settings, read, token_in_file
from meshkit.text import printable

_FILE_NAME = "token"
# For a user whose home cannot be written. TMPDIR is left out, since it often differs between one user's processes.
_HOST_FOLDERS = ("/tmp", "/dev/shm", "/var/tmp")


@dataclasses.dataclass(frozen=True)
class Secret:
    """The key that a process proves to its master, and where it has come from."""

    # Empty with `auth=off`.
    key: str = dataclasses.field(repr=False)
    # A phrase for messages, such as "the token in MESHKIT_TOKEN".
    origin: str
    # It is the one in the user's own file, which other hosts may not have.
    is_own: bool = False


def secret_of(settings: Settings) -> Secret:
    """Returns the secret that the settings choose. The user's own is made when it is first needed."""
    given = [name for name in ("token", "token_file") if getattr(settings, name)]
    if not settings.auth:
        given.append("auth")
    # A keyword or a flag beats a variable, whichever of the three settings each is for.
    given = [name for name in given if settings.sources.get(name, name) == name] or given
    sources = [settings.sources.get(name, name) for name in given]
    if len(given) > 1:
        raise ConfigError(f"{' and '.join(sources)} each say which secret to use. Keep only one")
    if not settings.auth and given == ["auth"]:
        return Secret("", f"no secret, since {sources[0]} is off")
    if settings.token and given == ["token"]:
        hint = ", which is a file's path: for that, use MESHKIT_TOKEN_FILE" if os.path.isfile(settings.token) else ""
        return Secret(settings.token, f"the token in {sources[0]}{hint}")
    if settings.token_file:
        token = read(sources[0], settings.token_file, token_in_file)
        return Secret(token, f"the token in {printable(settings.token_file)}")
    return _own_secret()


def _own_secret() -> Secret:
    failures = []
    for folder, owners in _candidate_folders():
        path = folder / _FILE_NAME
        try:
            _make_private_folder(folder, owners)
            if not path.exists():
                _create(path)
        except OSError as error:
            interrupts.reraise_interrupt(error)
            failures.append(f"{printable(str(folder))}: {error.strerror}")
            continue
        try:
            return Secret(token_in_file(str(path)), f"this user's own secret in {printable(str(path))}", is_own=True)
        except ValueError as error:
            raise ConfigError(f"this user's own secret in {printable(str(path))} cannot be used: {error}") from None
    raise ConfigError(f"there is no place for this user's own secret ({'; '.join(failures)}). Set MESHKIT_TOKEN")


def _candidate_folders() -> Iterator[tuple[Path, set[int]]]:
    """Yields the folders to try for the user's own secret, each with the users who may own it."""
    user = os.geteuid()
    home = os.path.expanduser("~")
    config = os.environ.get("XDG_CONFIG_HOME", "")
    config = config if os.path.isabs(config) else os.path.join(home, ".config")
    if os.path.isabs(config):  # a user may have no home
        # A network file system may show all of a home as some other user's.
        yield Path(config, "meshkit"), {user, os.stat(home).st_uid} if os.path.isdir(home) else {user}
    for folder in _HOST_FOLDERS:
        yield Path(folder, f"meshkit-secret-{user}"), {user}


def _make_private_folder(folder: Path, owners: set[int]) -> None:
    """Makes a folder if need be. Raises OSError for one in which another user could have planted a secret."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    for status in (folder.lstat(), folder.stat()):
        if status.st_uid not in owners:
            raise PermissionError(0, "it is another user's")
    if status.st_mode & stat.S_IWOTH:
        raise PermissionError(0, "every user can write to it")


def _create(path: Path) -> None:
    """Writes a new secret. Of many processes that do so at once, on any hosts, one wins, and none sees half a file."""
    descriptor, draft = tempfile.mkstemp(prefix=".draft-", dir=path.parent)
    try:
        with open(descriptor, "w") as file:
            file.write(secrets.token_hex() + "\n")
            file.flush()
            os.fsync(descriptor)
        with contextlib.suppress(FileExistsError):
            os.link(draft, path)  # unlike a rename it replaces nothing, also on NFS
    finally:
        os.unlink(draft)
