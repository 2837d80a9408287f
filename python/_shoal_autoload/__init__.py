"""Runs on every `import torch`, and must neither fail nor change anything for other backends.

It is outside the package `shoal`, so that a program's own module of that name cannot break it.
"""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any


def on_import() -> None:
    if hasattr(sys.modules.get("shoal"), "_LAZY_NAMES"):
        # Shoal was imported before torch, and so could not register its names then.
        from shoal._loading import allow_loading

        allow_loading()
    c10d: Any = sys.modules.get("torch.distributed.distributed_c10d")
    if not hasattr(c10d, "BackendConfig"):
        return
    if not hasattr(c10d.Backend, "_ensure_backend_registered"):
        _register_on_demand(c10d)
    if hasattr(c10d, "_new_process_group_helper"):
        _replace_on_demand(c10d)
    wrap_flight_recorder()


@functools.cache
def wrap_flight_recorder() -> None:
    """Once a job has used Shoal, its calls appear in the flight recorder's dumps. The functions are
    wrapped now, since a program may import them by name before that."""

    def wrapped(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            if ours := getattr(sys.modules.get("shoal.pytorch._recorder"), name, None):
                return ours(original, *args, **kwargs)
            return original(*args, **kwargs)

        return call

    core = sys.modules.get("torch._C._distributed_c10d")
    for name in ("_dump_fr_trace", "_dump_fr_trace_json", "_dump_fr_trace_file", "_reset_fr_trace"):
        if original := getattr(core, name, None):
            setattr(core, name, wrapped(name, original))


def _replace_on_demand(c10d: Any) -> None:
    """Reads SHOAL_REPLACE when a group is made, since a program may set it after `import torch`."""
    create = c10d._new_process_group_helper

    @functools.wraps(create)
    def create_or_replace(*args: Any, **kwargs: Any) -> Any:
        if not os.environ.get("SHOAL_REPLACE"):
            return create(*args, **kwargs)
        from shoal.pytorch._replace import create_group

        return create_group(create, *args, **kwargs)

    c10d._new_process_group_helper = create_or_replace


def _register_on_demand(c10d: Any) -> None:
    """From 2.14 on, PyTorch loads a backend's entry point when a job names it. This does the same
    for earlier versions, in which registering any backend changes how "cpu:gloo" is set up."""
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
