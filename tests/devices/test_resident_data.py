"""Arrays stay on the device between tasks, and nothing outside can tell."""

import asyncio
import operator
import weakref
from contextlib import ExitStack, contextmanager
from random import Random

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from distributed import futures_of, wait

import dask_hybrid as dh
from tests.clusters import until
from tests.devices.gpus import KINDS, gpu_in, is_emulated, shared_cluster

DATA = np.arange(64 * 128, dtype="float64").reshape(64, 128)


@pytest.fixture(scope="module", params=[*KINDS, "torch"])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def arrays(kind):
    return "torch" if kind == "torch" else "cupy"


@pytest.fixture(scope="module")
def client(kind):
    with ExitStack() as stack:
        if kind == "torch":
            standin = pytest.importorskip("simulation.standins.torch_standin")
            # Copies take a moment, so that it catches a read that does not wait for one.
            stack.enter_context(standin.installed(slowdown=100))
        emulate = kind != "torch" and is_emulated(kind)
        yield stack.enter_context(shared_cluster(cpus=1, emulate=emulate))


@pytest.fixture
def on_gpu(arrays):
    return lambda body: dh.hybrid(body, arrays=arrays).on("gpu")


@pytest.fixture
def moved(client):
    """Inside it, the uploads and downloads so far, in multiples of DATA."""
    totals = gpu_in(client.cluster.workers["gpu-0"]).link.totals

    @contextmanager
    def counting():
        totals.clear()
        yield lambda: (totals["upload_bytes"] / DATA.nbytes, totals["download_bytes"] / DATA.nbytes)

    return counting


def chunked(rows=16):
    return da.from_array(DATA, chunks=(rows, -1), name=False)


def blocks(x, function, *args, **options):
    return x.map_blocks(function, *args, meta=x._meta, **options)


def plus_one(x):
    return x + 1


def test_a_persisted_input_is_uploaded_once(client, on_gpu, moved):
    x, corner = chunked().persist(), on_gpu(lambda x, k: x[:1, :1] * k)
    with moved() as totals:
        for k in range(3):
            result = blocks(x, corner, k, chunks=(1, 1)).compute()
            np.testing.assert_array_equal(result, DATA[::16, :1] * k)
        assert totals()[0] == 1


def test_an_input_that_many_tasks_share_is_uploaded_once(client, on_gpu, moved):
    shared = client.scatter(DATA, hash=False)
    with moved() as totals:
        rows = client.map(on_gpu(lambda x, i: float(x[i, 0])), [shared] * 8, range(8))
        assert client.gather(rows) == DATA[:8, 0].tolist()
        assert totals()[0] == 1


def test_state_that_is_persisted_anew_each_round_stays(client, on_gpu, moved):
    x = chunked()
    with moved() as totals:
        for _ in range(3):
            wait(x := blocks(x, on_gpu(plus_one)).persist())
        assert totals() == (1, 0)
        np.testing.assert_array_equal(x.compute(), DATA + 3)
        np.testing.assert_array_equal(x.compute(), DATA + 3)
        assert totals() == (1, 1)


@pytest.mark.parametrize("boundary", ["none", "reflect", "periodic", "nearest", 0])
def test_filters_with_halos_stay_on_the_device(client, on_gpu, moved, boundary):
    def filtered(function):
        x = chunked()
        for _ in range(2):
            x = x.map_overlap(function, depth={0: 1}, boundary=boundary, meta=x._meta)
        return x

    def mix(x):
        return x + x[:1] + x[-1:]

    with moved() as totals:
        result = filtered(on_gpu(mix)).compute()
        assert max(totals()) < 1.3
    np.testing.assert_array_equal(result, filtered(mix).compute(scheduler="sync"))


MOVES = {
    "slice": lambda x: x[1:, ::2],
    "reverse": lambda x: x[::-1],
    "row": lambda x: x[1][None, :].repeat(3, axis=0),
    "take": lambda x: x[[2, 0, -1]],
    "transpose": lambda x: x.T,
    "rechunk": lambda x: x.rechunk((5, 11), method="tasks"),
    "concatenate": lambda x: da.concatenate([x, x.astype("float32")]),
    "stack": lambda x: da.stack([x, x])[1],
    "reshape": lambda x: x.rechunk({1: -1}).reshape(x.size).reshape(x.shape),
    "plain": lambda x: blocks(x, only_numpy),
    "kernel": None,
}


def only_numpy(x):
    assert type(x) is np.ndarray
    return x * 2


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(n, marks=pytest.mark.slow) for n in range(6, 12))]
)
def test_any_mixture_of_kernels_and_moves_gives_plain_dasks_result(client, arrays, seed):
    names, fuse = Random(seed).choices(sorted(MOVES), k=4), bool(seed % 2)

    def program(kernel):
        x = blocks(da.from_array(DATA[:12, :20], chunks=(4, 10)), kernel)
        for name in names:
            x = MOVES[name](x) if MOVES[name] and min(x.shape) > 3 else blocks(x, kernel)
        return x

    result = program(dh.hybrid(plus_one, arrays=arrays).on("gpu")).compute(optimize_graph=fuse)
    np.testing.assert_array_equal(result, program(plus_one).compute(scheduler="sync"), strict=True)


def test_an_index_out_of_range_raises_as_numpy_does(client, on_gpu):
    result = client.submit(on_gpu(plus_one), DATA)
    with pytest.raises(IndexError, match="out of bounds for axis 0 with size 64"):
        client.submit(operator.getitem, result, 64).result()
    assert type(client.submit(operator.getitem, result, (1, 2)).result()) is np.float64


def test_several_results_stay_and_keep_their_container(client, on_gpu, moved):
    for container in tuple, list:
        with moved() as totals:
            pair = client.submit(on_gpu(lambda x, c: c([x + 1, "text"])), DATA, container)
            first = client.submit(operator.getitem, pair, 0)
            assert client.submit(on_gpu(lambda x: float(x[0, 0])), first).result() == 1
            assert totals()[0] == 1 and totals()[1] < 0.01
        assert pair.type is type(pair.result()) is container and pair.result()[1] == "text"


def described(x):
    return type(x), x.sum()


async def in_a_coroutine(x):
    return described(x)


def test_everything_outside_gets_numpy(client, on_gpu):
    expected = np.ndarray, (DATA + 1).sum()
    readers = [
        lambda result: described(result.result()),
        lambda result: client.submit(described, result, workers="gpu-0").result(),
        lambda result: client.submit(described, result, workers="cpu-0").result(),
        lambda result: client.submit(lambda d: described(d["x"][0]), {"x": [result]}).result(),
        lambda result: client.submit(in_a_coroutine, result, workers="gpu-0").result(),
        lambda result: described(client.cluster.workers["gpu-0"].data[result.key]),
        lambda result: client.submit(
            dh.hybrid(described).on("cpu"), result, workers="gpu-0"
        ).result(),
        lambda result: client.submit(dh.hybrid(described, arrays=None).on("gpu"), result).result(),
    ]
    for read in readers:
        wait(result := client.submit(on_gpu(plus_one), DATA, pure=False))
        assert result.type is np.ndarray
        assert client.nbytes([result.key], summary=False) == {result.key: DATA.nbytes}
        assert read(result) == expected


def add_in_place(x):
    x += 1
    return x


def test_a_body_may_write_into_its_argument(client, on_gpu):
    uploaded = client.scatter(DATA.copy(), hash=False)
    resident = client.submit(on_gpu(plus_one), DATA)
    for source, before in (uploaded, DATA), (resident, DATA + 1):
        for _ in range(2):
            result = client.submit(on_gpu(add_in_place), source, pure=False).result()
            np.testing.assert_array_equal(result, before + 1)
        np.testing.assert_array_equal(source.result(), before)


def test_an_input_that_the_users_code_changed_is_uploaded_again(client, on_gpu):
    first = on_gpu(lambda x: float(x[0]))
    x = client.scatter(np.zeros(4), workers="gpu-0", hash=False)
    assert client.submit(first, x).result() == 0
    for expected in 1, 2:
        assert client.submit(lambda x: first(add_in_place(x)), x, pure=False).result() == expected


def test_xarray_keeps_its_persisted_chunks_on_the_device(client, on_gpu, moved):
    data = xr.DataArray(chunked(), dims=("time", "x")).persist()
    with moved() as totals:
        for k in range(2):
            times = on_gpu(lambda x, k: x * k)
            result = xr.apply_ufunc(times, data, k, dask="parallelized", output_dtypes=[float])
            np.testing.assert_array_equal(result, DATA * k)
        assert totals()[0] == pytest.approx(1, abs=0.01)


def test_device_memory_is_freed_as_dask_releases_the_keys(client, on_gpu):
    x = chunked().persist()
    wait(y := blocks(x, on_gpu(plus_one)).persist())
    data = client.cluster.workers["gpu-0"].data
    residencies = [data.residency_of(f.key) for f in futures_of(x) if f.key in data]
    residencies += [data.device_only[future.key] for future in futures_of(y)]
    held = [weakref.ref(copy.array) for each in residencies for copy in each.arrays.values()]
    assert len(held) >= 4
    del x, y, residencies
    asyncio.run(until(lambda: all(array() is None for array in held)))


def test_large_arrays_keep_their_values_through_pinned_memory(client, on_gpu):
    large = np.arange(2.0**18).reshape(512, 512)
    for given in large, large.T, large.astype(">f8")[::-1]:
        result = client.submit(on_gpu(plus_one), client.scatter(given, hash=False))
        np.testing.assert_array_equal(client.submit(np.transpose, result).result(), given.T + 1)
        np.testing.assert_array_equal(result.result(), given + 1)


@pytest.mark.parametrize("fused", [True, False])
def test_a_kernel_sees_what_host_code_wrote_into_a_resident_input(client, on_gpu, fused):
    same, here = on_gpu(lambda x: x + 0), {"workers": "gpu-0", "pure": False}
    zeros = client.submit(np.zeros, 100, **here)
    assert client.submit(same, zeros, **here).result()[0] == 0
    if fused:
        x = da.from_delayed(zeros, (100,), float)
        result = client.compute(blocks(blocks(x, add_in_place), same), workers="gpu-0")
    else:
        client.submit(add_in_place, zeros, **here).result()
        result = client.submit(same, zeros, **here)
    assert result.result()[0] == 1


def test_a_slice_of_a_resident_input_keeps_its_byte_order(client, on_gpu):
    x = chunked().astype(">f8").persist(workers="gpu-0")
    blocks(x, on_gpu(plus_one)).compute()
    assert client.compute(x[2:15].to_delayed()[0, 0]).result().dtype.str == ">f8"


def test_a_users_getitem_gets_numpy(client, on_gpu):
    class Table:
        seen = ()

        def __getitem__(self, index):
            self.seen += (type(index).__name__,)
            return self.seen

    index = client.submit(on_gpu(plus_one), np.arange(3))
    seen = client.submit(operator.getitem, Table(), index, workers="gpu-0")
    assert seen.result() == ("ndarray",)
