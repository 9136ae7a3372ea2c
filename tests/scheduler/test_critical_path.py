"""Graphs in which tasks wait for each other, in simulated time."""

import random
from statistics import geometric_mean

import pytest

from dask_hybrid.scheduler.policy.placement import Reason
from dask_hybrid.scheduler.policy.work import CriticalPath
from simulation.graphs import GRAPHS, bound, cholesky, heft, long_chain, lu, random_graph
from simulation.rivals import Greedy
from simulation.simulator import Item, Simulation, items_of_graph


def chain(links, name="link", cpu=0.4, gpu=0.1, **details):
    items = [Item(name, cpu, gpu, **details)]
    while len(items) < links:
        items.append(Item(name, cpu, gpu, after=[items[-1]], **details))
    return items


def cold_and_warm(graph):
    simulation = Simulation(graph.cpus, graph.gpus)
    cold = simulation.run(items_of_graph(graph))
    simulation.now += 1
    return cold, simulation.run(items_of_graph(graph))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in GRAPHS if name != "cholesky-16"])
def test_a_warm_run_is_near_heft_and_a_cold_one_no_slower_than_the_gpus_alone(name):
    graph = GRAPHS[name]
    cold, warm = cold_and_warm(graph)
    assert bound(graph) <= warm <= 1.15 * heft(graph)
    assert cold <= Simulation(0, graph.gpus, policy=Greedy).run(items_of_graph(graph))


@pytest.mark.parametrize("tiles", [4, 5, 6, 7])
@pytest.mark.parametrize("shape", [cholesky, lu])
def test_first_measurements_do_not_make_a_short_job_slower_than_the_gpus_alone(shape, tiles):
    graph = shape(tiles)
    alone = Simulation(0, graph.gpus, policy=Greedy).run(items_of_graph(graph))
    assert Simulation(graph.cpus, graph.gpus).run(items_of_graph(graph)) <= alone


def test_a_chain_keeps_to_the_gpu_although_the_work_beside_it_gains_more_there():
    graph = long_chain(20, 70)
    simulation, items = Simulation(graph.cpus, graph.gpus), items_of_graph(graph)
    simulation.run(items)
    assert [item.worker.pool for item in items[:20]].count("cpu") == 1  # to measure it
    assert any(item.worker.pool == "cpu" for item in items[20:])
    reasons = {d.reason for d in simulation.policy.journal.decisions if d.key in items[:20]}
    assert Reason.CRITICAL in reasons


def test_a_kind_that_is_only_ever_ready_alone_finds_its_faster_pool():
    seconds = {"getrf": (0.413, 0.827), "trsm": (0.593, 0.057), "gemm": (0.883, 0.025)}
    graph = lu(10)._replace(cpus=12, gpus=2, seconds=seconds)
    cold, warm = cold_and_warm(graph)
    assert cold < 1.35 * heft(graph) and warm < 1.1 * heft(graph)


def test_a_chain_is_tried_on_the_worker_that_had_its_first_input():
    read = Item("read", 0.02, 0.02, nbytes=2**21, pool="cpu", plain=True)
    links = chain(60, cpu=0.05, gpu=0.5, nbytes=2**21)
    links[0].after.append(read)
    Simulation(1, 1).run([read, *links])
    assert [link.worker.pool for link in links].count("gpu") < 5


def test_a_kind_whose_first_task_happens_to_be_alone_is_not_tried_on_the_critical_path():
    graph, rng = cholesky(8), random.Random(0)
    simulation = Simulation(graph.cpus, graph.gpus)
    simulation.slowdown = lambda item, worker: rng.uniform(1, 1.06)
    assert max(simulation.run(items_of_graph(graph)) for _ in range(2)) < 1.2 * heft(graph)


def test_random_graphs_with_noise_and_transfers_are_near_heft():
    graphs = list(map(random_graph, range(6)))
    cold, warm = zip(*([t / heft(g) for t in cold_and_warm(g)] for g in graphs), strict=True)
    assert geometric_mean(cold) < 1.25 and geometric_mean(warm) < 1.15


def test_the_first_measurement_on_the_slow_pool_goes_to_a_task_with_slack():
    critical, beside = chain(30), [Item("link", 0.4, 0.1) for _ in range(30)]
    simulation = Simulation(1, 1)
    simulation.run(critical + beside)
    first = next(d for d in simulation.policy.journal.decisions if d.pool == "cpu")
    assert first.reason is Reason.TRIAL and first.key in beside


def test_ranks_follow_the_durations_as_they_are_learned():
    many, few = chain(12, "quick", gpu=0.01), chain(6, "slow", gpu=1.0)
    probe = Item("slow", 0.4, 1.0, priority=1), Item("quick", 0.4, 0.01, priority=1)
    Simulation(0, 1).run([*probe, *many, *few])
    assert few[4].stop < many[6].start  # by their number of links, `many` would go first


def test_the_users_priority_comes_before_the_longest_path():
    urgent, long = Item("link", 0.4, 0.1, priority=1), chain(10)
    Simulation(0, 1).run([*long, urgent])
    assert urgent.start < long[0].start


def test_a_short_job_comes_before_the_critical_path_of_a_long_one():
    simulation, long, short = Simulation(0, 1), chain(50), [Item("link", 0.4, 0.1)]
    simulation.at(1.0, lambda: simulation.submit(short, "another client"))
    simulation.run(long)
    assert short[0].stop < 1.4


def test_rank_order_does_not_widen_the_frontier_beyond_the_bound_on_memory():
    simulation, items = Simulation(4, 1), []
    for _ in range(100):
        items += chain(6, cpu=0.2, gpu=0.05, nbytes=8e6)
    simulation.run(items)
    assert simulation.peak <= 4 * 5 * 8e6  # going by rank alone would hold 100 of them


def test_ranking_costs_work_in_proportion_to_the_graph(monkeypatch):
    measure, calls = CriticalPath._measure, []
    monkeypatch.setattr(CriticalPath, "_measure", lambda *args: calls.append(measure(*args)))
    Simulation(2, 1).run(items := chain(2000, cpu=0.04, gpu=0.01))
    assert len(calls) <= 4 * len(items)


def test_the_projected_finish_counts_the_critical_path():
    simulation = Simulation(8, 4)
    simulation.run(chain(5))
    simulation.submit(chain(30))
    finishes = simulation.policy.look(simulation.now).finishes()
    assert finishes["gpu"] == pytest.approx(30 * 0.1, rel=0.1)
