"""Name all that this machine lacks. The status is 1 if no step could run on a GPU."""

import importlib
import shutil
import sys


def _lacking(*modules):
    for module in modules:
        try:
            importlib.import_module(module)
        except Exception as error:  # a package built for another PyTorch raises RuntimeError
            print(f"{sys.executable} cannot import {module}: {error}")
            yield module


def main():
    essential = [*_lacking("numpy", "llvmlite", "filelock", "cuda.bindings", "torch")]
    optional = [*_lacking("pytest", "hypothesis", "torchvision")]
    optional += [] if shutil.which("compute-sanitizer") else ["compute-sanitizer"]
    if optional:
        print(f"The steps that need these will fail: {' '.join(optional)}")
    if essential:
        return f"Every step needs these: {' '.join(essential).replace('.', '-')}"

    import torch

    if not torch.cuda.is_available():
        return f"PyTorch {torch.__version__} finds no NVIDIA GPU"
    print(f"PyTorch {torch.__version__} on {torch.cuda.get_device_name()}")
    return None


if __name__ == "__main__":
    sys.exit(main())
