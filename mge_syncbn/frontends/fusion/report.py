"""What each norm of a model is fused with, or why not."""

from collections import defaultdict
from functools import partial
from typing import Any

from mge_syncbn.frontends.fusion.flow import PLAN, Deferred, Effect, Flow
from mge_syncbn.frontends.fusion.rehearsal import UNKNOWN, Rehearsal, Unknown

Module = Any
_UNFUSED = "not fused: "


def _dry(flow_class: type[Flow], outcomes: dict[int, list[str]], entered: set[int]) -> Any:
    class DryFlow(flow_class):  # type: ignore[misc, valid-type]
        """Notes what it would run. It takes the two sides of any add to be alike."""

        tensor, cause = Unknown, None

        def can_add(self, x: Any, residual: Any) -> bool:
            return True

        def can_activate(self, x: Any, activation: str) -> bool:
            return True

        def defer(self, layer: Any, norm: Any, x: Any, args: Any, kwargs: Any) -> Any:
            self.flush()
            self.cause = None
            return super().defer(layer, norm, Unknown(), (), {}) if layer._is_plain() else UNKNOWN

        def run(self, deferred: Deferred, activation: tuple[str, Any] | None) -> Any:
            steps = ["add"] * (deferred.residual is not None) + [*(activation or ())][:1]
            cause = self.cause or "no add or activation follows"
            outcomes[id(deferred.norm[0].__self__)].append(", ".join(steps) or _UNFUSED + cause)
            return UNKNOWN

        def bind_module(self, module: Any, args: Any, kwargs: Any) -> Any:
            name, earlier = type(module).__name__, self.cause
            if any(arg is self.waiting for arg in args):
                self.cause = self.obstacle(module) or f"{name} follows"
            else:
                self.cause = earlier or f"{name} runs before its output is used"
            bound = super().bind_module(module, args, kwargs)
            if bound.func is not module:
                self.cause = earlier
                entered.add(id(module))
            return bound

        def items(self, iterable: Any) -> Any:
            return self.value(iterable)

        def add_plainly(self, left: Any, right: Any, in_place: bool) -> Any:
            is_known = isinstance(left, int | str) and type(right) is type(left)
            return left + right if is_known else UNKNOWN

        def _fold(self, effect: Effect | None) -> bool:
            deferred = self.waiting
            if super()._fold(effect):
                return True
            if deferred and effect and deferred in (effect.operand, effect.argument):
                if effect.in_place and effect.operand is not deferred:
                    self.cause = "it is added in place to another tensor"
                elif deferred.holders > 1:
                    self.cause = "its output is used twice"
            return False

        def obstacle(self, module: Module) -> str | None:
            if self.is_watched(module):
                return f"{type(module).__name__} has hooks, or a __call__ of its own"
            plan = vars(module).get(PLAN)
            return plan and plan.obstacle

    return DryFlow


def _outcomes(modules: list[tuple[str, Module]], flow_class: type[Flow]) -> dict[int, list[str]]:
    """By norm, what happens wherever it is called. `modules` has parents first."""
    outcomes: dict[int, list[str]] = defaultdict(list)
    for guess in (False, True):
        entered: set[int] = set()
        dry = _dry(flow_class, outcomes, entered)
        for _, module in modules:
            plan = vars(module).get(PLAN)
            if (
                id(module) not in entered
                and plan
                and getattr(vars(module).get("forward"), "__func__", 0) is plan.entry
            ):
                flow = dry()
                Rehearsal.call(partial(plan.body, flow, module), guess)
                flow.flush()
    return outcomes


def report(
    modules: list[tuple[str, Module]], flow_class: type[Flow], ours: Any, any_norm: Any
) -> str:
    outcomes, by_name = _outcomes(modules, flow_class), dict(modules)
    flow = _dry(flow_class, {}, set())()
    rows = [("norm", "fused with")]
    for name, layer in modules:
        if not isinstance(layer, ours | any_norm):
            continue
        parent = by_name[max((n for n in by_name if name.startswith(f"{n}.")), key=len, default="")]
        found = list(dict.fromkeys(outcomes.get(id(layer), ())))
        if not isinstance(layer, ours):
            found = [_UNFUSED + "it is not converted"]
        elif not layer._is_plain():
            found = [f"its own {layer.activation}"]
        elif not found:
            is_planned = PLAN in vars(parent)
            cause = "no call of it was found" if is_planned else "no fused forward calls it"
            found = [_UNFUSED + (flow.obstacle(layer) or flow.obstacle(parent) or cause)]
        fused = [outcome for outcome in found if not outcome.startswith(_UNFUSED)]
        rows.append((name or "(the model)", " or ".join(fused or found[:1])))
    width = max(len(name) for name, _ in rows)
    return "\n".join(f"{name:{width}}  {outcome}" for name, outcome in rows)
