"""The fused operators beside the pairs of calls that they replace."""

from dataclasses import replace

from bench.grid.one_host import mpi_rivals
from bench.harness.cluster import cluster, may_make_hosts
from bench.harness.jobs import Contender, measure
from bench.harness.page import BUILD, machine, publish
from bench.harness.results import Results, size_text, table, time_text
from bench.pytorch.report import run_ranks

# In the order of Kind in matmul.cpp.
MATMULS = ("all_gather_matmul", "matmul_reduce_scatter", "matmul_all_reduce")
SIDE = 2048
MATRIX_BYTES = SIDE * SIDE * 4
# With less than a whole segment, the shaper cuts each into packets, on the cores that compute.
BURST_KIB = 128
ONE_THREAD = {"OMP_NUM_THREADS": "1"}


def in_one_host(program: str, way: str) -> Contender:
    command = [str(BUILD / "bin/shoal"), "run", "-n", "2", str(BUILD / "bin" / program), way]
    return Contender(way, command, ONE_THREAD)


def adds(rounds: int) -> None:
    sizes = (480 * 256 * 2, 1 << 20, 4 << 20, 16 << 20, 64 << 20)
    cells = [("all_gather", size) for size in sizes]
    rivals = mpi_rivals(2, "fused")
    ours = [in_one_host("fused_add", way) for way in ("pair", "fused", "sum-only")]
    samples = measure([*rivals, *ours], 2, cells, rounds)
    own, mpi = Results(samples, ["pair"]), Results(samples, [each.name for each in rivals])
    rows = [
        [
            size_text(cell[1]),
            time_text(mpi.time(cell, mpi.rival(cell))),
            time_text(own.time(cell, "pair")),
            time_text(own.time(cell, "fused")),
            f"**{own.ratio(cell, 'fused'):.2f}x**",
            f"**{own.ratio(cell, 'sum-only'):.2f}x**",
            f"{mpi.ratio(cell, 'fused'):.2f}x",
        ]
        for cell in cells
    ]
    head = ["Sum", "Best MPI + add, µs", "Our pair, µs", "Fused, µs", "Over our pair"]
    head += ["With no gather output", "Over the MPI"]
    publish("fused-add", [f"{rounds} rounds on {machine()}.", table(head, rows)])


def products(rounds: int) -> None:
    if not may_make_hosts():
        return
    cells = [(name, MATRIX_BYTES) for name in MATMULS]
    ways = ("product", "pair", "fused")
    ours = [replace(in_one_host("fused_matmul", way), operations=MATMULS) for way in ways]
    near = Results(measure(ours, 2, cells, rounds, calls=1), ["pair"])
    rows = []
    for cell in cells:
        sent = MATRIX_BYTES if cell[0] == "matmul_all_reduce" else MATRIX_BYTES // 2
        rate = round(sent * 8e-6 / near.time(cell, "product"))
        with cluster(2, [rate], BURST_KIB) as hosts:
            settings = ONE_THREAD | {"SHOAL_BANDWIDTH": hosts.bandwidth([0])}
            program = str(BUILD / "bin/fused_matmul")
            jobs = (hosts.job(way, [program, way], 1, **settings) for way in (*ways, "transfer"))
            ours = [replace(job, operations=MATMULS) for job in jobs]
            far = Results(measure(ours, 2, [cell], min(rounds, 5), calls=1), ["pair"])
        times = (far.time(cell, way) for way in ("product", "transfer", "pair", "fused"))
        ratios = (f"**{each.ratio(cell, 'fused'):.2f}x**" for each in (far, near))
        rows.append([cell[0], str(rate), *(f"{time * 1e3:.0f}" for time in times), *ratios])
    head = ["", "Mbit/s", "Product, ms", "Transfer, ms", "Pair, ms", "Fused, ms", "Over the pair"]
    intro = f"{min(rounds, 5)} rounds on the link and {rounds} in shared memory, on {machine()}."
    publish("fused-matmul", [intro, table([*head, "In shared memory"], rows)])


def beside_pytorch(rounds: int) -> None:
    run = run_ranks("bench.fused.ranks", rounds)
    samples = {(f"{name} {layout}", rows): times for name, layout, rows, times in run["cells"]}
    own, wide = Results(samples, ["bfloat16"]), Results(samples, ["float32"])
    rows = []
    for layout, count in dict.fromkeys((layout, count) for _, layout, count, _ in run["cells"]):
        cells = [(f"{name} {layout}", count) for name in MATMULS]
        times = (time_text(own.time(cells[-1], way)) for way in ("bfloat16", "fused"))
        ratios = (f"**{own.ratio(cell, 'fused'):.1f}x**" for cell in cells)
        least = min(wide.ratio(cell, "fused") for cell in cells)
        rows.append([f"`{layout}`", f"{count:,}", *times, *ratios, f"{least:.2f}x"])
    head = ["Right matrix", "Rows", "Pair, µs", "Fused, µs", *MATMULS, "Over float32"]
    counts = sorted({len(times["fused"]) for times in samples.values()})
    taken = f"{counts[0]} to {counts[-1]}" if len(counts) > 1 else counts[0]
    intro = (
        f"{taken} rounds on {machine()}, with PyTorch {run['version']}. "
        f"The worst of {len(samples)} cells is **{own.worst('fused'):.2f}x**."
    )
    publish("fused-pytorch", [intro, table(head, rows)])
