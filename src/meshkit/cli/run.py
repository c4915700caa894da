"""Runs a script as several ranks on this host."""

from __future__ import annotations

import argparse
import signal
import sys

from meshkit import settings
from meshkit.cli.arguments import add_script, check_script, typed
from meshkit.errors import ConfigError


class _Signalled(BaseException):
    """The launcher has got a signal that ends the launch."""

    def __init__(self, number: int) -> None:
        self.number = number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-n", "-np", "--nprocs", type=typed(settings.rank_count), required=True, metavar="N", help="ranks"
    )
    parser.add_argument(
        "--keep-going",
        action="store_true",
        help="let the other ranks run on after a failure, as shrink() needs",
    )
    parser.add_argument(
        "--respawn",
        type=typed(settings.integer(0, settings.MAX_WORLD_SIZE)),
        metavar="N",
        help="replace up to N ranks that fail in the first loop of steps(). Succeeds if the job finishes",
    )
    add_script(parser)


def _announce(news: str) -> None:
    print(f"meshkit run: {news}", file=sys.stderr, flush=True)


def main(arguments: argparse.Namespace) -> int:
    from meshkit.launch.processes import LocalRanks

    given = settings.Settings.load({})  # one complaint about a bad variable, and not one from each rank
    check_script(arguments)
    is_part = bool(given.master and given.job and given.world_size)
    if not is_part and (given.world_size or 0) > arguments.nprocs:
        raise ConfigError(
            f"MESHKIT_WORLD_SIZE={given.world_size} is more than these {arguments.nprocs} ranks, and they can find the "
            f"rest only with {'MESHKIT_JOB' if given.master else 'MESHKIT_MASTER'} set. For a job of its own, unset it"
        )

    def interrupt(number: int, frame: object) -> None:
        raise _Signalled(number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, interrupt)
    try:
        with LocalRanks(arguments.nprocs, arguments.respawn or 0, is_part, given.liveness_timeout, _announce) as ranks:
            for number in (signal.SIGUSR1, signal.SIGUSR2):  # how schedulers warn that time is nearly up
                signal.signal(number, lambda number, frame: ranks.pass_on(number))
            try:
                ranks.start(_command(arguments))
                failure = ranks.wait(arguments.keep_going) if arguments.respawn is None else ranks.wait_and_respawn()
            except _Signalled as signalled:
                ranks.stop(signalled.number)  # a second signal cuts this short
                raise
    except _Signalled as signalled:
        return 128 + signalled.number
    if failure is None:
        return 0
    _announce(str(failure) if arguments.respawn is None else f"the job failed, since {failure}")
    # As a shell does, it reports a death by a signal as 128 plus that signal's number.
    return failure.status if failure.status > 0 else 128 - failure.status


def _command(arguments: argparse.Namespace) -> list[str]:
    python = [sys.executable, "-m"] if arguments.module else [sys.executable]
    return [*python, arguments.script, *arguments.args]
