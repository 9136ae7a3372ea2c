"""The policy in simulated time, where durations are exact and nothing is flaky."""

import random
import subprocess
import sys
import weakref
from collections import Counter

import pytest

from dask_hybrid.core.durations import Hardware
from dask_hybrid.scheduler.policy.cluster import WorkerModel
from dask_hybrid.scheduler.policy.core import Policy
from dask_hybrid.scheduler.policy.placement import Reason
from dask_hybrid.scheduler.policy.work import JobQueue
from simulation.simulator import Item, Simulation, items_of
from simulation.workloads import FIRST_RUNS, WORKLOADS, Work, Workload, lower_bound, optimum


def alike(count, name="work", cpu=0.4, gpu=0.1, **details):
    return [Item(name, cpu, gpu, **details) for _ in range(count)]


def pools(items):
    return Counter(item.worker.pool for item in items)


def warmed(simulation, items):
    simulation.run(items)
    simulation.now += 1
    return simulation


def test_the_policy_imports_no_dask():
    check = "import sys, dask_hybrid.scheduler.policy.core; sys.exit('dask' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_pools_finish_together_near_the_bound(name):
    workload = WORKLOADS[name]
    simulation, bound = Simulation(workload.cpus, workload.gpus), lower_bound(workload)
    slack = 0.1 if workload.chained else 0  # the bound leaves out filling the pipeline
    assert simulation.run(items_of(workload)) / bound < 1.1 + slack
    simulation.now += 1
    assert simulation.run(items_of(workload)) / bound < 1.07 + slack


@pytest.mark.parametrize("seed", range(25))
def test_equal_tasks_finish_at_the_exact_optimum_whatever_the_speedup(seed):
    rng = random.Random(seed)
    cpus, gpus, count = rng.randint(1, 20), rng.randint(1, 4), rng.randint(1, 150)
    cpu, gpu = 10.0, 10.0 / rng.choice([0.2, 0.7, 1.2, 3, 9, 40])
    simulation = warmed(Simulation(cpus, gpus), alike(60, cpu=cpu, gpu=gpu))
    makespan = simulation.run(alike(count, cpu=cpu, gpu=gpu))
    assert makespan <= 1.02 * optimum(count, [cpu] * cpus + [gpu] * gpus)


@pytest.mark.parametrize(
    "seed", [*range(10), *(pytest.param(n, marks=pytest.mark.slow) for n in range(10, 40))]
)
def test_no_task_is_lost_or_misplaced_in_random_graphs_on_a_changing_cluster(seed):
    rng = random.Random(seed)
    simulation = Simulation(
        rng.randint(1, 5),
        rng.randint(1, 3),
        threads=rng.choice([1, 1, 3]),
        queue=JobQueue(rng.choice(["tqdp", "fifo"])),
    )
    simulation.slowdown = lambda item, worker: rng.choice([1] * 20 + [0.3, 15])
    kinds = [
        {
            "name": f"kind{i}",
            "cpu": 10 ** rng.uniform(-3, 0),
            "gpu": 10 ** rng.uniform(-3, 0),
            "pool": rng.choice([None, None, None, "cpu", "gpu"]),
            "nbytes": rng.choice([0, 100, 10**7, 10**9]),
            "setup": rng.choice([0, 0, 0, 0.1, 5]),
            "plain": rng.random() < 0.2,
            "repeatable": rng.random() < 0.5,
        }
        for i in range(rng.randint(1, 5))
    ]
    everything = []
    for client in "abc":
        job = []
        for _ in range(rng.randint(1, 50)):
            after = rng.sample(job, min(len(job), rng.choice([0, 0, 1, 1, 2, 8])))
            job.append(Item(after=after, priority=rng.choice([0, 0, 0, 1]), **rng.choice(kinds)))
        everything += job
        simulation.at(rng.uniform(0, 2), lambda j=job, c=client: simulation.submit(j, c))

    def replace_one():
        victim = rng.choice(simulation.workers)
        simulation.kill(victim)
        simulation.add_worker(victim.pool, model=rng.choice(["", "newer"]))

    for _ in range(3):
        simulation.at(rng.uniform(0, 4), replace_one)
    simulation.run(until=2000)
    assert [item for item in everything if item.runs != 1] == []
    assert all(item.pool in (None, item.worker.pool) for item in everything)
    assert not any(worker.sent for worker in simulation.workers)
    assert all(item.start >= earlier.stop for item in everything for earlier in item.after)
    assert not simulation.policy.state.queue.jobs and not simulation.policy.backpressure.pieces


def test_workers_that_come_and_go_on_an_idle_cluster_are_not_kept():
    policy, worker = Policy(), WorkerModel("a", Hardware("cpu"))
    policy.add_worker(worker, now=0)
    policy.remove_worker(worker)
    gone = weakref.ref(worker)
    del worker
    assert gone() is None


def test_one_kind_runs_in_dasks_order():
    items = alike(30)
    Simulation(0, 1).run(items)
    assert sorted(items, key=lambda item: item.start) == items


def test_a_chain_of_single_tasks_finds_out_that_the_gpu_is_slower():
    items = alike(40, cpu=0.1, gpu=0.5)
    for earlier, later in zip(items, items[1:], strict=False):  # noqa: RUF007
        later.after.append(earlier)
    Simulation(2, 1).run(items)
    assert pools(items[10:]) == {"cpu": 30}


def test_work_behind_a_barrier_does_not_lure_slow_slots_into_the_last_tasks():
    simulation = warmed(Simulation(4, 1), alike(60, cpu=1.0, gpu=0.05))
    policy, first = simulation.policy, alike(10, cpu=1.0, gpu=0.05)
    simulation.submit(first)
    task = simulation._tasks[first[0]]
    for i in range(500):
        policy.add(i, task.kind, task.job, (0, 1000 + i), barrier="centres")
    simulation.run(until=simulation.now + 5)
    assert pools(first) == {"gpu": 10}


@pytest.mark.parametrize(("bandwidth", "pool"), [(1e6, "cpu"), (1e11, "gpu")])
def test_transfer_time_is_weighed_against_the_speedup(bandwidth, pool):
    simulation = warmed(Simulation(1, 1, bandwidth=bandwidth), alike(20, size=1e7))
    made = Item("load", 0.1, 0.1, pool="cpu", nbytes=1e7)
    used = Item("work", 0.4, 0.1, after=[made])
    simulation.run([made, used])
    assert used.worker.pool == pool


def test_memory_stays_within_twice_a_chunk_a_slot_and_the_gpus_stay_fed():
    simulation, items = Simulation(14, 2), []
    for _ in range(300):
        items.append(Item("load", 0.02, 0.02, nbytes=8e6, plain=True))
        items.append(Item("scale", 0.005, 0.005, after=[items[-1]], nbytes=8e6, pool="cpu"))
        items.append(Item("filter", 1, 0.05, after=[items[-1]], pool="gpu"))
    assert simulation.run(items) < 1.1 * 300 * 0.05 / 2
    assert simulation.peak <= 2 * 16 * 8e6


def test_producers_wait_for_consumers_that_come_later_in_dasks_order():
    simulation = Simulation(4, 1)
    for _ in ("cold", "warm"):
        loads = alike(100, "load", 0.005, 0.005, nbytes=8e6, plain=True)
        warmed(simulation, loads + [Item("filter", 0.6, 0.04, after=[load]) for load in loads])
    assert simulation.peak <= 2 * 5 * 8e6


def test_a_task_that_needs_more_inputs_than_the_window_holds_gets_them_in_parallel():
    loads = alike(200, "load", 0.1, 0.1, nbytes=8e6, plain=True)
    gather = Item("stack", 0.1, 0.1, after=loads)
    assert Simulation(7, 1, bandwidth=1e12).run([*loads, gather]) < 1.2 * (200 * 0.1 / 8 + 0.1)


def sized(size):
    """A GPU pays a fixed 50 ms, and a CPU 20 times more for each byte."""
    return Item("work", cpu=size * 2e-8, gpu=0.05 + size * 1e-9, size=size)


def test_small_inputs_stay_on_cpus_while_large_ones_go_to_gpus():
    simulation = warmed(Simulation(4, 1), [sized(s) for s in [1e5, 5e7] * 30])
    small, large = [sized(2e5) for _ in range(300)], [sized(4e7) for _ in range(6)]
    simulation.run(small + large)
    assert pools(small)["cpu"] >= 295 and pools(large)["gpu"] >= 5


def test_a_size_that_overflowed_the_gpu_is_kept_off_it_and_smaller_ones_are_not():
    simulation = Simulation(1, 1)
    first = Item("work", 0.4, 0.1, size=1e9, pool="gpu")
    simulation.submit([first])
    simulation.run(until=0)
    for _ in range(3):
        simulation.policy.overflowed(simulation._tasks[first])
    simulation.policy.remove(simulation._tasks.pop(first), 0)
    simulation._events.clear()
    large, small = alike(5, size=2e9), alike(20, size=1e6)
    simulation.run(large + small)
    assert pools(large) == {"cpu": 5} and pools(small)["gpu"] >= 15


@pytest.mark.parametrize("slow_call", [1, 2, 20], ids=["compilation", "early", "straggler"])
def test_one_slow_call_does_not_flip_the_plan(slow_call):
    simulation, calls = Simulation(4, 1), Counter()

    def slowdown(item, worker):
        calls[worker.pool] += 1
        return 200 if worker.pool == "gpu" and calls["gpu"] == slow_call else 1

    simulation.slowdown = slowdown
    for _ in range(5):
        warmed(simulation, last := alike(12, cpu=0.3, gpu=0.01))
    assert pools(last) == {"gpu": 12}


def test_a_device_that_slows_down_loses_the_work_and_wins_it_back():
    simulation = warmed(Simulation(8, 1), alike(100, cpu=0.2, gpu=0.04))

    def iterations(count):
        for _ in range(count):
            seconds = simulation.run(items := alike(24, cpu=0.2, gpu=0.04))
            simulation.now += 0.2
            yield seconds, pools(items)["gpu"]

    simulation.slowdown = lambda item, worker: 20 if worker.pool == "gpu" else 1
    assert sum(on_gpu for _, on_gpu in iterations(10)) <= 6
    slowed = list(iterations(200))
    assert sum(seconds for seconds, _ in slowed) < 1.03 * 200 * 0.612
    simulation.slowdown = lambda item, worker: 1
    assert list(iterations(120))[-1][1] >= 8


@pytest.mark.parametrize("name", FIRST_RUNS)
@pytest.mark.parametrize("repeatable", [True, False], ids=["steps", "undeclared"])
def test_a_bad_first_measurement_is_overtaken_or_else_paid_for_once(name, repeatable):
    workload = FIRST_RUNS[name]
    simulation, times = Simulation(workload.cpus, workload.gpus), []
    for _ in range(3):
        times.append(simulation.run(items := items_of(workload, repeatable=repeatable)))
        assert repeatable or {item.attempts for item in items} == {1}
        simulation.now += 1
    assert max(times[not repeatable :]) < 1.1 * lower_bound(workload)


def test_checking_durations_costs_a_long_job_little():
    kinds = (Work("convolve", 1500, 1.0, 0.05), Work("parse", 1500, 0.2, 0.5))
    simulation = Simulation(4, 1)
    makespan = simulation.run(items_of(workload := Workload(4, 1, kinds)))
    assert any(each.reason is Reason.PROBE for each in simulation.policy.journal.decisions)
    assert makespan < 1.03 * lower_bound(workload)


def test_a_job_leaves_a_pool_to_a_later_one_that_gains_more_there():
    def jobs():
        return alike(100, "parse", 0.2, 0.3), alike(80, "convolve", 1.0, 0.05)

    simulation = warmed(Simulation(14, 2), [item for job in jobs() for item in job])
    first, second = jobs()
    simulation.submit(first, "another client")
    simulation.run(second)
    assert pools(first)["cpu"] >= 95


@pytest.mark.parametrize("model", ["older", ""], ids=["another model", "a slow node"])
def test_unequal_gpus_are_learned_apart(model):
    simulation = Simulation(2, 1)
    slow = simulation.add_worker("gpu", model)
    simulation.slowdown = lambda item, worker: 12 if worker is slow else 1
    warmed(simulation, alike(150, cpu=2, gpu=0.1))
    for count in (5, 23, 40):
        best = optimum(count, [2, 2, 0.1, 1.2])
        assert simulation.run(alike(count, cpu=2, gpu=0.1)) < 1.06 * best
        simulation.now += 1


def test_a_long_setup_is_not_paid_on_many_cpus_for_a_short_job():
    simulation = Simulation(60, 1)
    cold = alike(200, cpu=1.0, gpu=0.05, setup=30)
    assert simulation.run(cold) < 41
    assert len({item.worker for item in cold}) <= 1 + 60 // 8
    fresh = Simulation(60, 1)
    fresh.policy.state.durations = simulation.policy.state.durations
    assert fresh.run(known := alike(200, cpu=1.0, gpu=0.05, setup=30)) < 41
    assert pools(known) == {"gpu": 200}


def test_a_setup_is_paid_only_where_the_job_is_long_enough_to_repay_it():
    simulation = warmed(Simulation(20, 1), alike(2, cpu=1.0, gpu=0.05, setup=30))
    loaded = set(simulation._loaded)
    warmed(simulation, alike(200, cpu=1.0, gpu=0.05, setup=30))
    assert simulation._loaded == loaded
    simulation.run(alike(4000, cpu=1.0, gpu=0.05, setup=30))
    assert len(simulation._loaded) == 21


def test_a_long_queue_of_tiny_jobs_keeps_the_slots_busy_with_few_plans(monkeypatch):
    simulation, plans = warmed(Simulation(2, 2), alike(40, cpu=0.1, gpu=0.1)), []
    monkeypatch.setattr(simulation.policy.journal, "project", lambda *args: plans.append(args))
    for i in range(700):
        simulation.submit(alike(1, cpu=0.1, gpu=0.1), client=str(i))
    assert simulation.run() < 1.05 * 700 * 0.1 / 4
    assert len(plans) < 200


def arrivals(queue, shorts, every):
    simulation = warmed(Simulation(4, 1, queue=queue), alike(40, cpu=1, gpu=0.05))
    long = alike(300, cpu=1, gpu=0.05)
    jobs = [alike(4, cpu=1, gpu=0.05) for _ in range(shorts)]
    for i, job in enumerate(jobs):
        simulation.at(
            simulation.now + (i + 1) * every, lambda j=job, i=i: simulation.submit(j, str(i))
        )
    makespan = simulation.run(long)
    return makespan, [max(i.stop for i in job) - job[0].submitted for job in (long, *jobs)]


def test_short_jobs_overtake_a_long_one_at_no_cost_in_makespan():
    (fifo_makespan, fifo), (makespan, tqdp) = (
        arrivals(JobQueue(name), shorts=10, every=0.7) for name in ("fifo", "tqdp")
    )
    assert max(tqdp[1:]) < 0.4 and min(fifo[1:]) > 4
    assert makespan < 1.03 * fifo_makespan


@pytest.mark.parametrize("gap", [0.15, 0.03], ids=["separate jobs", "one trickle"])
@pytest.mark.parametrize(("ageing", "finishes"), [(0.75, True), (1, False)])
def test_only_ageing_lets_a_long_job_finish_under_endless_short_ones(gap, ageing, finishes):
    simulation = warmed(Simulation(0, 1, queue=JobQueue("tqdp", ageing)), alike(5, gpu=gap))
    for i in range(int(60 / gap)):
        simulation.at(simulation.now + i * gap, lambda: simulation.submit(alike(1, gpu=gap), "x"))
    simulation.run(long := alike(6, gpu=1.0, name="long"), until=simulation.now + 50)
    assert all(item.runs for item in long) == finishes
