"""The Python snippets of each page run as one script."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.ranks import HANG_SECONDS, ROOT

SNIPPET = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
# What a snippet imports tells which framework it needs.
IMPORTS = {
    "megengine": r"megengine|mge_syncbn\.(module|functional|distributed)",
    "torch": r"torch|mge_syncbn\.torch",
}
# What torchrun would tell a job of one process. Port 0 is any free one.
ONLY_RANK = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
ONLY_RANK |= {"GLOO_SOCKET_IFNAME": "lo"}


def runnable_script(text, is_installed=find_spec):
    """The snippets that can run here, on their own line numbers.

    A snippet that imports no framework carries on from the one before it.
    """
    script, needed = "", []
    for snippet in SNIPPET.finditer(text):
        needed = [
            name
            for name, modules in IMPORTS.items()
            if re.search(rf"^\s*(import|from) ({modules})\b", snippet[1], re.MULTILINE)
        ] or needed
        if all(map(is_installed, needed)):
            script += "\n" * (text.count("\n", 0, snippet.start(1)) - script.count("\n"))
            script += snippet[1]
    return script


PAGES = [
    page
    for page in sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/**/*.md")])
    if SNIPPET.search(page.read_text())
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets_run(page, tmp_path):
    text = page.read_text()
    somewhere = set().union(*(runnable_script(text, name.__eq__).splitlines() for name in IMPORTS))
    assert somewhere >= set("".join(SNIPPET.findall(text)).splitlines()), "needs both frameworks"
    if not (script := runnable_script(text)):
        pytest.skip("its framework is in the other environment")
    path = tmp_path / f"{page.stem}_page.py"
    path.write_text(script)
    finished = subprocess.run(
        [sys.executable, path],
        cwd=tmp_path,
        env=os.environ | ONLY_RANK | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=HANG_SECONDS,
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr


def test_snippets_for_a_missing_framework_are_left_out():
    blocks = ["a", "import torch", "b", "from mge_syncbn.module import c", "d"]
    text = "".join(f"```python\n{block}\n```\n" for block in blocks)
    lines = runnable_script(text, "megengine".__eq__).splitlines()
    assert {k: line for k, line in enumerate(lines) if line} == {1: "a", 10: blocks[3], 13: "d"}
