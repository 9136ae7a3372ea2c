"""The figures and the bars that the report and the dashboard show for a run of known times."""

import itertools
import random
import re
from html import unescape
from urllib.request import urlopen
from xml.etree import ElementTree

import pytest

import dask_hybrid as dh
from dask_hybrid.core.durations import Signature
from dask_hybrid.scheduler.diagnostics import dashboard, snapshot
from dask_hybrid.scheduler.policy.core import TaskSpan
from tests.devices.gpus import shared_cluster


def task(worker, start, stop, result=0, inputs=(), *, name="blur", pool=None):
    pool = pool or ("gpu" if worker == "g" else "cpu")
    signature = Signature(name, () if pool == "host" else (f"{name}:0",))
    return TaskSpan(worker, pool, 1, signature, start, stop, result, inputs)


def shared_out(seconds, worker, slots, **options):
    """Work in tasks that are too short to set the bound by themselves."""
    each = seconds / slots / 50
    return [task(worker, n * each, (n + 1) * each, **options) for n in range(50)] * slots


class Page:
    def __init__(self, html):
        self.html = html
        self.text = " ".join(unescape(re.sub("<[^>]*>", " ", html)).split())

    def chart(self, name):
        return ElementTree.fromstring(re.search(f'<svg id="{name}".*?</svg>', self.html, re.S)[0])

    @property
    def slots(self):
        """Each slot's name and idle time."""
        return [each.text for each in self.chart("slots").findall("g/rect[@class='track']/title")]

    @property
    def bars(self):
        return self.chart("slots").findall("g/rect[@fill]")

    def share(self, width):
        """Of the time axis."""
        return float(width) / float(self.chart("slots").find("g/rect").get("width"))

    def share_at(self, x):
        return self.share(float(x) - float(self.chart("slots").find("g/rect").get("x")))


@pytest.fixture(scope="module")
def client():
    with shared_cluster(cpus=0, gpus=0) as client:
        yield client


@pytest.fixture
def remember(monkeypatch):
    """Makes the plugin remember these tasks. Real ones would not take exact times."""

    def remember(*tasks, cpus=2, gpus=1, projections=(), speedups=None):
        slots = {"c": ("cpu", cpus), "g": ("gpu", gpus)}
        workers = {name: snapshot.WorkerSlots(name, *its) for name, its in slots.items() if its[1]}
        known = {t.signature: (speedups or {"blur": 4}).get(t.signature.prefix) for t in tasks}
        now = max(each.stop for each in tasks)
        recording = snapshot.Recording(now, tasks, True, projections, workers, known)
        monkeypatch.setattr(snapshot, "recording", lambda *_, **__: recording)

    return remember


@pytest.fixture
def report_of(client, remember, tmp_path):
    def report_of(*tasks, last=None, **options):
        remember(*tasks, **options)
        return Page(dh.report(client, tmp_path / "run.html", last=last).read_text())

    return report_of


def test_idle_time_counts_the_slots_that_never_ran(report_of):
    page = report_of(task("c", 100, 104), task("g", 100, 101), task("g", 101, 102))
    assert page.slots == ["g: 50% idle", "c #0: 0% idle", "c #1: 100% idle"]
    assert "GPU pool, 1 slot 50% idle 2 tasks, done at 2.00 s" in page.text
    assert "CPU pool, 2 slots 50% idle 1 task, done at 4.00 s" in page.text
    assert "Run time 4.00 s" in page.text
    assert "2.0x The bound is 2.00 s" in page.text  # 12 s of a core, on 2 and a GPU worth 4


def test_the_time_between_two_computations_is_cut_out(report_of):
    tasks = task("g", 100, 101), task("g", 700, 702)
    plans = [(99.9, {"gpu": 101.5}), (400, {"gpu": 401}), (699.9, {"gpu": 702})]
    page = report_of(*tasks, projections=plans)
    assert "Run time 3.00 s" in page.text and "1 pause, 9 min 59 s in all" in page.text
    assert page.slots[0] == "g: 0% idle"
    pause = page.chart("slots").find("line[@class='pause']")
    assert page.share_at(pause.get("x1")) == pytest.approx(1 / 3, abs=0.001)

    chart = page.chart("projections")
    line = chart.find("path[@class='projection gpu']").get("d")
    x0, y0, x1, y1, _ = map(float, re.findall(r"[\d.]+", line))
    zero = float(chart.find("path[@class='past']").get("d").split()[1].partition("H")[0])
    end = float(chart.find("line[@class='mark']").get("y1"))
    shares = page.share_at(x0), (zero - y0) / (zero - end), page.share_at(x1), y1 / end
    assert [3 * each for each in shares] == pytest.approx([0, 1.5, 1, 3], abs=0.01)

    assert "Run time 2.00 s" in report_of(*tasks, last="1 minute").text


def test_a_seceded_task_gives_up_its_slot_and_a_departed_worker_keeps_its_lane(report_of):
    page = report_of(task("g", 0, 10), task("g", 1, 2), task("gone", 0, 5), cpus=0)
    assert page.slots == ["g: 80% idle", "gone: 50% idle"]


def test_the_bound_counts_the_longest_chain_with_each_task_on_its_faster_device(report_of):
    chain = task("g", 0, 1, 1), task("c", 1, 5, 2, (1,)), task("g", 5, 6, 3, (2, 4))
    page = report_of(*chain, task("c", 0, 2, 4))
    assert "Run time 6.00 s" in page.text
    assert "The bound is 3.00 s, set by the critical path" in page.text
    marked = [6 * page.share_at(bar.get("x")) for bar in page.bars if bar.get("class")]
    assert sorted(marked) == pytest.approx([0, 1, 5], abs=0.01)


def test_host_work_on_a_gpu_worker_leaves_the_gpu_idle(report_of):
    page = report_of(task("g", 0, 1), task("g", 0, 4, name="read", pool="host"))
    assert "GPU pool, 1 slot 75% idle 1 task," in page.text
    assert re.search(r"read[ -]+1 0 ", page.text)  # its tasks on the CPU and on the GPU


def test_gpus_take_the_highest_speedup_first_in_the_bound(report_of):
    tasks = *shared_out(20, "c", 5), *shared_out(10, "c", 5, name="parse")
    page = report_of(*tasks, cpus=10, speedups={"blur": 20, "parse": 0.5})
    assert "The bound is 1.00 s" in page.text


def test_work_stays_in_its_pool_if_its_speedup_is_unknown_or_there_is_no_other(report_of):
    tasks = *shared_out(6, "g", 1, name="train"), *shared_out(4, "c", 2), task("c", 6.99, 7)
    assert "The bound is 6.00 s" in report_of(*tasks).text
    assert "The bound is 2.00 s" in report_of(*shared_out(8, "c", 2), cpus=4, gpus=0).text


@pytest.mark.parametrize("seed", range(5))
def test_no_split_of_the_work_beats_the_bound_and_one_comes_close(report_of, seed):
    rng = random.Random(seed)
    (a, a_speedup), (b, b_speedup) = ((rng.uniform(1, 9), rng.uniform(0.3, 9)) for _ in range(2))
    shares = [i / 100 for i in range(101)]
    best = min(
        max((x * a + y * b) / 3, (1 - x) * a / a_speedup + (1 - y) * b / b_speedup)
        for x in shares
        for y in shares
    )
    tasks = *shared_out(a, "c", 1, name="a"), *shared_out(b, "c", 1, name="b")
    page = report_of(*tasks, cpus=3, speedups={"a": a_speedup, "b": b_speedup})
    bound = max(a, b) * page.share_at(page.chart("slots").find("line[@class='mark']").get("x1"))
    assert 0.95 * best <= bound <= best + 0.001  # The mark is drawn to a tenth of a pixel.


def test_thousands_of_tiny_tasks_draw_as_few_bars_that_keep_the_gaps(report_of):
    starts = [n / 1000 for n in range(9000) if not 4000 < n < 5000]
    page = report_of(*(task("g", start, start + 0.0009) for start in starts))
    widths = [page.share(bar.get("width")) for bar in page.bars]
    assert widths == pytest.approx([4 / 9, 4 / 9], rel=0.01)


def test_a_prefix_keeps_its_colour_on_the_dashboard_while_others_come_and_go(
    client, remember, monkeypatch
):
    clock = itertools.count(step=60)  # so that each request draws anew
    monkeypatch.setattr(dashboard, "monotonic", lambda: next(clock))

    def colours(names):
        remember(*(task("g", n, n + 1, name=name) for n, name in enumerate(names)))
        port = client.cluster.scheduler.http_server.port
        with urlopen(f"http://127.0.0.1:{port}/hybrid/live") as reply:
            bars = Page(reply.read().decode()).bars
        return {bar.findtext("title").partition(":")[0]: bar.get("fill") for bar in bars}

    before, after = colours("abc"), colours("dcb")
    assert (after["b"], after["c"]) == (before["b"], before["c"]) and len(set(after.values())) == 3
