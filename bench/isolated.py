"""Call a function in a new process, or on several ranks, for what a used process would hide."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

Result = TypeVar("Result")


def in_new_process(
    call: Callable[[], Result], environment: Mapping[str, str] | None = None, ranks: int = 1
) -> Result:
    """`call` must pickle. With several ranks, this gives the first one's result."""
    launcher = ["-m", "mge_syncbn", "run", "-n", str(ranks)] if ranks > 1 else []
    paths = [str(Path(__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {**os.environ, **(environment or {}), "PYTHONPATH": os.pathsep.join(paths)}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "call").write_bytes(pickle.dumps(call))
        command = [sys.executable, *launcher, __file__, folder]
        finished = subprocess.run(command, env=variables, stderr=subprocess.PIPE, text=True)
        if finished.returncode:
            raise RuntimeError(f"a measuring process failed:\n{finished.stderr}")
        return pickle.loads(Path(folder, "0").read_bytes())


if __name__ == "__main__":
    result = pickle.loads(Path(sys.argv[1], "call").read_bytes())()
    Path(sys.argv[1], os.environ.get("PMI_RANK", "0")).write_bytes(pickle.dumps(result))
