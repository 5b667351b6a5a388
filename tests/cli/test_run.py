import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from mge_syncbn.cli import main, run
from mge_syncbn.comm.environment import FOLDER_VARIABLE
from tests.ranks import HANG_SECONDS, on_ranks, run_script, try_on_ranks


def test_the_script_runs_as_python_would_run_it(tmp_path):
    (tmp_path / "neighbour.py").write_text("")
    script = tmp_path / "a script.py"
    script.write_text(
        "import json, os, sys, neighbour\n"
        "from mge_syncbn.comm.environment import local_rank_count\n"
        "line = json.dumps([__name__, sys.argv, local_rank_count()]) + '\\n'\n"
        "os.write(1, line.encode())\n"
    )
    arguments = ["-n", "7", "--help", ":", "--", "two words", "$(echo x); 'é\"\n", ""]
    finished = run_script(2, script, *arguments)
    assert (finished.returncode, finished.stderr) == (0, "")
    seen = [json.loads(line) for line in finished.stdout.splitlines()]
    assert seen == [["__main__", [str(script), *arguments], 2]] * 2


@pytest.mark.parametrize(
    ("failure", "status", "cause"),
    [
        ("1 / 0", 1, "ZeroDivisionError"),
        ("sys.exit(3)", 3, "rank 1 called sys.exit(3)"),
        ("sys.exit('no data')", 1, "no data"),
        ("os.kill(os.getpid(), 9)", 137, "rank 1 ended with signal 9"),
        ("os.kill(os.getppid(), 9); MPI.COMM_WORLD.recv()", 1, "Killed"),
    ],
)
def test_a_failure_on_one_rank_ends_all(tmp_path, failure, status, cause):
    script = tmp_path / "train.py"
    script.write_text(
        "import os, sys\n"
        "from mpi4py import MPI\n"
        f"if MPI.COMM_WORLD.rank == 1: {failure}\n"
        "MPI.COMM_WORLD.Barrier()\n"
    )
    finished = run_script(2, script)
    assert finished.returncode == status
    assert cause in finished.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "COMMAND"),
        (["run", "-n", "2"], "SCRIPT"),
        (["run", "-n", "0", __file__], "a positive whole number"),
        (["run", "-n", "2", "absent.py"], "no script 'absent.py'"),
        (["run", "-n", "2", "--iface", "lo", __file__], "--iface needs --hosts"),
        (["run", "-n", "2", __file__], 'extra "mpi"'),
    ],
)
def test_bad_commands_start_nothing(monkeypatch, capsys, arguments, cause):
    monkeypatch.setattr(run, "find_mpiexec", lambda kind: None)
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert cause in capsys.readouterr().err


def test_hosts_and_interface_reach_mpiexec(monkeypatch):
    pytest.importorskip("mpi4py")
    launches = []
    monkeypatch.setattr(os, "execve", lambda *launch: launches.append(launch))
    main(["run", "-n", "4", "--hosts", "a:2,b:2", "--iface", "eth1", __file__])
    [(_, command, env)] = launches
    assert command[1:8] == ["-hosts", "a:2,b:2", "-iface", "eth1", "-n", "4", sys.executable]
    assert env["UCX_NET_DEVICES"] == env["FI_TCP_IFACE"] == "eth1"


def listening_addresses():
    """Of every TCP socket on which this rank, or a launcher above it, listens."""
    process, sockets = os.getpid(), set()
    while process != int(os.environ["TEST_PID"]):
        for link in Path(f"/proc/{process}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                sockets.add(os.readlink(link))
        process = int(Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[1])
    tables = Path("/proc/net").glob("tcp*")
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    listening = [row for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]
    return {row[1].partition(":")[0] for row in listening}


def listen_on_loopback():
    before = listening_addresses()
    with socket.create_server(("127.0.0.1", 0)):
        return before | listening_addresses()


def test_a_job_on_one_host_listens_on_loopback_at_most():
    addresses = on_ranks(2, listen_on_loopback, env={"TEST_PID": str(os.getpid())})
    assert addresses == [{"0100007F"}] * 2


def named_shared_memory():
    mappings = Path("/proc/self/maps").read_text().splitlines()
    return [line for line in mappings if "/dev/shm/" in line and not line.endswith("(deleted)")]


def test_a_job_has_no_named_shared_memory_that_a_kill_would_leave_behind():
    finished = try_on_ranks(2, named_shared_memory)
    assert (finished.returncode, finished.stderr) == (0, "")
    assert finished.results == [[], []]


AFTER_A_KILLED_JOB = """
import os, sys
from mge_syncbn.cli.afresh import memory_of

with open(memory_of(os.getpid()), "wb") as left:
    left.write(b"\\1" * 2**22)
os.execv(sys.argv[1], sys.argv[1:])
"""
FINDING_ITS_MEMORY = """
import os
from mpi4py import MPI
from mge_syncbn.cli.afresh import memory_of

assert memory_of(os.getppid()) in open("/proc/self/maps").read()
assert MPI.COMM_WORLD.allreduce(1) == 2
"""


def test_a_job_starts_where_a_killed_one_had_the_same_process_id():
    pytest.importorskip("mpi4py")
    job = [*run.gforker_command(run.find_mpiexec("gforker"), 2), sys.executable]
    finished = subprocess.run(
        [sys.executable, "-c", AFTER_A_KILLED_JOB, *job, "-c", FINDING_ITS_MEMORY],
        env=os.environ | run.LOOPBACK,
        capture_output=True,
        text=True,
        timeout=HANG_SECONDS,
    )
    assert (finished.returncode, finished.stderr) == (0, "")


def read_environment():
    child = "from mge_syncbn.comm import mpi; print(mpi.world())"
    return dict(os.environ), subprocess.check_output([sys.executable, "-c", child], text=True)


def test_ranks_get_a_large_environment_and_their_programs_are_not_ranks():
    variables = {f"VARIABLE {index}": f"'{index}' $HOME é\n" for index in range(500)}
    for seen, childs_world in on_ranks(2, read_environment, env=variables):
        assert variables.items() <= seen.items()
        assert childs_world == "None\n"
        assert not os.path.exists(seen[FOLDER_VARIABLE])


WAITING_SCRIPT = """
import os, signal, sys, time

signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"handled\\n"))  # it may interrupt `print`
if os.fork():
    print("ready")
else:
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
time.sleep(60)
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_signals_reach_the_script_and_nothing_outlives_the_command(tmp_path, number):
    pytest.importorskip("mpi4py")
    (tmp_path / "wait.py").write_text(WAITING_SCRIPT)
    command = [sys.executable, "-m", "mge_syncbn", "run", "-n", "2", tmp_path / "wait.py"]
    variables = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=variables) as job:
        assert [job.stdout.readline() for _ in range(2)] == ["ready\n"] * 2
        job.send_signal(signal.SIGUSR1)
        assert job.stdout.readline() == "handled\n"
        job.send_signal(number)
        job.communicate(timeout=30)  # the pipe closes when the ranks' children have ended too
    assert job.returncode != 0
    assert os.listdir(tmp_path) == ["wait.py"]
