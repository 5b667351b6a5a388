"""Names by which ranks tell their layers apart, for layers that no conversion has named.

A layer is named after the lines that built it, since all ranks run the same lines. A count of the
layers built so far would not do: one rank may build more than the others.
"""

import hashlib
import inspect
import os
import re
import traceback
import weakref
from collections import Counter, defaultdict
from collections.abc import Hashable
from pathlib import Path
from types import FrameType

from mge_syncbn.runtime.program import Call

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"

# How many layers each call stack has built, for each model by its id.
_built_in: dict[int, Counter[Hashable]] = {}
# The same outside any model, for each innermost line.
_built_loose: defaultdict[str, Counter[Hashable]] = defaultdict(Counter)
_BIRTHPLACE = re.compile(r"built at (.+?:\d+)")


def restart_counts(call: Call) -> None:
    """Number the layers that are built outside any model from 1 again.

    Ranks are in step at an exchange, so that restarts every count. A call without an exchange
    restarts only the count of the line that built its layer: one rank may build and run a layer
    more often than another, or evaluate something else while it builds a series.
    """
    if not _built_loose:
        return
    if call.transport:
        _built_loose.clear()
    elif found := _BIRTHPLACE.search(call.caller):
        _built_loose.pop(found[1], None)


def _counts_of(model: object) -> Counter[Hashable]:
    if id(model) not in _built_in:
        _built_in[id(model)] = Counter()
        weakref.finalize(model, _built_in.pop, id(model))
    return _built_in[id(model)]


def _builds_a_module(frame: FrameType) -> bool:
    is_constructor = frame.f_code.co_name == "__init__"
    return is_constructor and hasattr(type(frame.f_locals.get("self")), "named_modules")


def name_by_birthplace(*kind: Hashable) -> str:
    """Layers from one line are numbered, among those of the same `kind`."""
    frames = [*traceback.walk_stack(inspect.currentframe())]
    outside = [(f, line) for f, line in frames if not f.f_code.co_filename.startswith(_PACKAGE)]
    places = [f"{os.path.basename(f.f_code.co_filename)}:{line}" for f, line in outside or frames]
    # Up to the outermost module's constructor, the lines are the model's own, whoever asked for it.
    constructors = [k for k, (frame, _) in enumerate(outside) if _builds_a_module(frame)]
    if constructors:
        built = _counts_of(outside[constructors[-1]][0].f_locals["self"])
    else:
        built = _built_loose[places[0]]
    built[key := (*places, *kind)] += 1
    own = places[: max(constructors, default=0) + 1]
    route = f" by route {hashlib.sha256(repr(own).encode()).hexdigest()[:6]}" * (len(own) > 1)
    return f"built at {own[0]}{route}" + f", number {built[key]}" * (built[key] > 1)
