"""Bring the generated files up to date. The pictures need Graphviz's `dot`."""

import subprocess

from graphs.contents import FOLDER, sources, stale_files, stamp


def render(dot: str) -> str:
    svg = subprocess.check_output(["dot", "-Tsvg"], input=dot, encoding="utf-8")
    return svg + stamp(dot)


if __name__ == "__main__":
    wanted = sources()
    for name in stale_files(FOLDER):
        if name in wanted:
            text = render(wanted[name]) if name.endswith(".svg") else wanted[name]
            (FOLDER / name).write_text(text, encoding="utf-8")
        else:
            (FOLDER / name).unlink()
        print("wrote" if name in wanted else "removed", name)
