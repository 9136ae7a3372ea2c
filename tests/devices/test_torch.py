from contextlib import nullcontext

import numpy as np
import pytest
import xarray as xr
from distributed import wait

import dask_hybrid as dh
from tests.clusters import cluster

torch = pytest.importorskip("torch")
torch_standin = pytest.importorskip("simulation.standins.torch_standin")


@pytest.fixture(params=["cpu", "stand-in", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    with torch_standin.installed() if request.param == "stand-in" else nullcontext():
        yield "cpu" if request.param == "cpu" else "cuda"


@pytest.fixture
def hybrid(device):
    return lambda body, **options: dh.hybrid(body, arrays="torch", **options).on(device)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "array",
    [
        np.arange(4.0),
        np.arange(4.0)[::-1],
        np.arange(4, dtype=">i4"),
        np.arange(4, dtype=np.ulonglong),
        np.zeros(4, "i1, f4")["f1"],
        np.broadcast_to(np.float16(1), (2, 2)),
        read_only(np.arange(4) > 1),
        np.empty((0, 3), "complex64"),
    ],
)
def test_any_numeric_array_becomes_a_tensor_and_comes_back_equal(hybrid, device, array):
    where, result = hybrid(lambda x: (x.device.type, x.clone()))(array)
    assert where == device and type(result) is np.ndarray
    np.testing.assert_array_equal(result, array.astype(array.dtype.name), strict=True)


def test_strings_and_other_objects_pass_untouched(hybrid):
    others = ["text", {"n": 3}, torch.nn.ReLU()]
    others.append(xr.DataArray([1.0]))
    words, *result = hybrid(lambda x, *rest: rest)(np.ones(1), np.array(["a"]), *others)
    assert words.tolist() == ["a"]
    assert all(after is before for after, before in zip(result, others, strict=True))


def test_gradients_are_dropped_and_bfloat16_comes_back_as_float32(hybrid):
    def load(device):
        return torch.ones(2, 1).to(device).requires_grad_()

    def forward(weights, x):
        return {"graph": x @ weights, "short": (x * 1.5).bfloat16(), "scalar": x.sum()}

    result = hybrid(forward, setup=load)(np.ones((3, 2), "float32"))
    assert type(result["graph"]) is np.ndarray and result["graph"].shape == (3, 1)
    np.testing.assert_array_equal(result["short"], np.full((3, 2), 1.5, "float32"), strict=True)
    assert type(result["scalar"]) is np.float32


def test_a_body_gets_tensors_from_the_hybrid_functions_that_it_calls(hybrid):
    with_torch = dh.hybrid(lambda x: x.relu(), arrays="torch")
    with_numpy = dh.hybrid(lambda n: np.ones(n)).on("cpu")
    assert hybrid(lambda x: with_torch(x).add(with_numpy(2)))(np.array([-1.0, 2])).tolist() == [
        1,
        3,
    ]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "error",
    [
        torch.cuda.OutOfMemoryError("Tried to allocate 2.00 GiB"),
        RuntimeError("std::bad_alloc: out_of_memory: RMM failure: Maximum pool size exceeded"),
    ],
)
async def test_pytorch_running_out_falls_back_to_the_cpu_body(error):
    def too_large(x):
        raise error

    function = dh.hybrid(cpu=lambda x: x.neg(), gpu=too_large, arrays="torch")
    async with cluster(cpus=0) as c:
        assert (await c.client.submit(function, np.ones(2))).tolist() == [-1, -1]
        assert "ran out of GPU memory" in str(await dh.status(c.client))


async def test_only_tensors_on_a_gpu_tie_their_consumers_to_it_and_they_can_travel(device):
    async with cluster(cpus=0, emulate=device == "cpu") as c:
        future = c.client.submit(lambda: [torch.ones(2).to(device)])
        (tensor,) = await future
        assert tensor.cpu().tolist() == [1, 1]
        assert len(c.plugin.manager.on_device) == (device == "cuda")


@pytest.mark.gpu
async def test_a_model_on_a_gpu_ties_its_consumers_to_it():
    if not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    async with cluster(cpus=0, emulate=False) as c:
        await wait(future := c.client.submit(torch.nn.Linear, 1, 1, device="cuda"))
        assert c.plugin.manager.on_device == {future.key}
