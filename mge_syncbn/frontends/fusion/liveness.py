"""Which reads of a function's variables are the last of the value that they hold."""

import ast
from collections import Counter

Names = frozenset[str]


def _loads(node: ast.AST) -> list[ast.Name]:
    return [n for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)]


def _reads(node: ast.AST) -> Counter[str]:
    """How often one run of `node` may read each variable."""
    if isinstance(node, ast.Name):
        return Counter([node.id] if isinstance(node.ctx, ast.Load) else [])
    if isinstance(node, ast.IfExp):
        return _reads(node.test) + (_reads(node.body) | _reads(node.orelse))
    updated = [node.target] if isinstance(node, ast.AugAssign) else []
    own = Counter(target.id for target in updated if isinstance(target, ast.Name))
    return sum(map(_reads, ast.iter_child_nodes(node)), own)


class _Analysis:
    """Walks backwards: each method takes the names live afterwards, and gives those before."""

    def __init__(self) -> None:
        self.last_reads: set[ast.Name] = set()
        self._after_jump: Names = frozenset()  # live after `break` or `continue`

    def block(self, statements: list[ast.stmt], live: Names) -> Names:
        for statement in reversed(statements):
            live = self._statement(statement, live)
        return live

    def _statement(self, node: ast.stmt, live: Names) -> Names:
        match node:
            case ast.If():
                return self._step(
                    node.test, self.block(node.body, live) | self.block(node.orelse, live)
                )
            case ast.For() | ast.While():
                return self._loop(node, live)
            case ast.With():
                return self.block(node.body, live) | live | frozenset(_reads(node))
            case ast.Break() | ast.Continue():
                return self._after_jump
            case ast.Return():
                return self._step(node, frozenset())
            case (
                ast.Assign(targets=[ast.Name(id=name)])
                | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr())
            ):
                return self._step(node, live - {name})
            case ast.Assign() | ast.AugAssign() | ast.Expr():
                return self._step(node, live)
        # Control may leave any other statement anywhere, so no read in it counts as the last.
        return live | self._after_jump | frozenset(_reads(node))

    def _loop(self, node: ast.For | ast.While, live: Names) -> Names:
        head = node.iter if isinstance(node, ast.For) else node.test
        outer, again = self._after_jump, self.block(node.orelse, live) | live
        again |= frozenset(_reads(node.target if isinstance(node, ast.For) else head))
        for _ in range(2):  # the first pass finds what the next round reads
            self._after_jump = again
            again |= self.block(node.body, again)
        self._after_jump = outer
        return self._step(head, again)

    def _step(self, node: ast.AST, live: Names) -> Names:
        reads = _reads(node)
        for name in _loads(node):
            is_last = name.id not in live and reads[name.id] == 1
            (self.last_reads.add if is_last else self.last_reads.discard)(name)
        return live | frozenset(reads)


def last_reads(function: ast.FunctionDef) -> set[ast.Name]:
    """The result does not hold for variables that an inner function or a comprehension reads."""
    analysis = _Analysis()
    analysis.block(function.body, frozenset())
    return analysis.last_reads
