"""Rewrite a plan's exchanges, so that what a rank receives does not grow with the ranks.

As planned, an exchange gathers a row for each rank, and the next segment works out the *totals*.
A transport can deliver less if it may add the rows on the way, or work out the totals itself.
"""

import functools
import itertools
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from mge_syncbn.ir.double_word import DoubleWord
from mge_syncbn.ir.graph import Graph, graph_of, pack
from mge_syncbn.ir.nodes import Node, broadcast, const, make, maximum, select, substitute, walk
from mge_syncbn.passes.partition import Exchange, Step, rows_of

# Past these an expansion is given up: it would be long, or cancel more than a double word holds.
MOST_TERMS, MOST_FACTORS, HIGHEST_DEGREE = 32, 6, 2
ROUNDING_NOISE = 2.0**-104  # of double words, relative to the largest term of a sum

# How often each product occurs. A product is its factors' sorted places in some list of nodes.
Polynomial = Mapping[tuple[int, ...], int]
# The segment before an exchange, the exchange, and what replaces each total in the next segment.
Rewritten = tuple[Graph, Exchange, Mapping[Node, Node]]


def _plus(a: Polynomial, b: Polynomial, sign: int) -> Polynomial:
    return {product: a.get(product, 0) + sign * b.get(product, 0) for product in {**a, **b}}


def _times(a: Polynomial, b: Polynomial) -> Polynomial:
    terms: Counter[tuple[int, ...]] = Counter()
    for left, right in itertools.product(a, b):
        terms[tuple(sorted(left + right))] += a[left] * b[right]
    return terms


def _expanded(
    operand: Node, is_row: Callable[[Node], bool]
) -> tuple[Polynomial, list[Node]] | None:
    """A polynomial in loads of rows and in values that all ranks share, and its list of nodes."""
    nodes = walk([operand], lambda node: not is_row(node))
    found: dict[Node, Polynomial] = {}
    for place, node in enumerate(nodes):
        match node.op if is_row(node) else "shared", [found.get(arg, {}) for arg in node.args]:
            case "load" | "shared", _:
                found[node] = {(place,): 1}
            case "broadcast", [only]:
                found[node] = only
            case "neg", [only]:
                found[node] = _plus({}, only, -1)
            case "add" | "sub", [a, b]:
                found[node] = _plus(a, b, 1 if node.op == "add" else -1)
            case "mul", [a, b]:
                found[node] = _times(a, b)
            case _:
                return None
        if len(found[node]) > MOST_TERMS or max(map(len, found[node])) > MOST_FACTORS:
            return None
    return found[operand], nodes


def _product(first: Node | DoubleWord, *others: Node) -> DoubleWord:
    start = DoubleWord(first) if isinstance(first, Node) else first
    return functools.reduce(operator.mul, others, start)


def _sum(terms: Sequence[DoubleWord]) -> DoubleWord:
    return functools.reduce(operator.add, terms)


def _from_plain_sums(total: Node, is_row: Callable[[Node], bool]) -> Node | None:
    """`total` from sums over the ranks of what each rank can work out alone.

    Shared factors move out of the sum, as in Σ n (m - c)² = Σ n m² - 2 c Σ n m + c² Σ n. Those
    terms cancel, so they are double words, and travel in pieces that add up exactly.
    """
    if (expansion := _expanded(total.args[0], is_row)) is None:
        return None
    polynomial, nodes = expansion
    coefficients: defaultdict[tuple[Node, ...], list[tuple[int, list[Node]]]] = defaultdict(list)
    for places, count in sorted(polynomial.items()):
        factors = [nodes[place] for place in places]
        shared = tuple(factor for factor in factors if not is_row(factor))
        coefficients[shared].append((count, [*filter(is_row, factors)]))
    degree = max(sum(factor.op != "const" for factor in shared) for shared in coefficients)
    if degree > HIGHEST_DEGREE:
        return None

    terms = []
    for shared, own in coefficients.items():
        # Without their common factor, the coefficients of different totals are often one value.
        own.sort(key=lambda term: len(term[1]))
        common = math.copysign(math.gcd(*(count for count, _ in own)) or 1, own[0][0])
        value = _sum([_product(*rows, const(count / common)) for count, rows in own])
        sums = [DoubleWord(make("sum_ranks", piece)) for piece in value.pieces()]
        terms.append(_product(_sum(sums), const(common), *shared))
    result = _sum(terms).high
    # Terms that cancel wholly must give zero, or a sum of squares could come out negative.
    noise = functools.reduce(maximum, (abs(term.high) for term in terms)) * ROUNDING_NOISE
    return broadcast(select(abs(result) < noise, 0, result), total.extent)


def _additive(before: Graph, exchange: Exchange) -> Rewritten | None:
    rows: set[Node] = set()
    for node in walk(exchange.totals):
        if node.op == "load" or (node.op != "sum_ranks" and rows.intersection(node.args)):
            rows.add(node)
    new: dict[Node, Node] = {}
    for total in (node for node in walk(exchange.totals) if node.op == "sum_ranks"):
        if total.args[0].op != "load":
            if (value := _from_plain_sums(total, rows.__contains__)) is None:
                return None
            (new[total],) = substitute([value], new)
    if not new:
        return before, exchange, {}

    totals = substitute(exchange.totals, new)
    sums = [node for node in walk(totals) if node.op == "sum_ranks"]
    old = [store for store in before.stores if store.place.buffer == exchange.message]
    own = {row: store.value for row, store in zip(rows_of(old), old, strict=True)}
    message = pack(exchange.message.name, substitute((node.args[0] for node in sums), own))
    added = (make("sum_ranks", row) for row in rows_of(message))
    totals = substitute(totals, dict(zip(sums, added, strict=True)))
    stores = [store for store in before.stores if store not in old] + message
    return (
        graph_of(before.name, stores, {}),
        Exchange(message[0].place.buffer, tuple(totals)),
        dict(zip(exchange.totals, totals, strict=True)),
    )


def _reduced(before: Graph, exchange: Exchange) -> Rewritten:
    stores = pack(f"total_{exchange.message.name}", [*dict.fromkeys(exchange.totals)])
    reduction = Graph("Totals", (exchange.gathered,), tuple(stores))
    return before, replace(exchange, reduction=reduction), {s.value: s.loaded for s in stores}


def _at_each_exchange(
    steps: Sequence[Step], rewrite: Callable[[Graph, Exchange], Rewritten | None]
) -> list[Step] | None:
    new: list[Step] = []
    received: Mapping[Node, Node] = {}
    for step in steps:
        if isinstance(step, Graph):
            new.append(before := graph_of(step.name, step.stores, received))
        elif rewritten := rewrite(before, step):
            new[-1], exchange, received = rewritten
            new.append(exchange)
        else:
            return None
    return new


def with_additive_messages(steps: Sequence[Step]) -> list[Step] | None:
    """The same plan, but all that it does with the rows is add them. None if it cannot be."""
    return _at_each_exchange(steps, _additive)


def with_totals_delivered(steps: Sequence[Step]) -> list[Step] | None:
    """The same plan, but each exchange delivers a pack of totals, which its `reduction` makes."""
    return _at_each_exchange(steps, _reduced)
