"""Seeded random modules, as source text that runs in either framework."""

import importlib.util
import random
import sys

VARIABLES = ("a", "b", "c")
HEADER = """
import contextlib
from {nn} as nn
from {functional} as F


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        for k in range(3):
            setattr(self, f"norm{{k}}", nn.BatchNorm2d(3, affine=k > 0))
        self.relu, self.skip = nn.ReLU({in_place}), nn.Identity()
        self.ending = nn.Sequential(nn.ReLU(), nn.BatchNorm2d(3))
        self.starting = nn.Sequential(nn.ReLU(), nn.Sequential())
        self.calls = 0

    @property
    def mean(self):
        return self.norm0.running_mean.reshape(1, 3, 1, 1) * 1

    def tail(self, value, other):
        value += other
        return F.relu(value)
"""
NORMS = ("self.norm0({})", "self.norm1({})", "self.norm2({})", "self.ending({})")
EXPRESSIONS = (
    *NORMS * 2,
    *("F.relu({})", "self.relu({})", "({} + {})") * 3,
    "self.skip({})",
    "self.starting({})",
    "self.tail({}, {})",
    "({} * 2)",
    "({} + 1)",
    "({} + self.mean)",
    "({} if self.calls % 2 else {})",
    "[{}, {}][0]",
)
STATEMENTS = (
    *("{v} = {e}",) * 10,
    *("{v} += {e}",) * 3,
    *("{v} = self.norm1({e}); {v} += {e2}; {v} = self.relu({v})",) * 2,
    *("{v} = F.relu({e2} + self.ending({e}))", "{v} = self.tail(self.norm0({e}), {w})"),
    "{v} = {w}",
    "{v} *= 2",
    "self.relu({v})",
    "self.calls += 1",
    "{v}, {w} = {e}, {v}",
    "outputs.append({v})",
    "self.norm0.training = not self.norm0.training",
    "late = lambda: c",
)
BLOCKS = (
    "if self.calls % 2:",
    "if self.skip is not None:",
    "for _ in range(2):",
    "with contextlib.nullcontext():",
)


def _expression(rng, depth, latest):
    if depth == 0:
        return rng.choice((*VARIABLES, *[latest] * 4))
    form = rng.choice(EXPRESSIONS)
    return form.format(*(_expression(rng, rng.randrange(depth), latest) for _ in range(2)))


def _statements(rng, count, indent, in_loop=False):
    latest = "a"
    for _ in range(count):
        if indent < 4 and rng.random() < 0.15:
            head = rng.choice(BLOCKS)
            yield "    " * indent + head
            yield from _statements(rng, rng.randint(1, 3), indent + 1, in_loop or "for" in head)
        elif in_loop and rng.random() < 0.1:
            yield "    " * indent + f"if self.calls % 2: {rng.choice(['break', 'continue'])}"
        else:
            target = rng.choice((*VARIABLES, latest, latest))
            e, e2 = (_expression(rng, rng.randint(low, low + 2), latest) for low in (1, 0))
            form = rng.choice(STATEMENTS)
            yield "    " * indent + form.format(v=target, w=rng.choice(VARIABLES), e=e, e2=e2)
            latest = target


def block_source(seed):
    rng = random.Random(seed)
    lines = [
        f"class Block{seed}(Base):",
        "    def forward(self, x):",
        "        a, b, c, outputs, late = x * 1, x * -2, x * x, [], lambda: x",
        *_statements(rng, rng.randint(3, 8), 2),
        f"        return [*outputs, late(), {', '.join(rng.sample(VARIABLES, rng.randint(1, 2)))}]",
    ]
    return "\n".join(lines) + "\n"


def import_text(folder, name, text):
    path = folder / f"{name}.py"
    path.write_text(text)
    spec = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def random_blocks(folder, seeds, **imports):
    """A class for each seed."""
    text = "\n\n".join([HEADER.format(**imports), *map(block_source, seeds)])
    module = import_text(folder, "random_blocks_under_test", text)
    return [getattr(module, f"Block{seed}") for seed in seeds]
