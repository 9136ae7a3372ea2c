"""The worker command's options, as dask-jobqueue's users write them in worker_extra_args."""

import pytest
from distributed.cli.dask_worker import main as dask_worker

from dask_hybrid.deploy.command_line import OPTIONS, plan_node
from dask_hybrid.deploy.machine import Machine
from tests.deploy.scripts import JOB, parsed, unstarted


def gpu_job(*extra, **options):
    return unstarted(gpu=JOB | {"gpus": 2, "worker_extra_args": extra, **options}, system="slurm")


def nanny_options(*extra):
    """What the first CPU worker and the first GPU worker of such a job are started with."""
    given = parsed(gpu_job(*extra).job_script("gpu"))
    pools = plan_node(given, Machine(64, 10**12), emulated=True)
    return [pool.spec(0)["options"] for pool in pools]


def test_every_option_of_dask_worker_is_known():
    def flags(options):
        return {flag for option in options for flag in (*option.opts, *option.secondary_opts)}

    theirs = {flag for flag in flags(dask_worker.params) if flag.startswith("--")}
    assert theirs - flags(OPTIONS) == {"--version"}


@pytest.mark.parametrize(
    ("extra", "expected"),
    [
        (
            ["--lifetime", "55m", "--lifetime-stagger", "4m", "--lifetime-restart"],
            {"lifetime": 3300, "lifetime_stagger": 240, "lifetime_restart": True},
        ),
        (["--lifetime 1h --lifetime-stagger=0"], {"lifetime": 3600, "lifetime_stagger": 0}),
        (
            ["--worker-port", "9000:9100", "--nanny-port=9200:9300"],
            {"worker_port": "9000:9100", "port": "9200:9300"},
        ),
        (["--no-dashboard", "--nanny"], {"dashboard": False}),
        (["--death-timeout", 300], {"death_timeout": 300}),
        (["--preload-nanny", "site"], {"preload_nanny": ("site",)}),
        (["--memory-limit", "2GB"], {"memory_limit": 2 * 10**9}),
        (["--memory-limit=0"], {"memory_limit": 0}),
    ],
)
async def test_dasks_usual_options_reach_the_workers_of_both_pools(extra, expected):
    for options in nanny_options(*extra):
        assert {name: options[name] for name in expected} == expected


async def test_threads_are_each_cpu_workers_as_they_are_to_dask():
    cpu, gpu = nanny_options("--nworkers", 2, "--nthreads", 5)
    assert (cpu["nthreads"], gpu["nthreads"]) == (5, 1)


async def test_the_gpu_resource_and_dask_cudas_options_reach_only_gpu_workers():
    cpu, gpu = nanny_options(
        "--resources GPU=1,disk=2",
        "--device-memory-limit 0.8 --rmm-async --disable-nvlink",
        "--set-rmm-allocator-for-libs cupy,torch",
    )
    assert (cpu["resources"], gpu["resources"]) == ({"disk": 2}, {"GPU": 1, "disk": 2})
    assert {name: gpu[name] for name in gpu.keys() - cpu.keys() - {"devices", "emulated"}} == {
        "device_memory_limit": 0.8,
        "rmm_async": True,
        "enable_nvlink": False,
        "rmm_allocator_external_lib_list": ["cupy", "torch"],
    }


@pytest.mark.parametrize(
    "extra",
    [
        "--lifetime ${LIFETIME}s --nworkers=$N $MORE",
        "--host $(hostname -i | cut -d' ' -f1)",
        "--tls-key /only/on/the/node.pem",
        "--worker-class only_on_the_node.Worker",
        "--lifetime 1h > log.txt 2>&1",
    ],
)
async def test_what_only_the_node_can_judge_is_left_to_it(extra):
    assert gpu_job(extra).job_script("gpu").rstrip().endswith(extra)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("--lifetim 1h", "No such option.*--lifetime"),
        ("--unknown=$X", "No such option"),
        ("--lifetime", "requires an argument"),
        ("--lifetime soon", "'soon' is not a duration"),
        ("--lifetime 55 minutes", "'minutes' belongs to no option"),
        ("--resources 'GPU=1", "No closing quotation"),
        ("--resources GPU", "--resources is 'GPU'"),
        ("--no-nanny", "not supported.*distributed.worker.daemon=false"),
        ("--pid-file x", "not supported"),
        ("--worker-class dask_cuda.CUDAWorker", "Leave out --worker-class"),
        ("--name mine", "Leave out --name"),
        ("--worker-port 9000", "too few ports for 5 workers"),
        ("--listen-address tcp://0.0.0.0:9000", "suit one worker"),
        ("--host a --interface ib0", "only one of"),
        ("--set hybrid.histroy=false", "Did you mean hybrid.history"),
        ("--gpu-option rmm_pool=1GB", "Did you mean rmm_pool_size"),
    ],
)
async def test_what_would_stop_every_job_is_refused_at_once(extra, message):
    with pytest.raises(ValueError, match=f"gpu.worker_extra_args would stop .*{message}"):
        gpu_job(extra)


@pytest.mark.filterwarnings("ignore:extra has been renamed")
async def test_the_former_name_of_worker_extra_args_still_counts():
    assert parsed(gpu_job(extra=["--lifetime=1h"]).job_script("gpu"))["lifetime"] == 3600
