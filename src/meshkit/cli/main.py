"""The command `meshkit`. Each subcommand is a module with `add_arguments` and `main`, whose docstring is its help."""

from __future__ import annotations

import argparse

from meshkit.cli import doctor, run, status, trace, watch
from meshkit.cli.arguments import exit_code_of
from meshkit.version import __version__


def main() -> int:
    parser = argparse.ArgumentParser(prog="meshkit", description="Rendezvous and collectives for training scripts.")
    parser.add_argument("--version", action="version", version=f"meshkit {__version__}")
    commands = parser.add_subparsers(dest="name", required=True, metavar="COMMAND")
    for module in (run, watch, status, trace, doctor):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(main=module.main)
    arguments = parser.parse_args()
    code = exit_code_of(f"meshkit {arguments.name}", lambda: arguments.main(arguments))
    if arguments.name == "watch" and not code:  # here, because the script's exceptions are not the command's
        watch.run_script(arguments)
    return code
