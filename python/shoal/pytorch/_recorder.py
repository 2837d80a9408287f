"""Adds Shoal's calls to the dumps of PyTorch's flight recorder, in the form that its tools read."""

import heapq
import json
import math
import os
import pickle
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from _shoal_autoload import wrap_flight_recorder

from shoal import pytorch

Fields = dict[str, Any]
DEFAULT_CAPACITY = 2000
# The analyser refuses the name of any library that it does not know, and at first even Gloo's.
LIBRARY = "gloo" if torch.__version__ >= (2, 14) else "nccl"


def _setting(*names: str) -> str:
    return next((os.environ[name] for name in names if os.environ.get(name)), "")


def start(adapter: Any) -> None:
    """Reads PyTorch's settings. Stacks are slow to gather, so a job must ask by setting a size."""
    size = _setting("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
    try:
        capacity = max(int(size or DEFAULT_CAPACITY), 0)
    except ValueError:
        raise ValueError(f'TORCH_FR_BUFFER_SIZE must be a whole number, not "{size}".') from None
    cpp_stacks = _setting("TORCH_FR_CPP_STACK", "TORCH_NCCL_TRACE_CPP_STACK").lower()
    adapter.configure_recorder(capacity, bool(size), cpp_stacks in ("1", "y", "yes", "t", "true"))
    wrap_flight_recorder()
    # From 2.16 on, PyTorch would otherwise record each call again, with its stack.
    recorded = ["shoal", "hccl"] if pytorch._has_stand_in() else ["shoal"]
    vars(dist.distributed_c10d).get("_FR_SELF_RECORDING_BACKENDS", set()).update(recorded)


# _shoal_autoload calls these four in place of PyTorch's functions, whose parameters they repeat.
# Shoal's calls are listed with Gloo's, which is the default `backend`, and alone under "shoal".


def _dump_fr_trace(
    original: Callable[..., bytes],
    includeCollectives: bool | None = None,
    includeStackTraces: bool | None = None,
    onlyActive: bool | None = None,
    backend: str = "gloo",
) -> bytes:
    arguments = includeCollectives, includeStackTraces, onlyActive
    if backend not in ("gloo", "shoal"):
        return original(*arguments, backend)
    dump = pickle.loads(original(*arguments))
    wanted = includeCollectives is not False, includeStackTraces is not False, bool(onlyActive)
    return pickle.dumps(_merged(dump, backend, *wanted, is_json=False))


def _dump_fr_trace_json(
    original: Callable[..., bytes],
    includeCollectives: bool | None = None,
    onlyActive: bool | None = None,
    backend: str = "gloo",
) -> bytes:
    if backend not in ("gloo", "shoal"):
        return original(includeCollectives, onlyActive, backend)
    dump = json.loads(original(includeCollectives, onlyActive))
    wanted = includeCollectives is not False, False, bool(onlyActive)
    return json.dumps(_merged(dump, backend, *wanted, is_json=True)).encode()


def _dump_fr_trace_file(
    original: Callable[..., None],
    rank: int,
    includeCollectives: bool | None = None,
    includeStackTraces: bool | None = None,
    onlyActive: bool | None = None,
    backend: str = "gloo",
) -> None:
    arguments = includeCollectives, includeStackTraces, onlyActive, backend
    original(rank, *arguments)
    if backend in ("gloo", "shoal"):
        cache = Path(_setting("XDG_CACHE_HOME") or Path.home() / ".cache")
        prefix = _setting("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
        path = Path(f"{prefix or cache / 'torch/comm_lib_trace_'}{rank}")
        core: Any = torch._C._distributed_c10d
        path.write_bytes(core._dump_fr_trace(*arguments))


def _reset_fr_trace(original: Callable[..., None], backend: str = "gloo") -> None:
    original(backend)
    if backend in ("gloo", "shoal"):
        pytorch._adapter().clear_recorder()


def _merged(
    dump: Fields, backend: str, with_calls: bool, stacks: bool, only_active: bool, is_json: bool
) -> Fields:
    if backend == "shoal":
        dump |= {"pg_config": {}, "pg_status": {}, "entries": []}
    # An idle group is listed too, so that the analyser can tell which rank has not made a call.
    groups = []
    for group in list(dist.distributed_c10d._world.pg_map):
        if own := pytorch._backend_of(group):
            own.poll_pending()
            groups.append(own.label())
    calls = pytorch._adapter().recorded_calls(stacks)
    for label in [*groups, *(call["group"] for call in calls)]:
        config = {"name": label["name"], "desc": label["description"]}
        dump["pg_config"][label["name"]] = config | {"ranks": str(label["global_ranks"])}

    first_group_id = max(map(int, dump["pg_status"]), default=-1) + 1
    entries = [_entry(call, first_group_id, stacks, is_json) for call in _in_order(calls)]
    for group_id, status in _statuses(entries).items():
        dump["pg_status"][group_id] = {k: str(n) if is_json else n for k, n in status.items()}
    if with_calls:
        entries = [each for each in entries if not only_active or each["state"] != "completed"]
        dump["entries"] = _interleaved(dump.get("entries", []), entries)
    return dump


def _in_order(calls: list[Fields]) -> list[Fields]:
    """The analyser lines ranks up by their records' numbers, so sends and receives take up none."""
    collectives = [call for call in calls if not call["is_p2p"]]
    transfers = [call for call in calls if call["is_p2p"]]
    ordered = list(heapq.merge(collectives, transfers, key=lambda call: call["created_ns"]))
    number = collectives[0]["number"] if collectives else 0
    for call in ordered:
        call["number"] = number
        number += not call["is_p2p"]
    return ordered


def _interleaved(theirs: list[Fields], ours: list[Fields]) -> list[Fields]:
    if not theirs or not ours:
        return theirs or ours
    merged = list(heapq.merge(theirs, ours, key=lambda entry: entry["time_created_ns"]))
    for number, entry in enumerate(merged, theirs[0]["record_id"] + ours[0]["record_id"]):
        entry["record_id"] = number
    return merged


def _statuses(entries: list[Fields]) -> dict[str, dict[str, int]]:
    found: dict[str, dict[str, int]] = {}
    for entry in entries:
        if not entry["is_p2p"]:
            number = entry["collective_seq_id"]
            status = found.setdefault(str(entry["pg_id"]), {"last_completed_collective": -1})
            status["last_enqueued_collective"] = status["last_started_collective"] = number
            if entry["state"] == "completed":
                status["last_completed_collective"] = number
    return found


def _entry(call: Fields, first_group_id: int, stacks: bool, is_json: bool) -> Fields:
    name, inputs, outputs = _as_analysed(call)
    group, completed = call["group"], call["completed_ns"]
    unknown = 0 if is_json else None
    threads = (thread.name for thread in threading.enumerate() if thread.ident == call["thread"])
    entry = {
        "record_id": call["number"],
        "pg_id": first_group_id + group["id"],
        "process_group": (group["name"], group["description"]),
        "thread_id": str(call["thread"]),
        "thread_name": next(threads, ""),
        "collective_seq_id": call["collectives"],
        "p2p_seq_id": call["transfers"],
        "op_id": call["collectives"] + call["transfers"],
        "is_p2p": call["is_p2p"],
        "profiling_name": f"{LIBRARY}:{name}",
        "input_dtypes": [dtype for dtype, _ in inputs],
        "input_sizes": [sizes for _, sizes in inputs],
        "output_dtypes": [dtype for dtype, _ in outputs],
        "output_sizes": [sizes for _, sizes in outputs],
        "timeout_ms": call["timeout_ms"],
        "state": "completed" if completed else "scheduled",
        "retired": call["is_retired"],
        "time_created_ns": call["created_ns"],
        "time_discovered_started_ns": call["created_ns"] if completed else unknown,
        "time_discovered_completed_ns": completed or unknown,
    }
    if completed and call["milliseconds"] is not None:
        entry["duration_ms"] = call["milliseconds"]
    if stacks:
        keys = "name", "filename", "line"
        entry["frames"] = [dict(zip(keys, frame, strict=True)) for frame in call["frames"]]
    return entry


def _as_analysed(call: Fields) -> tuple[str, list[Any], list[Any]]:
    """The analyser compares only a list's first tensor, and expects equal parts from all ranks."""
    name, inputs, outputs = call["title"].removeprefix("shoal:"), call["inputs"], call["outputs"]
    if call["is_p2p"]:
        rank, peer = call["group"]["rank"], call["peer"]
        return f"send {rank}->{peer}" if name == "send" else f"recv {rank}<-{peer}", inputs, outputs
    if name == "barrier" and LIBRARY == "nccl":
        return "all_reduce_barrier", inputs, outputs
    if name == "all_to_all" and len(inputs) > 1:
        return name, _joined(inputs), _joined(outputs)
    if call["has_list"]:
        gathers = name == "all_gather"
        parts = outputs if gathers else inputs
        if len(parts) != len(call["group"]["global_ranks"]) or parts.count(parts[0]) != len(parts):
            return "ALLGATHER_coalesced" if gathers else "REDUCE_SCATTER_coalesced", parts, parts
        stacked = [(parts[0][0], [len(parts), *parts[0][1]])]
        return (name, inputs, stacked) if gathers else (name, stacked, outputs)
    return name, inputs, outputs


def _joined(tensors: list[Any]) -> list[Any]:
    return [(tensors[0][0], [sum(math.prod(sizes) for _, sizes in tensors)])]
