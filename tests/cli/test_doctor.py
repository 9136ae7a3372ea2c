import asyncio
import json
import platform
import socket
import sys

import dask.config
import pytest
from click.testing import CliRunner
from distributed import SchedulerPlugin

import dask_hybrid as dh
from dask_hybrid.cli import main
from dask_hybrid.core import allocator, config
from dask_hybrid.core.storage import mounts
from dask_hybrid.deploy import doctor
from dask_hybrid.devices import current
from tests.clusters import cluster, until
from tests.deploy.processes import running

needs_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")


@pytest.fixture(autouse=True)
def plain_machine(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(allocator, "tuned", False)
    for name in (allocator.TRIM, allocator.MMAP, "LD_PRELOAD"):
        monkeypatch.delenv(name, raising=False)
    with dask.config.set({"hybrid.cache.min-free": "1 MB"}):
        yield


@pytest.fixture
def broken_cupy(tmp_path, monkeypatch):
    (tmp_path / "cupy.py").write_text("raise ImportError('libnvrtc.so.12 is missing')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    # Trying PyTorch too would take seconds.
    monkeypatch.setattr(current, "LIBRARIES", {n: current.LIBRARIES[n] for n in ("cupy", None)})
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    current.local_gpu.cache_clear()
    yield
    current.local_gpu.cache_clear()


def problems(*arguments):
    """Each as "workers: text remedy"."""
    result = CliRunner().invoke(main, ["doctor", "--json", *arguments])
    found = [row for row in json.loads(result.stdout)["findings"] if row["level"] == "problem"]
    assert result.exit_code == bool(found)
    return [f"{' '.join(sorted(row['workers']))}: {row['text']} {row['remedy']}" for row in found]


async def problems_of(made):
    return await asyncio.to_thread(problems, made.scheduler.address)


def test_a_sound_machine_has_no_problem():
    result = CliRunner().invoke(main, ["doctor"])
    assert result.exit_code == 0
    assert "No GPU is visible" in result.output and "No problems found." in result.output


def test_a_misspelt_setting_is_named():
    with dask.config.set({"hybrid.cache.maxsize": 1}):
        (problem,) = problems()
    assert "Did you mean hybrid.cache.max-size?" in problem


def test_a_cache_on_a_network_disk_is_found(monkeypatch):
    monkeypatch.setattr(mounts, "mounts", lambda: [(str(config.directory()), "lustre")])
    (problem,) = problems()
    assert "network disk (lustre)" in problem and "hybrid.cache.directory" in problem


@pytest.mark.parametrize(
    ("setting", "value", "message"),
    [
        ("directory", "$NO_SUCH_NAME/c", "$NO_SUCH_NAME, which is not set"),
        ("directory", f"{__file__}/c", "cannot be written"),
        ("min-free", "900 PB", "less than hybrid.cache.min-free"),
    ],
)
def test_a_cache_that_cannot_work_is_found(setting, value, message):
    with dask.config.set({f"hybrid.cache.{setting}": value}):
        (problem,) = problems()
    assert message in problem


def test_a_broken_cupy_is_found_here(broken_cupy):
    assert "libnvrtc.so.12 is missing" in problems()[0]


async def test_a_broken_cupy_is_found_on_a_worker(broken_cupy):
    async with cluster(cpus=0, gpus=0, emulate=False, plugin=False) as made:
        await made.add("gpu", name="g")
        _, problem = await problems_of(made)
    assert problem.startswith("g: ") and "libnvrtc.so.12" in problem
    # CuPy is there already, so the remedy is its toolkit.
    assert "cupy-cuda12x[ctk]" in problem and "dask-hybrid's cuda12" not in problem


async def test_a_sound_cluster_has_no_problem_and_says_what_is_emulated():
    async with cluster() as made:
        result = await asyncio.to_thread(
            CliRunner().invoke, main, ["doctor", made.scheduler.address]
        )
    assert result.exit_code == 0, result.output
    assert "2 x CPU, 1 x emulated GPU." in result.output


async def test_a_missing_plugin_is_found_also_after_unregistering():
    async with cluster(cpus=1, gpus=0) as made:
        plugin = made.plugin
        await made.client.unregister_scheduler_plugin("hybrid")
        await until(lambda: plugin.manager is None)
        (problem,) = await problems_of(made)
    assert "plugin is not installed" in problem and "--preload dask_hybrid.preload" in problem


@pytest.mark.filterwarnings("ignore:.*tasks are waiting")
async def test_gpu_workers_that_are_not_recognised_are_found(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    async with cluster(cpus=0, gpus=0, emulate=False) as made:
        await made.add("cpu", name="a")
        await made.add("cpu", name="b", resources={"gpus": 1})
        future = made.client.submit(dh.hybrid(cpu=None, gpu=abs), 1)
        await until(lambda: made.plugin.manager.stranded)
        waiting, misnamed, unused = await problems_of(made)
        del future
    assert "need a GPU worker" in waiting
    assert misnamed.startswith("b: ") and "'gpus'" in misnamed
    assert unused.startswith("a b: It sees 2 GPUs")


@pytest.mark.parametrize(("second", "shared"), [(["0", "1"], True), (["1", "0"], False)])
def test_workers_on_one_gpu_are_found(second, shared):
    report = {"host": "h", "pool": "gpu", "broken": False, "emulated": False}
    reports = {"a": report | {"gpus": ["0", "1"]}, "b": report | {"gpus": second}}
    assert [names for _, names in doctor._across_workers(reports)] == [["a", "b"]] * shared


@needs_glibc
async def test_the_nannys_allocator_setting_is_found(monkeypatch):
    monkeypatch.setenv(allocator.TRIM, allocator.NANNY_DEFAULT)
    async with cluster(cpus=2, gpus=0) as made:
        (problem,) = await problems_of(made)
        assert "MALLOC_TRIM_THRESHOLD_=65536" in problem and "--preload" in problem
        monkeypatch.setenv(allocator.TRIM, str(allocator.MOST_KEPT))
        monkeypatch.setenv(allocator.MMAP, str(allocator.LARGEST_REUSED))
        assert await problems_of(made) == []


@pytest.mark.filterwarnings("ignore:.*gets no hybrid tasks")
async def test_a_worker_without_the_package_is_found(tmp_path):
    without = "--preload=import sys; sys.modules['dask_hybrid'] = None"
    options = "--no-nanny", "--name=bare", "--host=127.0.0.1", "--no-dashboard", without
    options += ("--dashboard-address=127.0.0.1:0",)
    async with cluster(cpus=1, gpus=0) as made:
        with running("dask", "worker", made.scheduler.address, *options, log=tmp_path / "log"):
            await made.client.wait_for_workers(2, timeout=60)
            (problem,) = await problems_of(made)
    assert problem.startswith("bare: dask-hybrid is not installed there")


def test_an_address_without_a_scheduler_is_a_problem_and_no_traceback():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        (problem,) = problems(f"127.0.0.1:{held.getsockname()[1]}", "--timeout=0.6")
    assert "No scheduler answers" in problem


@pytest.mark.filterwarnings("ignore:for everybody")
async def test_a_warning_does_not_break_a_client_that_is_just_connecting():
    class WarnAtOnce(SchedulerPlugin):
        def add_client(self, scheduler, client):
            asyncio.get_running_loop().call_soon(made.plugin.manager.warn, "for everybody")

    async with cluster(cpus=1, gpus=0) as made:
        made.scheduler.add_plugin(WarnAtOnce())
        assert await problems_of(made) == []
