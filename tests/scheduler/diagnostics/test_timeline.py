import random

import pytest

from dask_hybrid.core.durations import Signature
from dask_hybrid.scheduler.diagnostics import report
from dask_hybrid.scheduler.diagnostics.report import (
    MeasuredWork,
    build_timeline,
    lower_bound,
)
from dask_hybrid.scheduler.diagnostics.snapshot import Recording, WorkerSlots
from dask_hybrid.scheduler.policy.core import TaskSpan

BLUR = Signature("blur", ("blur:0",))
WORKERS = {"c": WorkerSlots("c", "cpu", 2), "g": WorkerSlots("g", "gpu", 1)}


def run_of(*bars, last=None, projections=(), speedup=4.0):
    spans = [TaskSpan(w, "gpu" if w == "g" else "cpu", 1, BLUR, *rest) for w, *rest in bars]
    now = max((span.stop for span in spans), default=0)
    recording = Recording(now, spans, True, projections, WORKERS, {BLUR: speedup})
    return build_timeline(recording, last)


def test_idle_time_counts_the_slots_that_never_ran():
    run = run_of(("c", 100, 104), ("g", 100, 101), ("g", 101, 102))
    assert [(lane.name, lane.busy) for lane in run.lanes] == [("g", 2), ("c #0", 4), ("c #1", 0)]
    assert {name: (p.idle, p.finish) for name, p in run.pools().items()} == {
        "gpu": (0.5, 2),
        "cpu": (0.5, 4),
    }
    assert (run.length, run.bound) == (4, pytest.approx(12 / (2 + 4)))


def test_the_time_between_two_computations_is_cut_out():
    plans = [(99.9, {"gpu": 101.5}), (400, {"gpu": 401}), (699.9, {"gpu": 702})]
    run = run_of(("g", 100, 101), ("g", 700, 702), projections=plans)
    assert (run.length, run.pauses, run.lanes[0].busy) == (3, [(1, 599)], 3)
    assert run.projections == {"gpu": [(0, 1.5), (1, 3)]}
    assert run_of(("g", 100, 101), ("g", 700, 702), last=60).length == 2
    assert run_of() is None


def test_a_seceded_task_gives_up_its_slot_and_a_departed_worker_keeps_its_lane():
    run = run_of(("g", 0, 10), ("g", 1, 2), ("gone", 0, 5))
    assert {lane.name: lane.busy for lane in run.lanes if lane.tasks} == {"g": 2, "gone": 5}


def test_the_bound_counts_the_longest_chain_with_each_task_on_its_faster_device():
    chain = [("g", 0, 1, 1, ()), ("c", 1, 5, 2, (1,)), ("g", 5, 6, 3, (2, 4))]
    run = run_of(*chain, ("c", 0, 2, 4, ()))
    assert (run.length, run.bound, run.critical_path) == (6, 3, 3)
    marked = [task.start for lane in run.lanes for task in lane.tasks if task.is_critical]
    assert sorted(marked) == [0, 1, 5]


def test_host_work_on_a_gpu_worker_leaves_the_gpu_idle():
    spans = [TaskSpan("g", "gpu", 1, BLUR, 0, 1), TaskSpan("g", "host", 1, Signature("read"), 0, 4)]
    run = build_timeline(Recording(4, spans, True, [], WORKERS, {}))
    assert (run.pools()["gpu"].idle, run.pools()["gpu"].tasks) == (0.75, 1)
    assert run.tasks["read"] == {"cpu": 1}


def test_gpus_take_the_highest_speedup_first_in_the_bound():
    assert lower_bound([MeasuredWork(20, 0, 20), MeasuredWork(10, 0, 0.5)], 10, 1) == pytest.approx(
        1
    )
    assert lower_bound([MeasuredWork(0, 6, None), MeasuredWork(4, 0, 2)], 2, 1) == 6
    assert lower_bound([MeasuredWork(8, 0, 3)], 4, 0) == 2


@pytest.mark.parametrize("seed", range(5))
def test_no_split_of_the_work_beats_the_bound_and_one_comes_close(seed):
    rng = random.Random(seed)
    a, b = (MeasuredWork(rng.uniform(1, 9), 0, rng.uniform(0.3, 9)) for _ in range(2))
    shares = [i / 100 for i in range(101)]
    best = min(
        max((x * a.cpu + y * b.cpu) / 3, (1 - x) * a.cpu / a.speedup + (1 - y) * b.cpu / b.speedup)
        for x in shares
        for y in shares
    )
    assert 0.95 * best <= lower_bound([a, b], 3, 1) <= best + 1e-9


def test_thousands_of_tiny_tasks_draw_as_few_bars_that_keep_the_gaps():
    run = run_of(*(("g", t / 1000, (t + 0.9) / 1000) for t in range(9000) if not 4000 < t < 5000))
    chart = report.slots_chart(run)
    bars = chart.rows["gpu"][0].bars
    assert len(bars) == 2
    assert sum(map(chart.bar_width, bars)) == pytest.approx(report.PLOT_WIDTH * 8 / 9, rel=0.01)


def test_a_prefix_keeps_its_colour_while_others_come_and_go():
    before = report.assign_colours("abc")
    after = report.assign_colours("dcb", previous=before)
    assert (after["b"], after["c"]) == (before["b"], before["c"]) and len(set(after.values())) == 3
