"""The preloads, on `dask scheduler` and `dask worker` processes."""

import subprocess
import sys

import dask.config
import pytest
from distributed import Client, Scheduler, Worker

import dask_hybrid as dh
from dask_hybrid.core import allocator, config
from dask_hybrid.scheduler.plugin import active_plugin
from tests.clusters import LOCAL
from tests.deploy.processes import ROOT, by_name, facts, running, worker_name

PLUGINS = ROOT / "plugins"
LOOPBACK = "--host=127.0.0.1", "--dashboard-address=127.0.0.1:0", "--no-dashboard"


def test_one_line_makes_an_existing_cluster_hybrid(tmp_path):
    shared = f"--scheduler-file={tmp_path}/scheduler.json", *LOOPBACK
    module, script = "--preload=dask_hybrid.preload", f"--preload={PLUGINS}/worker_preload.py"
    env = {"DASK_HYBRID__EMULATE_GPU": "true", "PBS_JOBID": "1", "TMPDIR": str(tmp_path)}
    env |= {allocator.TRIM: allocator.NANNY_DEFAULT}
    worker = "dask", "worker", "--no-nanny", "--nthreads=1", *shared
    with (
        running("dask", "scheduler", "--port=0", module, *shared, log=tmp_path / "s", env=env),
        running(*worker, "--name=c", module, log=tmp_path / "c", env=env),
        running(*worker, "--name=g", "--resources=GPU=1", script, log=tmp_path / "g", env=env),
        Client(scheduler_file=f"{tmp_path}/scheduler.json", timeout=60) as client,
    ):
        client.wait_for_workers(2, timeout=60)
        where = dh.hybrid(worker_name)
        assert set(client.gather(client.map(where.on("gpu"), range(8)))) == {"g"}
        assert client.run_on_scheduler(
            lambda dask_scheduler: dask_scheduler.plugins["hybrid"].manager is not None
        )
        for found in by_name(client.run(facts)).values():
            assert found["cache"].startswith(f"{tmp_path}/dask-hybrid-")
            assert found["tuned"] or sys.platform != "linux"


@pytest.mark.parametrize("path", sorted(PLUGINS.glob("*.py")), ids=lambda path: path.name)
async def test_each_shipped_preload_does_its_job(path, tmp_path):
    on_scheduler = path.name.startswith("scheduler")
    preload = [str(path), "dask_hybrid.preload"]  # the second must not undo the first
    with dask.config.set({"hybrid.cache.directory": "$NO_SUCH_NAME/c"}):
        options = {"dashboard": False, "preload": preload * on_scheduler, **LOCAL}
        async with Scheduler(**options) as scheduler:
            if on_scheduler:
                assert active_plugin(scheduler) is scheduler.preloads[0].module.plugin
                assert active_plugin(scheduler).manager
            else:
                async with Worker(scheduler.address, preload=preload[:1], **LOCAL):
                    assert "$" not in str(config.cache_directory())


@pytest.mark.parametrize(
    ("preload", "variable", "message"),
    [
        ("dask_hybrid.preload", "CACHE__MAX_SISE", "Did you mean hybrid.cache.max-size?"),
        (PLUGINS / "scheduler_preload.py", "SCHEDULER__QUEUE", "hybrid.scheduler.queue is 'x'"),
    ],
)
def test_a_bad_setting_stops_the_scheduler(monkeypatch, preload, variable, message):
    monkeypatch.setenv(f"DASK_HYBRID__{variable}", "x")
    command = sys.executable, "-m", "dask", "scheduler", "--port=0", f"--preload={preload}"
    done = subprocess.run([*command, *LOOPBACK], capture_output=True, text=True, timeout=60)
    assert done.returncode != 0
    assert message in done.stderr
