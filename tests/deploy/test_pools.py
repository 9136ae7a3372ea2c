import pytest

from dask_hybrid.deploy import pools
from dask_hybrid.deploy.machine import Machine
from dask_hybrid.deploy.options import PoolOptions

GB = 10**9
NODE = Machine(64, 240 * GB, ("4", "5", "6", "7"))


def divide(cpu=None, gpu=None, machine=NODE, emulated=False):
    planned = pools.plan_pools(
        machine, PoolOptions("cpu", cpu), PoolOptions("gpu", gpu), {}, emulated=emulated
    )
    return planned["cpu"], planned["gpu"]


@pytest.mark.parametrize("cores", [1, 2, 4, 5, 7, 17, 64, 127])
@pytest.mark.parametrize("gpus", [0, 1, 4])
def test_every_core_and_all_memory_is_used_once(cores, gpus):
    cpu, gpu = divide(machine=Machine(cores, 240 * GB, NODE.gpus[:gpus]))
    threads = cpu.threads[: cpu.count]
    assert gpu.count == gpus
    assert sum(threads) == max(cores - gpus, 0)
    assert max(cpu.threads) - min(cpu.threads) <= 1
    assert 239 * GB < cpu.count * cpu.memory + gpu.count * gpu.memory <= 240 * GB


@pytest.mark.parametrize(
    ("cpu", "threads"),
    [
        (6, (10,) * 6),
        (100, (1,) * 100),
        ({"threads-per-worker": 20}, (20,) * 3),
        ({"n_workers": "2", "nthreads": 3}, (3, 3)),
    ],
)
def test_cpu_workers_follow_what_is_given(cpu, threads):
    assert divide(cpu)[0].threads == threads


def test_each_gpu_worker_has_its_own_device_first():
    _, gpu = divide(gpu={"devices": [7, 5]})
    devices = [gpu.spec(i)["options"]["devices"] for i in range(gpu.count)]
    assert devices == [("7", "5"), ("5", "7")]


def test_the_other_pool_gets_the_memory_that_is_left():
    cpu, gpu = divide(2, {"memory_limit": "50 GB"})
    assert (cpu.memory, gpu.memory) == (20 * GB, 50 * GB)


def test_a_job_that_was_given_no_gpu_takes_none_unasked():
    machine = Machine(8, GB, NODE.gpus, gpus_are_granted=False)
    assert divide(machine=machine)[1].count == 0
    assert divide(gpu=2, machine=machine)[1].count == 2


def test_emulation_needs_no_gpu_and_no_dask_cuda():
    assert divide(machine=Machine(8, GB), emulated=True)[1].count == 1
    cpu, gpu = divide(None, {"n_workers": 4, "rmm_pool_size": "1 GB"}, Machine(8, GB), True)
    assert (sum(cpu.threads), gpu.count) == (4, 4)


def test_options_of_dask_cuda_are_not_silently_dropped(monkeypatch):
    monkeypatch.setattr(pools, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match=r"gpu.rmm_pool_size needs dask-cuda"):
        divide(gpu={"rmm_pool_size": "1 GB"})


@pytest.mark.parametrize(
    ("cpu", "gpu", "message"),
    [
        (None, 5, "5 GPU workers.*sees 4 GPUs.*emulate-gpu"),
        (None, {"devices": "0"}, "visible here: 4, 5, 6, 7"),
        (None, {"devices": "4,4"}, "each GPU once"),
        (None, {"rmm_pool_sise": 1}, r"gpu.rmm_pool_sise.*Did you mean rmm_pool_size"),
        ({"rmm_pool_size": 1}, None, r"cpu.rmm_pool_size is not an option"),
        ({"n_worker": 1}, None, "Did you mean n_workers"),
        ({"n_workers": 1.5}, None, r"cpu.n_workers is 1.5"),
        ({"threads": 0}, None, "from 1"),
        ({"threads": 1, "nthreads": 2}, None, "give only one"),
        ({"memory_limit": "lots"}, None, r"cpu.memory_limit is 'lots'"),
        ({"memory_limit": 0.5}, None, "a size such as"),
        (None, {"memory_limit": "60 GB"}, "leaves no memory"),
        ({"cores": 8, "memory": "1 GB"}, None, 'add system="slurm"'),
    ],
)
def test_a_mistake_is_named(cpu, gpu, message):
    with pytest.raises(ValueError, match=message):
        divide(cpu, gpu)


@pytest.mark.parametrize("given", ["cupy, torch", ["cupy", "torch"]])
def test_the_libraries_that_use_rmm_are_read_as_dask_cuda_reads_them(given):
    name = "rmm_allocator_external_lib_list"
    _, gpu = divide(None, {"n_workers": 1, name: given}, Machine(8, GB), True)
    assert gpu.options[name] == ["cupy", "torch"]
    with pytest.raises(ValueError, match=f'gpu.{name} is .*jax.*it must be "cupy"'):
        divide(gpu={name: "cupy,jax"})
