"""Seeded random bodies whose values vary along any axes, with a meaning in plain NumPy.

    graph = AxesGraph(seed, ndim=4)
    inputs = graph.inputs((3, 6, 5, 4), groups=2)
    outputs = graph.op(*inputs, channel_groups=2)
    expected = graph.evaluate(inputs, groups=2)

They are smooth, and their values stay near 1 in size.
"""

import functools
import random
from dataclasses import dataclass

import numpy as np
from hypothesis import strategies

from mge_syncbn import subgraph
from mge_syncbn.ops import MEMBERS, ChannelWindow, GetVarShape, Reduce, WhereGreater

# Axes are numbered as in a tensor of shape (N, groups, members, ...).
SAMPLE, GROUP, MEMBER = range(3)
MASK = 2  # which input


@dataclass(frozen=True)
class AxesGraph:
    seed: int
    ndim: int = 4
    steps: int = 6

    @functools.cached_property
    def extents(self):
        """Of the inputs: two full-size ones, the mask, and three of the other kinds."""
        full, space = set(range(self.ndim + 1)), set(range(3, self.ndim + 1))
        others = [set(), {GROUP, MEMBER}, {SAMPLE}, {SAMPLE, GROUP}, full - space, space]
        others += [
            {SAMPLE} | space,
            full - {SAMPLE},
            {GROUP, MEMBER, max(space, default=GROUP)},
            {SAMPLE, 3} & full,
        ]
        return [full, full, {SAMPLE} | space, *random.Random(self.seed).sample(others, 3)]

    def body(self, inputs, f, c):
        rng, full = random.Random(self.seed), self.extents[0]
        values = [*zip(inputs, self.extents, strict=True)][::-1]
        mask, mask_extent = values.pop(-1 - MASK)

        def pick():
            return rng.choice(values[-2:] if rng.random() < 0.5 else values)

        for _ in range(self.steps):
            (a, extent), (b, other) = pick(), pick()
            mode = rng.choice(["sum", "sum_sqr", "mean"])
            match rng.choice(["+", "-", "*", "*", "mask", "window", "like", "like", "along"]):
                case "mask":
                    a, extent = f(WhereGreater(), mask, c(0), a, b), extent | other | mask_extent
                case "window":
                    reach = rng.choice([(1, 1), (2, 1), (0, 3), (7, 5)])
                    a = f(ChannelWindow(*reach), a if extent == full else f("*", a, inputs[0]))
                    a, extent = f("tanh", f("*", a, c(0.3))), full
                case "like":
                    index = rng.randrange(MASK, len(inputs))
                    a = f(Reduce(mode), a, f(GetVarShape(), inputs[index]))
                    a, extent = f("tanh", f("*", a, c(0.02))), self.extents[index]
                case "along":
                    axes = rng.sample([*range(self.ndim), MEMBERS], rng.choice([1, 2]))
                    a = f("tanh", f("*", f(Reduce(mode, tuple(axes)), a), c(0.1)))
                    extent = extent - set(_split_axes(axes))
                case op:
                    a, extent = f(op, a, b), extent | other
            values.append((a, extent))
        (second, _), (last, _) = values[-2:]
        return (f("fma3", last, inputs[0], second), last, pick()[0]), (True,) * 3

    @functools.cached_property
    def op(self):
        return subgraph(f"Axes{self.seed}", "float32", None, len(self.extents))(self.body)

    def inputs(self, shape, groups, dtype="float32"):
        rng, (batch, channels, *space) = np.random.default_rng(self.seed), shape
        sizes = (batch, groups, channels // groups, *space)
        arrays = []
        for extent in self.extents:
            own = [size if axis in extent else 1 for axis, size in enumerate(sizes)]
            arrays.append(_joined(rng.uniform(-1, 1, own)).astype(dtype))
        arrays[MASK] = arrays[MASK] > -0.5
        return arrays

    def evaluate(self, inputs, groups):
        def f(op, *operands):
            match op, operands:
                case GetVarShape(), (a,):
                    return a.shape
                case Reduce(mode, axis), (a, *target):
                    ones = [k for k, size in enumerate(*target) if size == 1] if target else []
                    axes = tuple(ones if target else _split_axes(axis))
                    total = (a * a if mode == "sum_sqr" else a).sum(axes, keepdims=True)
                    total = total / np.prod([a.shape[k] for k in axes]) if mode == "mean" else total
                    return np.broadcast_to(total, *target) if target else total
                case ChannelWindow(before, after), (a,):
                    flat = _joined(a)
                    parts = [
                        flat[:, max(k - before, 0) : k + after + 1] for k in range(flat.shape[1])
                    ]
                    return np.stack([part.sum(1) for part in parts], 1).reshape(a.shape)
                case WhereGreater(), (a, b, x, y):
                    return np.where(a > b, x, y)
                case "fma3", (a, b, addend):
                    return a * b + addend
            return {"+": np.add, "-": np.subtract, "*": np.multiply, "tanh": np.tanh}[op](*operands)

        split = []
        for array, extent in zip(inputs, self.extents, strict=True):
            outer = groups if GROUP in extent else 1
            batch, channels, *space = array.shape
            split.append(np.float64(array).reshape(batch, outer, channels // outer, *space))
        with np.errstate(all="ignore"):
            return [*map(_joined, self.body(split, f, float)[0])]


def _split_axes(axes):
    named = {0: [SAMPLE], 1: [GROUP, MEMBER], MEMBERS: [MEMBER]}
    return sorted({k for axis in axes for k in named.get(axis) or [axis + 1]})


def _joined(array):
    batch, groups, members, *space = array.shape
    return array.reshape(batch, groups * members, *space)


def axes_graphs(ndims=(2, 3, 4, 5)):
    seeds, steps = strategies.integers(0, 2**32), strategies.integers(1, 8)
    return strategies.builds(AxesGraph, seeds, strategies.sampled_from(ndims), steps)
