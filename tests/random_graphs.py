"""Seeded random subgraph bodies, with inputs and a float64 meaning that needs no compiler.

    graph = RandomGraph(seed)                   # or Hypothesis's `random_graphs()`
    inputs = graph.inputs((4, 3, 5, 5))         # x, x, per-channel, per-channel, scalar
    outputs = graph.op(*inputs)                 # any framework's tensors will do
    expected = graph.evaluate(inputs)

Values stay near 1 in size, but may cancel: compare with `relative_error(..., floor=1)`.
"""

import functools
import random
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from hypothesis import strategies

from mge_syncbn import subgraph
from mge_syncbn.ops import AllReduce, GetVarShape, Reduce, TypeCvt, WhereGreater

SCALAR, CHANNEL, FULL = range(3)
EXTENTS = (FULL, FULL, CHANNEL, CHANNEL, SCALAR)  # of the inputs
INPUT_BOUND = 2


class Value(NamedTuple):
    var: Any
    extent: int
    bound: float  # on its magnitude


class _Writer:
    """Grows a body one step at a time, keeping every value bounded and away from poles."""

    def __init__(self, graph, inputs, f, c):
        self.random, self.f, self.c = random.Random(graph.seed), f, c
        self.inputs = [Value(*pair, INPUT_BOUND) for pair in zip(inputs, EXTENTS, strict=True)]
        self.values = self.inputs[::-1]
        self.shape = f(GetVarShape(), inputs[2])
        counts = (f(Reduce("product", axis=0), f(GetVarShape(), inputs[k])) for k in (0, 2))
        self.size = f(TypeCvt("float32"), f("//", *counts))
        self.steps = [self.unary, self.arithmetic, self.arithmetic, self.guarded, self.reduction]
        self.steps += [self.reduction, self.choice] + [self.all_reduce] * 3 * graph.synchronized

    def pick(self, extents=(SCALAR, CHANNEL, FULL)):
        """Recent values are likelier, which makes chains."""
        values = [value for value in self.values if value.extent in extents]
        return self.random.choice(values[-2:] if self.random.random() < 0.6 else values)

    def constant(self):
        number = self.random.choice([0, 1, -1, 2, 0.5, -0.3, 1.7])
        return Value(self.c(number), SCALAR, abs(number))

    def apply(self, op, operands, bound):
        var = self.f(op, *(operand.var for operand in operands))
        return Value(var, max(operand.extent for operand in operands), bound)

    def grow(self):
        value = self.random.choice(self.steps)()
        if value.bound > 8:
            value = Value(self.f("/", value.var, self.c(value.bound / 4)), value.extent, 4)
        self.values.append(value)

    def unary(self):
        a, op = self.pick(), self.random.choice(["-", "abs", "relu", "exp", "**"])
        if op == "exp":
            return Value(self.f(op, self.f("/", a.var, self.c(a.bound + 1))), a.extent, 3)
        if op == "**":
            power = self.random.choice([0, 1, 2, 3])
            return Value(self.f(op, a.var, self.c(power)), a.extent, a.bound**power)
        return self.apply(op, [a], a.bound)

    def arithmetic(self):
        op = self.random.choice(["+", "+", "-", "-", "*", "*", "max", "min", "fma3", "fma4"])
        operands = [self.pick() for _ in range(int(op[3]) if op.startswith("fma") else 2)]
        if self.random.random() < 0.25:
            operands[self.random.randrange(len(operands))] = self.constant()
        a, b, *rest = (operand.bound for operand in operands)
        product = op == "*" or rest
        return self.apply(op, operands, a * b + np.prod(rest or 0) if product else a + b)

    def guarded(self):
        a, b, op = self.pick(), self.pick(), self.random.choice(["/", "log1p", "**", "root"])
        positive = Value(self.f("fma3", a.var, a.var, self.c(1)), a.extent, a.bound**2 + 1)
        if op == "/":
            return self.apply(op, [b, positive], b.bound)
        if op == "log1p":
            return self.apply(op, [positive], float(np.log1p(positive.bound)))
        if op == "root":
            power = self.random.choice([0.5, -0.5, -1, -1.5, 0.3])
            return Value(self.f("**", positive.var, self.c(power)), a.extent, a.bound + 1)
        exponent = b._replace(var=self.f("/", b.var, self.c(2 * b.bound + 1)))
        return self.apply(op, [positive, exponent], a.bound + 1)

    def choice(self):
        """Jumps depend on inputs alone, so that rounding cannot move them."""
        a, b = self.random.sample(self.inputs, 2)
        if self.random.random() < 0.3:
            return Value(self.f("//", a.var, self.c(0.5)), a.extent, 2 * a.bound + 1)
        x, y = self.pick(), self.pick()
        return self.apply(WhereGreater(), [a, b, x, y], max(x.bound, y.bound))

    def reduction(self):
        a, mode = self.pick([FULL]), self.random.choice(["sum", "sum_sqr", "mean"])
        result = self.f(Reduce(mode), a.var, self.shape)
        if mode != "mean":
            result = self.f("/", result, self.f("max", self.size, self.c(1)))
        return Value(result, CHANNEL, a.bound**2 if mode == "sum_sqr" else a.bound)

    def all_reduce(self):
        a = self.pick([SCALAR, CHANNEL])
        return a._replace(
            var=self.f("/", self.f(AllReduce(), a.var), self.f(AllReduce(), self.c(1)))
        )


ARITHMETIC = {
    "abs": np.abs,
    "relu": lambda a: np.maximum(a, 0),
    "exp": np.exp,
    "log1p": np.log1p,
    "+": np.add,
    "-": lambda a, b=None: -a if b is None else a - b,
    "*": np.multiply,
    "/": np.divide,
    "//": lambda a, b: np.floor(a / b),
    "**": np.power,
    "max": np.maximum,
    "min": np.minimum,
    "fma3": lambda a, b, c: a * b + c,
    "fma4": lambda a, b, c, d: a * b + c * d,
    WhereGreater(): lambda a, b, x, y: np.where(a > b, x, y),
    GetVarShape(): np.shape,
    Reduce("product", axis=0): np.prod,
    TypeCvt("float32"): np.float64,
}


def _meaning(op, *operands):
    if op in ARITHMETIC:
        return ARITHMETIC[op](*operands)
    x = operands[0]
    total = (x * x if op.mode == "sum_sqr" else x).sum((0, *range(2, x.ndim)), keepdims=True)
    return total / (x.size // x.shape[1]) if op.mode == "mean" else total


@dataclass(frozen=True)
class RandomGraph:
    seed: int
    steps: int = 8
    synchronized: bool = False  # whether it may hold all-reduces

    def body(self, inputs, f, c):
        """Its first output is full-size, and one or two more follow."""
        writer = _Writer(self, inputs, f, c)
        for _ in range(self.steps):
            writer.grow()
        *_, third, second, last = writer.values
        first = f("fma3", last.var, writer.pick([FULL]).var, third.var)
        outputs = (first, second.var, writer.pick().var)[: writer.random.choice([2, 3])]
        return outputs, (True,) * len(outputs)

    @functools.cached_property
    def op(self):
        return subgraph(f"Random{self.seed}", "float32", None, len(EXTENTS))(self.body)

    def inputs(self, shape, dtype="float32", seed=0):
        rng = np.random.default_rng([self.seed, seed])
        shapes = [(1,), (1, shape[1]) + (1,) * (len(shape) - 2), shape]
        return [rng.uniform(-INPUT_BOUND, INPUT_BOUND, shapes[e]).astype(dtype) for e in EXTENTS]

    def evaluate_on_ranks(self, shards):
        """Each rank's outputs, given each rank's inputs."""

        def f(op, *operands):
            if op == AllReduce():
                return [sum(operands[0])] * len(shards)
            return [_meaning(op, *local) for local in zip(*operands, strict=True)]

        inputs = [[np.asarray(a, np.float64) for a in same] for same in zip(*shards, strict=True)]
        with np.errstate(all="ignore"):
            outputs, _ = self.body(inputs, f, lambda n: [np.full(1, float(n))] * len(shards))
        return [list(local) for local in zip(*outputs, strict=True)]

    def evaluate(self, inputs):
        return self.evaluate_on_ranks([inputs])[0]

    def slope(self, inputs, cotangents, directions, step=1e-6):
        """The derivative of Σ outputs · cotangents along `directions`, by central differences."""

        def loss(distance):
            pairs = zip(inputs, directions, strict=True)
            moved = [
                np.asarray(a, np.float64) + distance * np.asarray(d, np.float64) for a, d in pairs
            ]
            return sum(map(np.vdot, self.evaluate(moved), cotangents))

        return (loss(step) - loss(-step)) / (2 * step)


# Few enough that operands often cancel exactly, or meet a zero.
ORDINARY = [0, 0, -0.0, 1, 1, 1, -1, 2, -2, 0.5, 3]
EXTREME = [1e-8, 1e-30, -1e-30, 1e19, 1e30, -1e30, 1e37, 3e38, 2**24, np.inf, -np.inf, np.nan]


class ExtremeGraph(RandomGraph):
    """Nothing keeps its values bounded or away from poles, so it has a meaning only where
    precision does not matter: see `evaluate_in`."""

    def body(self, inputs, f, c):
        rng = random.Random(self.seed)
        shape, values = f(GetVarShape(), inputs[2]), list(zip(inputs, EXTENTS, strict=True))[::-1]

        def pick():
            if rng.random() < 0.2:
                return c(float(np.float32(rng.choice([0, 1, -1, 1e-8, 1e-30, 1e30])))), SCALAR
            return rng.choice(values)

        for _ in range(self.steps):
            last = values[-1] if rng.random() < 0.8 else rng.choice(values)
            op = rng.choice([*"++--**/", "fma3", "fma4", "max", "**", "abs", "exp", "mean", "sum"])
            if op in ("mean", "sum"):
                mode = rng.choice([op, op, "sum_sqr"])
                var = last[0] if last[1] == FULL else inputs[0]
                values.append((f(Reduce(mode), var, shape), CHANNEL))
            elif op == "**":
                values.append((f(op, last[0], c(rng.choice([2, 3, -1, -2, 0]))), last[1]))
            else:
                count = {"abs": 0, "exp": 0, "fma3": 2, "fma4": 3}.get(op, 1)
                operands, extents = zip(
                    *rng.sample([last, *(pick() for _ in range(count))], count + 1), strict=True
                )
                values.append((f(op, *operands), max(extents)))
        outputs = [var for var, _ in values[-2:]]
        return (*outputs, f("/", c(1), outputs[-1])), (True,) * 3

    def inputs(self, shape, dtype="float32", seed=0):
        """Each channel is a case of its own. Half have the same value in every element."""
        rng = np.random.default_rng([self.seed, seed])
        arrays = []
        for array in super().inputs(shape):
            pools = (rng.choice(pool, array.shape) for pool in (EXTREME, ORDINARY))
            array = np.where(rng.random(array.shape) < 0.25, *pools).astype("float32")
            if array.shape == shape:
                array[:, ::2] = array[
                    (slice(1), slice(None, None, 2), *[slice(1)] * len(shape[2:]))
                ]
            arrays.append(array.astype(dtype))
        return arrays

    def evaluate_in(self, inputs, elements, small):
        """Op by op, in the dtype `small`. Full-size ops round to `elements`."""

        def f(op, *operands):
            if op == GetVarShape():
                return None
            is_full = not isinstance(op, Reduce) and inputs[0].shape in map(np.shape, operands)
            dtype = elements if is_full else small
            operands = [a.astype(dtype).astype(small) for a in operands if a is not None]
            return _meaning(op, *operands).astype(dtype)

        with np.errstate(all="ignore"):
            return self.body(inputs, f, lambda number: np.full(1, float(number)))[0]


def random_graphs(most_steps=12, synchronized=False):
    seeds, steps = strategies.integers(0, 2**32), strategies.integers(1, most_steps)
    return strategies.builds(RandomGraph, seeds, steps, strategies.just(synchronized))
