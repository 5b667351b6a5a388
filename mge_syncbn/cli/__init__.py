"""The `mge-syncbn` command.

Each sub-command is a module whose `add_parser(subparsers)` sets the default `handler`: a function
from the parsed arguments to the exit status.
"""

import argparse
from collections.abc import Sequence

from mge_syncbn.cli import check, explain, run

_COMMANDS = (run, explain, check)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="mge-syncbn", description="Fused synchronized batch norm, from a subgraph compiler."
    )
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in _COMMANDS:
        command.add_parser(subparsers)
    arguments = parser.parse_args(argv)
    return arguments.handler(arguments)
