"""Reverse-mode differentiation of float64 graphs. Each op's rule is in the op table.

A cotangent may have a smaller extent than its node, and then stands for its broadcast. The
cotangent of a scalar is kept as one share per channel, because no op sums across channels; the
caller adds the shares up.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Collection, Container, Iterator, Mapping, Sequence

from mge_syncbn.ir.graph import CustomGradient
from mge_syncbn.ir.nodes import (
    SIZE,
    Node,
    broadcast,
    cast,
    const,
    make,
    maximum,
    runtime_scalar,
    select,
    stop_gradient,
    substitute,
    uncast,
    walk,
)
from mge_syncbn.ir.ops import OPS
from mge_syncbn.ir.types import DType, Extent
from mge_syncbn.passes.gradient_sums import sum_over_channel

Seed = tuple[Node, Node]  # a value and its cotangent


def _in_two_factors(value: Node, factor: Node) -> Node:
    """`value * factor`, for a per-channel factor that float32 may be unable to hold."""
    size, edge = abs(factor), 2.0**100
    first = select(size < 1 / edge, 1 / edge, select(size > edge, edge, 1))
    return (value * first) * (factor / first)


def _contributions(node: Node, g: Node, forward: Container[Node]) -> Iterator[tuple[Node, Node]]:
    if node.op == "sum_sqr" and make("sum", *node.args) in forward:
        # In a variance, 2 g x nearly cancels against the cotangent of the plain sum. Splitting x
        # at its mean moves that cancellation to the per-channel terms, which are float64. There g
        # goes with the inverse square of x, which takes twice the range that x does.
        (x,) = node.args
        centre = stop_gradient(make("sum", x) / maximum(SIZE, 1))
        yield x, _in_two_factors(x - centre, 2 * g)
        yield x, centre * (2 * g)
        return
    rule = OPS[node.op].gradient
    assert rule is not None
    for arg, share in zip(node.args, rule(g, node, *node.args), strict=True):
        if share is not None:
            yield arg, sum_over_channel(share, forward) if node.is_full > arg.is_full else share


def _total(terms: list[Node]) -> Node:
    """Add the terms, the smallest extents first."""
    return functools.reduce(operator.add, sorted(terms, key=lambda term: term.extent))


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
    forward, active = set(order), set(sources)
    for node in order:
        if OPS[node.op].gradient and node.dtype.is_float and active.intersection(node.args):
            active.add(node)

    terms: defaultdict[Node, list[Node]] = defaultdict(list)
    for value, share in seeds:
        if share.is_full > value.is_full:
            share = sum_over_channel(share, forward)
        elif value.extent is share.extent is Extent.SCALAR:
            share /= runtime_scalar("dim", 1)
        terms[value].append(share)

    for node in reversed(order):
        if node in active and node in terms and node.args:
            for arg, share in _contributions(node, _total(terms[node]), forward):
                terms[arg].append(share)
    return {source: _total(terms[source]) for source in sources if source in terms}
