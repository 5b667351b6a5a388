"""Reverse-mode differentiation of float64 graphs. Each op's rule is in the op table.

A cotangent may have a smaller extent than its node, and then stands for its broadcast.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from mge_syncbn.ir.extents import Extent
from mge_syncbn.ir.graph import CustomGradient
from mge_syncbn.ir.nodes import (
    Node,
    broadcast,
    cast,
    const,
    count_where,
    maximum,
    select,
    size_of,
    stop_gradient,
    substitute,
    summed,
    uncast,
    walk,
)
from mge_syncbn.ir.ops import OPS
from mge_syncbn.ir.types import DType
from mge_syncbn.passes.gradient_sums import GradientSums

Seed = tuple[Node, Node]  # a value and its cotangent


def _in_two_factors(value: Node, factor: Node) -> Node:
    """`value * factor`, for a small factor that float32 may be unable to hold."""
    size, edge = abs(factor), 2.0**100
    first = select(size < 1 / edge, 1 / edge, select(size > edge, edge, 1))
    return (value * first) * (factor / first)


def _mean(x: Node, kept: Extent) -> Node:
    """The zeros that a mask leaves do not count."""
    is_masked = x.op == "select" and x.args[2] is const(0)
    count = count_where(x.args[0], kept) if is_masked else size_of(Extent.FULL - kept)
    return summed(x, kept) / maximum(count, 1)


def _contributions(node: Node, g: Node, sums: GradientSums) -> Iterator[tuple[Node, Node]]:
    x = node.args[0]
    if node.op == "sum_sqr" and x.is_full and summed(x, node.extent) in sums.forward:
        # In a variance, 2 g x nearly cancels against the cotangent of the plain sum. Splitting x
        # at its mean moves that cancellation to the small terms, which are float64. There g goes
        # with the inverse square of x, which takes twice the range that x does.
        centre = stop_gradient(_mean(x, node.extent))
        yield x, _in_two_factors(x - centre, 2 * g)
        yield x, centre * (2 * g)
        return
    rule = OPS[node.op].gradient
    assert rule is not None
    for arg, share in zip(node.args, rule(g, node, *node.args), strict=True):
        if share is not None:
            yield arg, sums.unbroadcast(share, node.extent, arg.extent)


def _total(terms: list[Node]) -> Node:
    """Add the terms, the smallest extents first."""
    return functools.reduce(operator.add, sorted(terms, key=lambda term: len(term.extent.axes)))


def _through_custom_gradients(seeds: Sequence[Seed]) -> Iterator[Seed]:
    """The seeds, with those of a custom gradient's outputs turned into seeds of its inputs."""
    given: defaultdict[CustomGradient, defaultdict[int, list[Node]]]
    given = defaultdict(lambda: defaultdict(list))
    for value, cotangent in seeds:
        if uncast(value).op == "custom_gradient":
            custom, index = uncast(value).attr
            given[custom][index].append(cast(cotangent, DType.FLOAT64))
        else:
            yield value, cast(cotangent, DType.FLOAT64)
    for custom, terms in given.items():
        actual = {
            stand_in: broadcast(_total(terms[index] or [const(0)]), stand_in.extent)
            for index, stand_in in enumerate(custom.cotangents)
        }
        yield from zip(custom.inputs, substitute(custom.gradients, actual), strict=True)


def gradients(seeds: Sequence[Seed], sources: Collection[Node]) -> Mapping[Node, Node]:
    """The cotangent of each source that the seeds depend on."""
    seeds = list(_through_custom_gradients(seeds))
    order = walk(value for value, _ in seeds)
    sums, active = GradientSums(order), set(sources)
    for node in order:
        if OPS[node.op].gradient and node.dtype.is_float and active.intersection(node.args):
            active.add(node)

    terms: defaultdict[Node, list[Node]] = defaultdict(list)
    for value, share in seeds:
        terms[value].append(sums.unbroadcast(share, share.extent, value.extent))

    for node in reversed(order):
        if node in active and node in terms and node.args:
            for arg, share in _contributions(node, _total(terms[node]), sums):
                terms[arg].append(share)
    return {source: _total(terms[source]) for source in sources if source in terms}
