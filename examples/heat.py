"""Heat spreads around a ring of cells, of which each rank holds a stretch. It needs no NumPy.

Run it with `shoal run -n 4 python examples/heat.py`.
"""

from array import array

import shoal

CELLS, STEPS = 24, 100

world = shoal.init()
left, right = (world.rank - 1) % world.size, (world.rank + 1) % world.size
counts = [len(range(rank, CELLS, world.size)) for rank in range(world.size)]
if 0 in counts:
    raise SystemExit(f"{CELLS} cells are too few for {world.size} ranks")

# The first and last entries are copies of the neighbours' cells.
cells = array("d", [0.0] * (counts[world.rank] + 2))
if world.rank == 0:
    cells[1] = 100.0
heat = memoryview(cells)

for _ in range(STEPS):
    from_left = world.async_.recv(heat[:1], left, tag=0)
    from_right = world.async_.recv(heat[-1:], right, tag=1)
    world.send(heat[-2:-1], right, tag=0)
    world.send(heat[1:2], left, tag=1)
    from_left.wait()
    from_right.wait()
    spread = [(heat[i - 1] + 2 * heat[i] + heat[i + 1]) / 4 for i in range(1, len(heat) - 1)]
    heat[1:-1] = array("d", spread)

ring = array("d", [0.0] * CELLS)
world.all_gather_v(heat[1:-1], ring, counts)
if world.rank == 0:
    print(f"hottest {max(ring):.3f}, coldest {min(ring):.3f}, total {sum(ring):.3f}")
