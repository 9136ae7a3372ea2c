"""Array programs whose copies matter, for the simulator, as `scheduling_movement` has them."""

from __future__ import annotations

from simulation.simulator import Item, Simulation

CHUNK = 2**21
NETWORK, LINK = CHUNK / 0.335, CHUNK / 0.094  # bytes a second


def node(cpus: int = 3) -> Simulation:
    """One GPU, and that many CPU workers of four threads."""
    simulation = Simulation(0, 1, bandwidth=NETWORK, link_rate=LINK)
    for _ in range(cpus):
        simulation.add_worker("cpu", threads=4)
    return simulation


def _read() -> Item:
    return Item("read", 0.02, 0.02, nbytes=CHUNK, plain=True)


def stream(chunks: int, cpu: float, gpu: float) -> list[Item]:
    """Each chunk is read and then reduced."""
    reads = [_read() for _ in range(chunks)]
    return [item for read in reads for item in (read, Item("reduce", cpu, gpu, [read], 8))]


def stencil(chunks: int, rounds: int, cpu: float, gpu: float) -> list[Item]:
    """In each round a chunk is filtered, with a slice of each neighbour."""
    items = state = [_read() for _ in range(chunks)]
    for _ in range(rounds):
        halos = [Item("halo", 0, 0, [x], 8192, plain=True, rearranges=True) for x in state]
        state = [
            Item("filter", cpu, gpu, [x, *halos[max(i - 1, 0) : i], *halos[i + 1 : i + 2]], CHUNK)
            for i, x in enumerate(state)
        ]
        items = [*items, *halos, *state]
    return items
