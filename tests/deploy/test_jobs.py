"""Job scripts. No job is submitted here."""

from datetime import timedelta

import dask.config
import numpy as np
import pytest
import yaml
from dask_jobqueue import PBSCluster
from distributed import Security
from distributed.core import Status

import dask_hybrid as dh
from dask_hybrid.core import config
from tests.deploy.processes import ROOT
from tests.deploy.scripts import JOB, parsed, unstarted


@pytest.mark.filterwarnings("ignore:OAR Job memory")
@pytest.mark.parametrize(
    ("system", "options", "request_"),
    [
        ("SLURM", {}, "#SBATCH --gres=gpu:2"),
        (PBSCluster, {}, ":ngpus=2"),
        ("lsf", {"use_stdin": True}, '#BSUB -gpu "num=2"'),
        ("htcondor", {"disk": "1 GB"}, "request_gpus = 2"),
        ("sge", {"resource_spec": "gpu=2"}, "#$ -l gpu=2"),
        ("oar", {"resource_spec": "/host=1/gpu=2"}, "gpu=2"),
        ("moab", {"resource_spec": "nodes=1:ppn=8:gpus=2"}, "gpus=2"),
    ],
)
async def test_only_the_gpu_pool_asks_for_gpus(system, options, request_):
    plain = {name: value for name, value in options.items() if name != "resource_spec"}
    cluster = unstarted(JOB | plain, JOB | options | {"gpus": 2}, system=system)
    cpu, gpu = cluster.job_script("cpu"), cluster.job_script("GPU")
    assert request_ in gpu and "--gpu=2" in gpu
    assert request_ not in cpu and "--gpu=0" in cpu
    assert cpu in cluster.job_script() and gpu in cluster.job_script()


async def test_the_whole_job_and_its_settings_reach_the_worker_as_text():
    cache = "$TMPDIR/it's a `folder`; $(echo no)"
    gpu = JOB | {"walltime": "1:30:00", "handover": "5 minutes", "processes": 3}
    gpu |= {"rmm_pool_size": "10 GB", "rmm_async": True, "pre_import": ["a", "b"]}
    with dask.config.set({"hybrid.cache.directory": cache, "hybrid.history": False}):
        given = parsed(unstarted(gpu=gpu, system="slurm").job_script("gpu"))
    assert (given["cores"], given["memory"], given["cpu"], given["gpu"]) == (8, "14.90GiB", 3, 1)
    assert (given["walltime"], given["handover"]) == (5400, 300)
    assert given["gpu_option"] == {
        "rmm_pool_size": "10GB",
        "rmm_async": True,
        "pre_import": ["a", "b"],
    }
    assert given["settings"]["hybrid.cache.directory"] == cache
    assert given["settings"]["hybrid.history"] is False


@pytest.mark.parametrize("system", ["slurm", "local"])
@pytest.mark.parametrize(
    ("key", "spelling", "value"),
    [
        ("optimizer.profile-budget", float("inf"), 1e9),
        ("cache.timeout", timedelta(minutes=2), 120),
        ("cache.check", "5 minutes", 300),
        ("cache.max-size", np.int64(10**10), 10**10),
        ("gpu.emulated-bandwidth", "5 GB/s", 5e9),
        ("gpu.memory-limit", "50 %", 0.5),
        ("gpu.memory-limit", "10 GB", 10**10),
        ("optimizer.cache", "Auto", "auto"),
    ],
)
async def test_any_spelling_of_a_setting_reaches_the_worker(system, key, spelling, value):
    with dask.config.set({f"hybrid.{key}": spelling}):
        given = parsed(unstarted(JOB, system=system).job_script("cpu"))
    with dask.config.set(given["settings"]):
        assert config.get(key) == value


@pytest.mark.parametrize("folder", ["2024", "2024 data", "10 GB"])
async def test_a_folder_that_looks_like_a_number_or_a_size_stays_as_written(folder):
    with dask.config.set({"hybrid.directory": folder}):
        script = unstarted(JOB, system="slurm").job_script("cpu")
    assert parsed(script)["settings"]["hybrid.directory"] == folder


async def test_a_gpu_option_in_quotes_is_read_as_on_the_command_line():
    gpu = JOB | {"rmm_async": "false", "device_memory_limit": "0.5"}
    given = parsed(unstarted(gpu=gpu, system="slurm").job_script("gpu"))
    assert given["gpu_option"] == {"rmm_async": False, "device_memory_limit": 0.5}


async def test_what_is_not_given_comes_from_jobqueues_settings():
    site = {"cores": 12, "memory": "2 GB", "queue": "long", "interface": "lo"}
    site |= {"worker-extra-args": ["--resources", "disk=1"]}
    with dask.config.set({f"jobqueue.slurm.{key}": value for key, value in site.items()}):
        cluster = unstarted(cpu=2, system="slurm")
        script = cluster.job_script("cpu")
    assert "#SBATCH -p long" in script
    assert (parsed(script)["cores"], parsed(script)["resources"]) == (12, "disk=1")
    assert cluster.scheduler_spec["options"]["interface"] == "lo"
    assert list(cluster.worker_spec) == ["cpu-job-0", "cpu-job-1"]


@pytest.mark.parametrize("path", sorted((ROOT / "plugins").glob("*.yaml")), ids=lambda p: p.name)
@pytest.mark.parametrize("uncommented", [False, True])
async def test_each_shipped_config_describes_two_pools(path, uncommented):
    text = path.read_text()
    text = text.replace("\n      # ", "\n      ") if uncommented else text
    with dask.config.set(dask.config.merge(dask.config.config, yaml.safe_load(text))):
        cluster = unstarted()
        cpu, gpu = (parsed(cluster.job_script(pool)) for pool in ("cpu", "gpu"))
    assert (cpu["gpu"], gpu["gpu"], gpu["cores"], gpu["walltime"]) == (0, 4, 32, 7200)
    assert bool(gpu["gpu_option"]) == uncommented
    assert not cluster.worker_spec


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cpu": JOB, "system": "slrum"}, "system is 'slrum'; it must be slurm, pbs"),
        ({"cpu": {"cores": 2}}, "memory is missing"),
        ({"cpu": JOB | {"cores": "many"}}, r"cpu.cores is 'many'"),
        ({"cpu": JOB | {"walltme": 1}}, r"cpu.walltme.*Did you mean walltime"),
        ({"cpu": JOB | {"walltime": "2h"}}, r"cpu.walltime is '2h'"),
        ({"cpu": JOB | {"handover": "1 hour"}}, "shorter than the walltime"),
        ({"cpu": JOB | {"gpus": 1}}, r"cpu.gpus is not an option"),
        ({"cpu": JOB | {"job_extra_directives": "--exclusive"}}, "must be a list"),
        ({"gpu": JOB, "system": "sge"}, "does not ask the batch system for GPUs"),
        ({"cpu": 0, "gpu": 0}, "at least one pool"),
        ({"cpu": JOB, "security": Security(tls_ca_file="in\nmemory")}, "only in memory"),
    ],
)
async def test_a_mistake_is_named_before_anything_starts(options, message):
    with pytest.raises(ValueError, match=message):
        unstarted(**{"system": "slurm", **options})


async def test_a_mistake_in_the_settings_is_named_by_its_key():
    pool = JOB | {"system": "pbs", "qeue": "a"}
    expected = r"hybrid.cluster.gpu.qeue is not an option. Did you mean queue"
    with dask.config.set({"hybrid.cluster.gpu": pool}), pytest.raises(ValueError, match=expected):
        unstarted()


async def test_a_refused_job_is_an_error_and_leaves_nothing_behind(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    cluster = dh.HybridCluster(
        JOB | {"jobs": 1},
        system="slurm",
        host="127.0.0.1",
        dashboard_address=None,
        asynchronous=True,
    )
    with pytest.raises(RuntimeError, match="sbatch was not found"):
        async with cluster:
            pass
    assert cluster.status == cluster.scheduler.status == Status.closed


def test_scale_raises_what_the_batch_system_refuses(monkeypatch, tmp_path):
    (tmp_path / "sbatch").write_text("#!/bin/sh\necho invalid partition >&2\nexit 1\n")
    (tmp_path / "sbatch").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with dh.HybridCluster(JOB, system="slurm", host="127.0.0.1", dashboard_address=None) as cluster:
        for _ in range(3):  # Each leaves a correction running, which may come before the next.
            with pytest.raises(RuntimeError, match="invalid partition"):
                cluster.scale(cpu=1)
            assert not cluster.worker_spec
