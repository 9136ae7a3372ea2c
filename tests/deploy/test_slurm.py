"""A real SLURM: `.ci/slurm python -m pytest tests/deploy/test_slurm.py`."""

import re
import subprocess

import dask.config
import pytest
from distributed import Client

import dask_hybrid as dh
from tests.deploy.processes import by_name, facts, python_path, worker_name
from tests.deploy.scripts import JOB, unstarted
from tests.servers import until

pytestmark = pytest.mark.usefixtures("our_slurm")


def queued():
    return subprocess.check_output(["squeue", "-h", "-o", "%i"], text=True).split()


@pytest.mark.slow
@pytest.mark.parametrize(
    "directives",
    [
        ["--mem-per-gpu=4G"],
        ["--mem-per-cpu=1G", "--cpus-per-gpu=2"],
        ["--gres=scratch:10"],
        ["--gres=scratch:10,gpu:2"],
        ["--gpus-per-task=2"],
        ["-G2"],
    ],
    ids=" ".join,
)
async def test_slurm_accepts_the_script_and_reads_two_gpus_in_it(directives):
    job = JOB | {"gpus": 2, "job_extra_directives": directives}
    script = unstarted(gpu=job, system="slurm").job_script("gpu")
    submit = "sbatch", "--hold", "--parsable"
    job_id = subprocess.check_output(submit, input=script, text=True).strip()
    try:
        shown = subprocess.check_output(["scontrol", "show", "job", job_id], text=True)
    finally:
        subprocess.run(["scancel", job_id], check=True)
    requests = re.findall(r"TresPer(?:Job|Node|Task)=(\S+)", shown)
    assert re.findall(r"gpu[:=](\d+)", " ".join(requests)) == ["2"]
    assert ("scratch" in shown) == ("scratch" in directives[0])


def test_a_gpu_job_comes_for_its_work_and_is_given_back(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", python_path())
    job = {"system": "slurm", "memory": "2 GB", "log_directory": str(tmp_path)}
    job["worker_extra_args"] = ["--lifetime", "1h", "--resources", "GPU=1"]
    job["job_script_prologue"] = [f"export TMPDIR={tmp_path}/$SLURM_JOB_ID", "mkdir $TMPDIR"]
    cpu = job | {"cores": 1, "walltime": "00:05:00"}
    gpu = job | {"cores": 3, "gpus": 2, "cache_directory": "$TMPDIR/cache"}
    settings = {"hybrid.emulate-gpu": True, "hybrid.cluster": {"cpu": cpu, "gpu": gpu}}
    with (
        dask.config.set(settings),
        dh.HybridCluster(host="127.0.0.1", dashboard_address=None) as cluster,
        Client(cluster) as client,
    ):
        # Work that needs a GPU brings a GPU job, whose spare core joins the CPU pool.
        cluster.adapt(gpu=(0, 1), interval="100ms")
        result = client.submit(dh.hybrid(cpu=None, gpu=worker_name))
        client.wait_for_workers(3, timeout=60)
        ran_on = result.result()
        assert ran_on.startswith("gpu-job-0-gpu-")
        workers = by_name(client.run(facts))
        assert {name: worker["visible"] for name, worker in workers.items()} == {
            "gpu-job-0-gpu-0": "0",
            "gpu-job-0-gpu-1": "1",
            "gpu-job-0-cpu-0": "",
        }
        assert workers["gpu-job-0-cpu-0"]["resources"] == {}
        assert {worker["lifetime"] for worker in workers.values()} == {3600}
        job_id = cluster.workers["gpu-job-0"].job_id
        assert {worker["cache"] for worker in workers.values()} == {f"{tmp_path}/{job_id}/cache"}

        # Idle, it is given back. A CPU job takes its result.
        cluster.adapt(cpu=(0, 1), gpu=(0, 1))
        until(lambda: set(cluster.workers) == {"cpu-job-0"} and job_id not in queued())
        assert result.result() == ran_on
        (worker,) = client.run(facts).values()
        assert worker["cache"].startswith(f"{tmp_path}/{cluster.workers['cpu-job-0'].job_id}/")
    until(lambda: not queued())


def test_a_job_hands_its_results_to_its_successor_before_its_time_is_up(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", python_path())
    # SLURM's shortest limit is a minute, so the first job's worker is told a shorter one.
    first = f"$(mkdir {tmp_path}/first 2>/dev/null && echo --walltime=8s --handover=7s)"
    job = {"cores": 1, "memory": "1 GB", "jobs": 1, "log_directory": str(tmp_path)}
    job["worker_extra_args"] = [first]
    with (
        dh.HybridCluster(job, system="slurm", host="127.0.0.1", dashboard_address=None) as cluster,
        Client(cluster) as client,
    ):
        result = client.submit(worker_name)
        ran_on = result.result(timeout=60)
        until(lambda: set(cluster.workers) == cluster.observed == {"cpu-job-1"})
        assert result.result() == ran_on
    until(lambda: not queued())
