"""Refuse a plan that would keep LLVM busy for minutes.

A short graph can make a lot of code, because each sweep recomputes all the arithmetic before it.
"""

from mge_syncbn.codegen.expressions import cost
from mge_syncbn.ir.nodes import GraphError
from mge_syncbn.passes.fuse import fuse
from mge_syncbn.passes.partition import Plan

MOST_INSTRUCTIONS = 8000
LOOP_COST = 25  # of the loops and addresses around each sum and each store
PHASE_COST = 100


def check_budget(plan: Plan, name: str, direction: str) -> None:
    total = 0
    for segment in plan.segments:
        if not segment.stores:
            continue
        for phase in (phase for kernel in fuse(segment) for phase in kernel.phases):
            sweep = phase.sweep
            total += cost(phase.arithmetic) + cost(sweep.nodes)
            total += PHASE_COST + LOOP_COST * (len(sweep.sums) + len(sweep.stores))
            if total > MOST_INSTRUCTIONS:
                raise GraphError(
                    f"the {direction} pass of {name!r} is too large to compile (over "
                    f"{MOST_INSTRUCTIONS} instructions): split the graph into several"
                )
