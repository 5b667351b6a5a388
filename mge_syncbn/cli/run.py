"""`mge-syncbn run`: start a script on several ranks, through MPICH's mpiexec."""

from __future__ import annotations

import argparse
import fcntl
import functools
import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from importlib.util import find_spec
from pathlib import Path

from mge_syncbn.cli import afresh, restore, values, watch
from mge_syncbn.comm import environment

LOOPBACK = {"UCX_TLS": "self,sm", "FI_TCP_IFACE": "lo", "GLOO_SOCKET_IFNAME": "lo"}
_BARE_PYTHON = (sys.executable, "-I", "-S")
_OF_ONE_JOB = (environment.CLAIM_VARIABLE, environment.FOLDER_VARIABLE, watch.STARTER_VARIABLE)


def add_parser(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "run",
        help="start a script on several MPI ranks",
        description="Start a Python script on several MPI ranks. A failure on one ends them all.",
    )
    parser.add_argument(
        "-n", "--ranks", type=values.count, required=True, help="how many, over all hosts"
    )
    parser.add_argument(
        "--hosts",
        metavar="HOST[:RANKS],...",
        help="hosts that ssh reaches, with the same paths (default: this machine, over loopback)",
    )
    parser.add_argument("--iface", help="the network interface that joins the hosts")
    parser.add_argument(
        "command",
        nargs=argparse.PARSER,
        metavar="SCRIPT",
        help="the script, then its own arguments",
    )
    parser.set_defaults(handler=functools.partial(_start, parser))


def host_settings(hosts: str, iface: str | None) -> tuple[list[str], dict[str, str]]:
    """The options for mpiexec, and the environment that keeps MPI on the chosen network."""
    if iface is None:
        return ["-hosts", hosts], {}
    variables = ("UCX_NET_DEVICES", "FI_TCP_IFACE", "GLOO_SOCKET_IFNAME")
    return ["-hosts", hosts, "-iface", iface], dict.fromkeys(variables, iface)


def find_mpiexec(kind: str) -> str | None:
    """A launcher of MPICH, preferably the one that was installed with this Python's packages."""
    folders = [sysconfig.get_path("scripts"), *os.get_exec_path()]
    return shutil.which(f"mpiexec.{kind}", path=os.pathsep.join(folders))


def gforker_command(mpiexec: str, count: int) -> list[str]:
    return [*_BARE_PYTHON, afresh.__file__, mpiexec, "-n", str(count)]


def _start(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    command = arguments.command
    if arguments.iface and not arguments.hosts:
        parser.error("--iface needs --hosts")
    if not os.path.isfile(command[0]):
        parser.error(f"there is no script {command[0]!r}")
    try:
        environment.timeout()
    except ValueError as error:
        parser.error(str(error))
    # Hydra reaches other hosts, and listens on every interface even when it has none to reach.
    mpiexec = find_mpiexec("hydra" if arguments.hosts else "gforker")
    if mpiexec is None or find_spec("mpi4py") is None:
        parser.error('MPICH or mpi4py is missing. Install the extra "mpi": pip install ".[mpi]"')

    # As JSON, because mpiexec would take an argument ":" for the start of a second program.
    program = [sys.executable, "-m", "mge_syncbn.cli.rank", json.dumps(command)]
    inherited = {name: text for name, text in os.environ.items() if name not in _OF_ONE_JOB}
    if not arguments.hosts:
        return _run_here(mpiexec, arguments.ranks, program, LOOPBACK | inherited)
    options, variables = host_settings(arguments.hosts, arguments.iface)
    launch = [mpiexec, *options, "-n", str(arguments.ranks), *program]
    os.execve(mpiexec, launch, variables | inherited)


def _run_here(mpiexec: str, count: int, program: list[str], variables: dict[str, str]) -> int:
    with tempfile.TemporaryDirectory(prefix="mge-syncbn-") as folder:
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX)
        job = {
            "MPI_LOCALNRANKS": str(count),
            environment.FOLDER_VARIABLE: folder,
            watch.STARTER_VARIABLE: str(os.getpid()),
        }
        streams = [fcntl.fcntl(stream, fcntl.F_DUPFD) for stream in (1, 2)]  # these are inherited
        description = Path(folder, "program.json")
        description.write_text(json.dumps([program, variables | job, streams]))
        launch = [*gforker_command(mpiexec, count), *_BARE_PYTHON, restore.__file__]
        # Signals go to the launcher's process group, where only the ranks' parents take them.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, watch.FORWARDED)
        launcher = subprocess.Popen(
            [*launch, str(description)],
            env={name: text for name, text in variables.items() if name == "LD_LIBRARY_PATH"},
            close_fds=False,
            start_new_session=True,
        )
        for number in watch.FORWARDED:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, lambda number, _: os.killpg(launcher.pid, number))
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        code = launcher.wait()
        if (failure := Path(folder, watch.FAILURE_FILE)).is_symlink():
            return int(os.readlink(failure))
    return code if code >= 0 else 128 - code
