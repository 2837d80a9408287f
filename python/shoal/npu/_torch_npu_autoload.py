"""Loads the stand-in on `import torch`. Its presence also tells a stand-in from the real package.

It is outside `torch_npu`, which may itself be in the middle of importing torch.
"""

from importlib import import_module
from importlib.util import find_spec


def on_import() -> None:
    # The Ascend tree's set_env.sh is also for C programs, whose users' Python may lack Shoal.
    if find_spec("shoal") is not None:
        import_module("torch_npu")
