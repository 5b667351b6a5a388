"""Graphs and plans in Graphviz's language."""

from collections.abc import Iterable, Sequence
from html import escape

from mge_syncbn.ir.extents import Extent
from mge_syncbn.ir.graph import Graph
from mge_syncbn.ir.nodes import Node, loaded_buffers, walk
from mge_syncbn.ir.ops import Kind
from mge_syncbn.ir.printer import Listing
from mge_syncbn.ir.types import Buffer
from mge_syncbn.passes.fuse import Sweep, fuse
from mge_syncbn.passes.partition import Exchange, Plan

FILLS = {Extent.FULL: "#bcd9f5", Extent.CHANNEL: "#fdeec0", Extent.SCALAR: "#eeeeee"}
EXCHANGE_FILL = "#f6b8b0"
THICK = 'penwidth=3, arrowsize=0.5, color="#2f6db3"'
SIGNS = {"add": "+", "sub": "−", "mul": "×", "div": "/", "pow": "^", "gt": ">"}
NUMBERS = ("eps", "momentum", "activation_param")


def _digraph(title: str, statements: Iterable[str]) -> str:
    legend = {f"{extent!s}": fill for extent, fill in FILLS.items()} | {"all ranks": EXCHANGE_FILL}
    keys = "".join(f'<td bgcolor="{fill}">{name}</td>' for name, fill in legend.items())
    heading = f'<tr><td colspan="{len(legend)}"><b>{escape(title)}</b></td></tr><tr>{keys}</tr>'
    return "\n".join(
        [
            "digraph {",
            f'label=<<table border="0" cellpadding="4">{heading}</table>>',
            "labelloc=t; fontname=Helvetica; fontsize=12; ranksep=0.25; nodesep=0.2; pad=0.15",
            'node [fontname=Helvetica, fontsize=11, style=filled, color="#666666", shape=box,',
            '      height=0.26, width=0.3, margin="0.1,0.04"]',
            'edge [color="#777777", arrowsize=0.6, fontname=Helvetica, fontsize=10]',
            *statements,
            "}\n",
        ]
    )


def _tensor(buffer: Buffer) -> str:
    fill = FILLS[buffer.extent]
    return f'"{buffer.name}" [label=<<b>{buffer.name}</b>>, fillcolor="{fill}", penwidth=1.5]'


def _edge(source: str, target: str, is_full: bool, label: str = "") -> str:
    return f'"{source}" -> "{target}" [label="{label}"{f", {THICK}" * is_full}]'


def _uncast(node: Node) -> Node:
    return _uncast(node.args[0]) if node.op == "cast" else node


def _literal(node: Node) -> str | None:
    """The text of a value that needs no box of its own."""
    if node.op == "const":
        return f"{node.attr:.3g}"
    if node.op == "number":
        return NUMBERS[node.attr]
    return None if node.args or node.op == "load" else Listing().name(node)


def graph_dot(title: str, graph: Graph) -> str:
    """One box for each op. Casts are left out, and constants are written into their users."""
    names = {node: f"n{k}" for k, node in enumerate(graph.nodes)}
    names |= {node: node.attr.buffer.name for node in graph.nodes if node.op == "load"}
    statements = [_tensor(b) for b in (*loaded_buffers(graph.values), *graph.outputs)]

    def box(node: Node, label: str) -> str:
        fill = EXCHANGE_FILL if node.kind is Kind.COLLECTIVE else FILLS[node.extent]
        return f'{names[node]} [label="{label}", fillcolor="{fill}", style="filled,rounded"]'

    for node in (node for node in graph.nodes if node.args and node.op != "cast"):
        args = list(map(_uncast, node.args))
        drawn = list(dict.fromkeys(arg for arg in args if not _literal(arg)))
        letters = dict(zip(drawn, "abc", strict=False))
        operands = [_literal(arg) or letters[arg] for arg in args]
        label = f"{node.op}({', '.join(operands)})" if operands != ["a"] else node.op
        label = f" {SIGNS[node.op]} ".join(operands) if node.op in SIGNS else label
        statements.append(box(node, label))
        is_ordered = len(drawn) > 1 and node.op not in ("add", "mul", "max", "min")
        for arg in drawn:
            statements.append(
                _edge(names[arg], names[node], arg.is_full, f" {letters[arg]}" * is_ordered)
            )
    for store in graph.stores:
        value = _uncast(store.value)
        if literal := _literal(value):
            statements.append(box(value, literal))
        statements.append(_edge(names[value], store.place.buffer.name, value.is_full))
    return _digraph(title, statements)


def _block(name: str, heading: str, lines: Sequence[str], fill: str) -> str:
    body = "".join(f'{escape(line)}<br align="left"/>' for line in lines)
    rows = f"<tr><td><b>{heading}</b></td></tr>"
    rows += f'<tr><td><font face="Courier" point-size="10">{body}</font></td></tr>' * bool(lines)
    table = f'<table border="0" cellspacing="0">{rows}</table>'
    return f'"{name}" [label=<{table}>, fillcolor="{fill}", style="filled,rounded", group=spine]'


def _arithmetic(name: str, roots: Sequence[Node]) -> str:
    nodes = walk(roots, lambda node: node.kind in (Kind.REDUCTION, Kind.SAMPLE))
    ops = [node for node in nodes if node.args and node.kind is not Kind.REDUCTION]
    heading = f"for each channel: {len(ops)} ops" if ops else "for each channel: load or store"
    return _block(name, heading, [], FILLS[Extent.CHANNEL])


def _sweep(name: str, sweep: Sweep) -> list[str]:
    listing, places = Listing(), [store.place.buffer for store in sweep.stores]
    reads = [place.buffer for place in sweep.reads]
    for operand in sweep.operands:
        listing.name(operand)  # so that the per-channel values have the first numbers
    lines = listing.definitions([*sweep.body, *sweep.sums])
    heading = f"for each element: {sweep.passes} {'pass' if sweep.passes == 1 else 'passes'}"
    return [
        _block(name, heading, lines + listing.stores(sweep.stores), FILLS[Extent.FULL]),
        *map(_tensor, reads + places),
        *(_edge(buffer.name, name, True) for buffer in reads),
        *(_edge(name, buffer.name, True) for buffer in places),
    ]


def plan_dot(title: str, plan: Plan) -> str:
    """The phases in the order that they run. Each thick arrow is one pass over memory."""
    statements, spine = [], []
    for index, step in enumerate(plan.steps):
        if isinstance(step, Exchange):
            spine.append(f"exchange{index}")
            heading = f"exchange {step.message.span.text(Extent.CHANNEL)} float64 values"
            statements.append(_block(spine[-1], heading, [], EXCHANGE_FILL))
            continue
        inside, outside, first = [], [], len(spine)
        for phase in (phase for kernel in fuse(step) for phase in kernel.phases):
            roots = [*phase.sweep.operands, *(store.value for store in phase.stores)]
            if roots:
                spine.append(f"phase{len(spine)}")
                inside.append(_arithmetic(spine[-1], roots))
            if phase.sweep:
                spine.append(f"phase{len(spine)}")
                block, *tensors = _sweep(spine[-1], phase.sweep)
                inside.append(block)
                outside += tensors
        frame = f'label="{step.name}"; labeljust=l; fontsize=10; style=dashed; color="#999999"'
        statements += [f"subgraph cluster{first} {{", frame, *inside, "}", *outside]
    if len(spine) > 1:
        statements.append(" -> ".join(spine) + " [weight=10]")
    return _digraph(title, statements)
