"""Runs on every `import torch`, and must neither fail nor change anything for other backends.

It is outside the package `shoal`, so that a program's own module of that name cannot break it.
"""

import functools
import sys
from typing import Any


def on_import() -> None:
    """From 2.14 on, PyTorch loads a backend's entry point when a job names it. This does the same
    for earlier versions, in which registering any backend changes how "cpu:gloo" is set up."""
    if hasattr(sys.modules.get("shoal"), "_LAZY_NAMES"):
        # Shoal was imported before torch, and so could not register its names then.
        from shoal._loading import allow_loading

        allow_loading()
    c10d: Any = sys.modules.get("torch.distributed.distributed_c10d")
    if not hasattr(c10d, "BackendConfig") or hasattr(c10d.Backend, "_ensure_backend_registered"):
        return
    configure = c10d.BackendConfig.__init__

    @functools.wraps(configure)
    def register_if_named(config: Any, backend: Any, *args: Any, **kwargs: Any) -> None:
        names = [pair.rpartition(":")[2] for pair in str(backend).lower().split(",")]
        if "shoal" in names and "shoal" not in c10d.Backend._plugins:
            from shoal.pytorch import register

            register()
            # "cpu:shoal" gets a default backend only if that name, in lower case, comes first.
            plugins = c10d.Backend._plugins
            c10d.Backend._plugins = {"shoal": plugins["SHOAL"], **plugins}
        configure(config, backend, *args, **kwargs)

    c10d.BackendConfig.__init__ = register_if_named
    # `is_backend_available` looks for this function.
    vars(sys.modules["torch.distributed"]).setdefault("is_shoal_available", lambda: True)
