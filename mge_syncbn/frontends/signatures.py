"""The argument orders and spellings of the layers that ours replace."""

from typing import Any

_POSITIONAL = (
    "eps",
    "momentum",
    "affine",
    "track_running_stats",
    "activation",
    "activation_param",
    "group",
)


def abn_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """What any release of mapillary's layers takes after `num_features`, as keywords of ours."""
    names = list(_POSITIONAL)
    if len(args) > 3 and isinstance(args[3], str):
        names.remove("track_running_stats")  # before 1.1 the activation came in its place
    if len(args) > len(names):
        raise TypeError(f"expected at most {len(names) + 1} positional arguments")
    if twice := set(names[: len(args)]) & set(kwargs):
        raise TypeError(f"got multiple values for argument {twice.pop()!r}")
    given = {"activation": "leaky_relu", **dict(zip(names, args, strict=False)), **kwargs}
    activation = str(given["activation"]).lower()
    if "slope" in given:
        if "activation_param" in given:
            raise TypeError("give slope or activation_param, not both")
        slope = given.pop("slope")
        given["activation_param"] = slope if activation == "leaky_relu" else None  # ELU had none
    if activation == "none":
        given["activation"] = "identity"
    return {"activation_param": 0.01} | given


def check_naive_order(args: tuple[Any, ...]) -> None:
    """PaddleOCR's naive layer takes momentum second, where eps comes here and in detectron2."""
    if len(args) > 1 and isinstance(args[1], float) and args[1] >= 0.1:
        raise ValueError(
            f"eps={args[1]} looks like a momentum: the order is (num_features, eps, momentum), "
            "where PaddleOCR's is (num_features, momentum, epsilon). Give both by keyword"
        )
