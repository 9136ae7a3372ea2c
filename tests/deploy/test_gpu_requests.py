"""A GPU job asks for its GPUs exactly once, whatever else its directives say about GPUs."""

import pytest
from dask_jobqueue.slurm import SLURMJob

from tests.deploy.scripts import JOB, parsed, unstarted

pytestmark = pytest.mark.filterwarnings("ignore:OAR Job memory")

NEEDS = {"lsf": {"use_stdin": True}, "htcondor": {"disk": "1 GB"}}
CHUNK = "select=1:ncpus=8:mem=15259MB"


def gpu_job(system, written, **options):
    """A cluster whose GPU job has `written` as its resource_spec, or else as its directives."""
    name = "resource_spec" if isinstance(written, str) else "job_extra_directives"
    return unstarted(gpu=JOB | NEEDS.get(system, {}) | {name: written} | options, system=system)


def gpu_lines(cluster):
    """The lines of the GPU job's header that mention GPUs, without the directives' prefix."""
    lines = cluster.job_script("gpu").splitlines()
    return [
        line.partition(" ")[2] if line.startswith("#") else line
        for line in lines
        if "dask_hybrid" not in line and "gpu-job" not in line
        if "gpu" in line.lower() or "-G" in line
    ]


@pytest.mark.parametrize(
    ("system", "written", "count"),
    [
        ("slurm", ["--gres=gpu"], 1),
        ("slurm", ["--gres=gpu:a100"], 1),
        ("slurm", ["--gres gpu:3"], 3),
        ("slurm", ["--gres=tmp:10G,gpu:a100:2,gpu:v100:1"], 3),
        ("slurm", ['--qos=long --gres="gpu:3"  # as the wiki says'], 3),
        ("slurm", ["--gpus=a100:3"], 3),
        ("slurm", ["-G3"], 3),
        ("slurm", ["-G 3"], 3),
        ("slurm", ["--gpus-per-node=3"], 3),
        ("slurm", ["--gpus-per-task 3"], 3),
        ("slurm", ["--tres-per-task=cpu=8,gres/gpu=3"], 3),
        ("slurm", ["--gpus-per-socket=2", "--sockets-per-node=2"], None),
        ("slurm", ["--gres=shard:4,gpumem:10G"], None),
        ("pbs", "select=1:ncpus=8:ngpus=3:gpu_mem=16gb", 3),
        ("pbs", "nodes=1:ppn=8:gpus=3:exclusive_process", 3),
        ("pbs", ["-l ncpus=8,ngpus=3"], 3),
        ("moab", "nodes=1:ppn=8:gpus=3", 3),
        ("moab", ["-W x=GRES:gpu@2"], None),
        ("lsf", ['-gpu "mode=exclusive_process:num=3"'], 3),
        ("lsf", ["-gpu num=1/task"], None),
        ("lsf", ["-gpu -"], None),
        ("lsf", ['-R "rusage[mem=4,ngpus_excl_p=1]"'], None),
        ("htcondor", {"request_GPUs": "3"}, 3),
        ("htcondor", {"+RequestGpus": "MY.Wanted"}, None),
        ("sge", "h_vmem=4G,gpu=1", None),
        ("sge", ["-l gpu_card=1"], None),
        ("oar", "/host=1/gpu=2", None),
    ],
)
async def test_the_users_own_request_stands_and_is_counted(system, written, count, caplog):
    cluster = gpu_job(system, written)
    assert len(gpu_lines(cluster)) == 1
    assert "--gpu=" not in cluster.job_script("gpu")  # a worker for each GPU that it gets
    assert cluster.pools["gpu"].slots == {"gpu": count or 1, "cpu": 8 - (count or 1)}
    assert "does not seem to ask" not in caplog.text


@pytest.mark.parametrize(
    ("system", "written", "expected"),
    [
        ("slurm", ["--mem-per-gpu=40G"], ["--mem-per-gpu=40G", "--gres=gpu:2"]),
        ("slurm", ["-p gpus --gpu-bind=closest"], ["-p gpus --gpu-bind=closest", "--gres=gpu:2"]),
        ("slurm", ["--gres-flags=enforce-binding"], ["--gres=gpu:2"]),
        ("slurm", ["--qos=a  # --gpus=4"], ["--qos=a  # --gpus=4", "--gres=gpu:2"]),
        ("slurm", ["--gres=tmp:10G"], ["--gres=gpu:2,tmp:10G"]),
        ("slurm", ["--gres 'gpumem:10G'"], ["--gres 'gpu:2,gpumem:10G'"]),
        ("slurm", ["--gres=none"], ["--gres=gpu:2"]),
        ("pbs", "select=1:gpu_mem=16gb", ["-l select=1:gpu_mem=16gb:ngpus=2"]),
        ("pbs", "select=1:ncpus=8,place=excl", ["-l select=1:ncpus=8:ngpus=2,place=excl"]),
        ("pbs", "nodes=1:ppn=8", ["-l nodes=1:ppn=8:gpus=2"]),
        ("pbs", "ncpus=8,mem=16gb", ["-l ncpus=8,mem=16gb,ngpus=2"]),
        ("pbs", ["-l select=1:ncpus=4"], ["-l select=1:ncpus=4:ngpus=2"]),
        ("pbs", ["-v NGPUS=4"], [f"-l {CHUNK}:ngpus=2", "-v NGPUS=4"]),
        ("lsf", ["-G physics"], ["-G physics", '-gpu "num=2"']),
        ("lsf", ['-R "select[ngpus>0]"'], ['-R "select[ngpus>0]"', '-gpu "num=2"']),
        ("lsf", ['-gpu "gmem=16G"'], ['-gpu "num=2:gmem=16G"']),
        ("htcondor", {"require_gpus": "Id==0"}, ["require_gpus = Id==0", "request_gpus = 2"]),
    ],
)
async def test_what_only_mentions_gpus_gets_a_request_added(system, written, expected):
    assert gpu_lines(gpu_job(system, written, gpus=2)) == expected


@pytest.mark.parametrize(
    ("system", "written"),
    [
        ("slurm", ["--gres=gpu:1"]),
        ("slurm", ["--gpus=0"]),
        ("pbs", "select=1:ngpus=1"),
        ("lsf", ["-gpu num=1"]),
        ("htcondor", {"request_gpus": 1}),
    ],
)
async def test_a_request_for_too_few_is_refused_before_the_job_queues(system, written):
    with pytest.raises(ValueError, match=r"gpu has gpus=2, but its own directives ask .* for [01]"):
        gpu_job(system, written, gpus=2)


async def test_where_we_cannot_write_a_request_a_missing_one_is_pointed_out(caplog):
    with pytest.raises(ValueError, match="does not ask the batch system for GPUs"):
        gpu_job("pbs", "select=1:ncpus=8+1:ncpus=1")
    assert parsed(gpu_job("sge", "h_vmem=4G,gpu_mem=16G").job_script("gpu"))["gpu"] == 1
    assert "gpu does not seem to ask the batch system for GPUs" in caplog.text


@pytest.mark.filterwarnings("ignore:job_extra has been renamed")
async def test_a_request_is_found_wherever_dask_jobqueue_takes_directives():
    prologue = ["#SBATCH --gpus=3", "module load cuda"]
    assert gpu_lines(gpu_job("slurm", [], job_script_prologue=prologue)) == ["--gpus=3"]
    assert gpu_lines(gpu_job("slurm", [], job_extra=["--gpus=3"])) == ["--gpus=3"]
    assert gpu_lines(gpu_job("slurm", [], job_extra=["-C gpu"])) == ["-C gpu", "--gres=gpu:1"]


async def test_a_sites_own_job_class_keeps_its_systems_syntax():
    class SiteJob(SLURMJob):
        config_name = "site"

    cluster = gpu_job(SiteJob, [], config_name="slurm", walltime="30")
    assert gpu_lines(cluster) == ["--gres=gpu:1"]
    assert parsed(cluster.job_script("gpu"))["walltime"] == 30 * 60
