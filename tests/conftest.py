"""Each framework's tests run in the environment that has it; the core's run in both."""

import os
from importlib.util import find_spec

from hypothesis import HealthCheck, settings

collect_ignore = [
    f"frontends/{framework}" for framework in ("megengine", "torch") if not find_spec(framework)
]

# MegEngine would move its tests to any GPU that it sees. The tests for a card need PyTorch.
if not find_spec("torch"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
