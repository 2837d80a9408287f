"""Checks one of the models with spin: check.py channel|doorbell|revoke.

The memory orders are read from the C++ source, so weakening one there fails this test. Each is
then weakened in turn, which must give a counterexample: otherwise the model would prove nothing.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
SOURCES = HERE.parent.parent / "src"
COMPILER = "cc"
SKIPPED = 77

ORDER = r"std::memory_order_(\w+)"
FENCE = r"std::atomic_thread_fence\(" + ORDER
# The rest of a function, up to its first closing brace.
THEN = r"[^}]*?"


@dataclass(frozen=True)
class AtomicOp:
    """An atomic operation: its macro in the model, and how to find its order in the code."""

    macro: str
    file: str
    pattern: str  # Without a group, the operation has the default order.
    needed: bool = True

    def order(self) -> str:
        found = re.search(self.pattern, (SOURCES / self.file).read_text())
        if not found:
            sys.exit(f"src/{self.file} no longer has {self.macro}. Bring the model up to date.")
        return found[1].upper() if found.groups() else "SEQ_CST"

    def weakened(self) -> str:
        is_full_fence = FENCE in self.pattern and self.order() == "SEQ_CST"
        return "ACQ_REL" if is_full_fence else "RELAXED"


CHANNEL = "transport/shm/channel.hpp"
DOORBELL = "base/doorbell.hpp"
ZERO_COPY = "transport/channels/zero_copy.cpp"
GROUP = "transport/group_transport.cpp"
GROUP_HEADER = "transport/group_transport.hpp"

OPERATIONS = {
    "channel": [
        AtomicOp("POST", CHANNEL, r"sequence\.store\([^;]*" + ORDER),
        AtomicOp("HAS_ARRIVED", CHANNEL, r"sequence\.load\(" + ORDER),
        AtomicOp("TAKE", CHANNEL, r"taken\.store\([^;]*" + ORDER),
        AtomicOp("DELIVERED", CHANNEL, r"taken\.load\(" + ORDER),
    ],
    "doorbell": [
        AtomicOp("ARM_FENCE", DOORBELL, r" arm\(\) \{" + THEN + FENCE),
        AtomicOp("RING_FENCE", DOORBELL, r"void fence_and_ring\(" + THEN + FENCE),
        AtomicOp("WAKE_PEERS_FENCE", GROUP_HEADER, r"void wake_peers\(" + THEN + FENCE),
        # The fences do all that these could.
        AtomicOp("ARM", DOORBELL, r"fetch_or\(armed, " + ORDER, needed=False),
        AtomicOp("RING", DOORBELL, r"word_\.load\(" + ORDER, needed=False),
        AtomicOp("WAKE", "base/doorbell.cpp", r"_strong\(word, word \+ 1, " + ORDER, needed=False),
    ],
    "revoke": [
        AtomicOp("FAIL", GROUP, r"has_failed = true;"),
        AtomicOp("FAIL_FENCE", GROUP, r"has_failed = true;" + THEN + FENCE),
        AtomicOp("FIRST_POLL", GROUP, r"seen = theirs->direct_reads;"),
        AtomicOp("LATER_POLL", GROUP, r"theirs->direct_reads == seen"),
        AtomicOp("FAILED", "transport/shm/control_block.hpp", r"has_failed\.load\(" + ORDER),
        AtomicOp("TOGGLE", ZERO_COPY, r"counter\.store\([^;]*\+ 1, " + ORDER),
        AtomicOp("READ_FENCE", ZERO_COPY, r"ZeroCopyRead::ZeroCopyRead\(" + THEN + FENCE),
        AtomicOp("CONFIRM_FENCE", ZERO_COPY, r"ZeroCopyRead::confirm\(" + THEN + FENCE),
    ],
}

# Faults of logic that a model must notice too.
FAULTS = {
    "channel": ["WRAP_IN_THE_FIRST_LAP", "COPY_OF_TAKEN_RUNS_AHEAD"],
    "doorbell": ["DISARM_WITHOUT_VOIDING_TICKETS"],
    "revoke": [],
}


def run(command: list[str], folder: str) -> str:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def holds(model: str, label: str, macros: dict[str, str]) -> bool:
    """Searches all of the model's states, or up to the first counterexample."""
    defines = [f"-D{name}={value}" for name, value in macros.items()]
    with tempfile.TemporaryDirectory() as folder:
        run(["spin", f"-P{COMPILER} -E -x c", *defines, "-a", str(HERE / f"{model}.pml")], folder)
        run([COMPILER, "-w", "-DSAFETY", "-DNOFAIR", "-DNOCOMP", "-o", "pan", "pan.c"], folder)
        report = run(["./pan", "-n", "-w20"], folder)
    states = re.search(r"(\S+) states, stored", report)
    error = re.search(r"^pan:1: (assertion violated|invalid end state).*", report, re.MULTILINE)
    is_complete = "errors: 0" in report and not re.search("too small|not completed", report)
    # Outgrowing an array is a fault of the model, and no counterexample.
    if not states or not (error or is_complete) or re.search("array index|history_fits", report):
        sys.exit(f"{label}: the search broke down:\n{report}")
    print(f"{label}: {error[1] if error else 'holds'}, {states[1]} states", flush=True)
    return error is None


def main(model: str) -> int:
    for tool in ("spin", COMPILER):
        if not shutil.which(tool):
            print(f"Skipped: {tool} is not installed.")
            return SKIPPED
    orders = {op.macro: op.order() for op in OPERATIONS[model]}
    print(" ".join(f"{name}={order}" for name, order in orders.items()))
    if not holds(model, "as in the code", orders):
        return 1
    spare = {op.macro: op.weakened() for op in OPERATIONS[model] if not op.needed}
    if spare and not holds(model, f"with {', '.join(spare)} relaxed", orders | spare):
        return 1
    changes = [(op.macro, op.weakened()) for op in OPERATIONS[model] if op.needed]
    changes += [(fault, "1") for fault in FAULTS[model]]
    unnoticed = [
        name for name, value in changes if holds(model, f"{name}={value}", orders | {name: value})
    ]
    if unnoticed:
        print(f"The model misses a change to {', '.join(unnoticed)}.")
    return 1 if unnoticed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
