"""Names by which ranks tell their layers apart, for layers that no conversion has named.

A layer is named after the lines that built it, since all ranks run the same lines. A count of the
layers built so far would not do: one rank may build more than the others.
"""

import hashlib
import os
import traceback
from collections import Counter
from collections.abc import Hashable
from pathlib import Path

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"

# How many layers each call stack has built. Any call of a layer starts the counts afresh, because
# ranks in different groups may go round a loop that builds and runs one more or less often.
_built: Counter[Hashable] = Counter()
restart_counts = _built.clear


def name_by_birthplace(*kind: Hashable) -> str:
    """Layers from one line are numbered, among those of the same `kind`."""
    frames = [(frame.f_code, line) for frame, line in traceback.walk_stack(None)]
    outside = [(code, line) for code, line in frames if not code.co_filename.startswith(_PACKAGE)]
    places = [f"{os.path.basename(code.co_filename)}:{line}" for code, line in outside or frames]
    _built[key := (*places, *kind)] += 1
    # Up to the outermost constructor, the lines are the model's own, whoever asked for it.
    constructors = [k for k, (code, _) in enumerate(outside) if code.co_name == "__init__"]
    own = places[: max(constructors, default=0) + 1]
    route = f" by route {hashlib.sha256(repr(own).encode()).hexdigest()[:6]}" * (len(own) > 1)
    return f"built at {own[0]}{route}" + f", number {_built[key]}" * (_built[key] > 1)
