"""Runs in each of vLLM's processes, and imports nothing unless SHOAL_REPLACE names Gloo.

It is a general plug-in because VLLM_TARGET_DEVICE=cpu skips those for platforms, and because the
platform that vLLM chose, such as that for AMD's Zen, should stay.
"""

import os


def on_load() -> None:
    if "gloo" not in os.environ.get("SHOAL_REPLACE", "").lower().replace(",", " ").split():
        return
    from vllm import envs
    from vllm.platforms import current_platform

    if not current_platform.is_cpu():
        return
    # vLLM imports the communicator by this name, and only if a group has several ranks.
    name = "shoal.vllm.create_communicator"
    type(current_platform).get_device_communicator_cls = staticmethod(lambda: name)
    # A compiled model holds its communicator's operators. These variables are the cache's key.
    envs.environment_variables["SHOAL_REPLACE"] = lambda: os.environ.get("SHOAL_REPLACE")
