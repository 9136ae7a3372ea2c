"""Faults on the device never reach the program, and `verify` catches wrong values."""

import warnings
from functools import partial

import dask.array as da
import numpy as np
import pytest
from distributed import Nanny, wait

import dask_hybrid as dh
from dask_hybrid.devices.acceleration import running
from dask_hybrid.devices.acceleration.operations import BY_NAME
from tests.clusters import LOCAL, cluster, until
from tests.devices.gpus import crash_the_device, gpu_in, memory_limit

VALUES = np.linspace(0, 1, 4 * 2**14).reshape(4, -1)


@pytest.fixture
def replace(monkeypatch):
    """Give the device another body for one of NumPy's functions."""

    def replace(name, body):
        monkeypatch.setitem(BY_NAME, name, BY_NAME[name]._replace(method=body))

    return replace


@pytest.fixture
def forced(emulate):
    return partial(forcing, emulate)


def forcing(emulate, gpus=1, **settings):
    settings = {"accelerate": True, "plain": "gpu", **settings}
    config = {f"hybrid.scheduler.{name}": value for name, value in settings.items()}
    return cluster(cpus=1, gpus=gpus, emulate=emulate, config=config)


def moved(c, way):
    return gpu_in(c.gpus[0]).link.totals[f"{way}_bytes"]


def rows():
    return da.from_array(VALUES, (1, -1), name=False)


async def reasons(c):
    status = (await dh.status(c.client)).to_dict()
    return {row["operation"]: row["reason"] for row in status["acceleration"]["on_host"]}


async def test_an_operation_that_fails_stays_on_the_host_of_every_worker(forced, replace):
    tried = []

    def fail(x):
        tried.append(x.dtype)
        raise RuntimeError("no kernel image")

    replace("numpy:exp", fail)
    async with forced() as c:
        np.testing.assert_allclose(await c.client.compute(np.exp(rows()) + 1), np.exp(VALUES) + 1)
        assert "no kernel image" in (await reasons(c))["exp"]
        await c.gpus[0].close()
        await c.add("gpu")
        tried.clear()
        await c.client.compute(np.exp(rows()))
        assert not tried
        await c.client.compute(np.exp(rows().astype("f4")))
        assert set(tried) == {np.dtype("f4")}


async def test_another_dtype_than_numpys_is_not_handed_on(forced, replace):
    replace("numpy:sqrt", lambda x: np.sqrt(x).astype("f4"))
    async with forced() as c:
        np.testing.assert_array_equal(await c.client.compute(np.sqrt(rows())), np.sqrt(VALUES))
        assert (await reasons(c))["sqrt"] == "CuPy gives float32 where NumPy gives float64"


async def test_an_error_on_the_device_is_not_caught_by_dasks_own_handlers(forced, monkeypatch):
    def fail(*args, **kwargs):
        raise IndexError("which Dask's getitem would turn into a ValueError")

    monkeypatch.setattr(running, "GETITEM", running.GETITEM._replace(method=fail))
    async with forced() as c:
        result = await c.client.compute((rows() + 1)[:, [5, 2, 9]])
        np.testing.assert_array_equal(result, VALUES[:, [5, 2, 9]] + 1)
        assert any("IndexError" in reason for reason in (await reasons(c)).values())


async def test_chunks_that_do_not_fit_run_on_the_host_and_smaller_ones_still_move(cupy):
    async with forcing(emulate=False) as c:
        with memory_limit(cupy, 1.5 * VALUES[0].nbytes):
            np.testing.assert_allclose(await c.client.compute(np.exp(rows())), np.exp(VALUES))
            assert "memory is too small" in (await reasons(c))["exp"]
            before = moved(c, "download")
            await c.client.compute(np.exp(da.from_array(VALUES[0, :100])))
            assert moved(c, "download") - before == 800


def break_exp():
    BY_NAME["numpy:exp"] = BY_NAME["numpy:exp"]._replace(method=lambda x: crash_the_device() or x)


async def test_an_operation_that_breaks_the_gpu_does_so_once_and_fails_no_task(cupy):
    preload = f"from {__name__} import break_exp; break_exp()"
    async with forcing(emulate=False, gpus=0) as c:
        nanny = Nanny(c.scheduler.address, preload=preload, resources={"GPU": 1}, **LOCAL)
        pid = (await c.stack.enter_async_context(nanny)).pid
        with pytest.warns(UserWarning, match="fatal CUDA error") as caught:
            result = await c.client.compute(np.exp(rows()).sum())
            await until(lambda: nanny.pid not in (pid, None))
        np.testing.assert_allclose(result, np.exp(VALUES).sum())
        assert sum("fatal" in str(each.message) for each in caught) == 1


async def test_a_wrong_value_is_reported_once_and_replaced_by_the_hosts(forced, replace):
    replace("numpy:exp", lambda x: np.exp(x) * 1.001)
    async with forced(verify="100%") as c:
        with pytest.warns(UserWarning, match="exp gave another result.*values differ") as caught:
            result = await c.client.compute(np.exp(rows()))
            await until(lambda: caught)
        np.testing.assert_array_equal(result, np.exp(VALUES))
        assert sum("another result" in str(each.message) for each in caught) == 1


@pytest.mark.parametrize(("share", "calls"), [(0, 0), (0.25, 2), (1, 8)])
async def test_only_the_set_share_of_tasks_is_computed_twice(forced, share, calls):
    async with forced(verify=share) as c:
        await wait(c.client.persist(np.exp(da.from_array(VALUES, (1, 2**13)))))
        prefixes = (await dh.status(c.client)).to_dict()["prefixes"]
        assert sum(row["counts"].get("verified_calls", 0) for row in prefixes) == calls


async def test_rounding_in_a_sum_that_cancels_is_no_disagreement(cupy):
    anomalies = np.random.default_rng(0).normal(size=2**16).astype("f4")
    anomalies -= anomalies.mean()
    async with forcing(emulate=False, verify=1) as c:
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            total = await c.client.compute(da.from_array(anomalies).sum())
        assert total != anomalies.sum() and not c.plugin.manager.accelerator.host_only


async def test_a_broadcast_operand_is_uploaded_as_its_values_alone(forced):
    async with forced() as c:
        result = await c.client.compute((rows() * da.full(VALUES.shape, 2.0, chunks=(1, -1))).sum())
        np.testing.assert_allclose(result, 2 * VALUES.sum())
        assert moved(c, "upload") < 1.01 * VALUES.nbytes


def windows(x):
    return da.lib.stride_tricks.sliding_window_view(x, 100, axis=1, automatic_rechunk=False)


@pytest.mark.parametrize("persist", [False, True])
@pytest.mark.parametrize(
    "view",
    [
        windows,
        lambda x: windows(x[:, ::-1])[:, 5::2, ::-1].transpose(2, 0, 1),
        lambda x: da.broadcast_to(x, (100, *x.shape)),
    ],
)
async def test_windows_and_broadcasts_are_never_written_out(forced, view, persist):
    async with forced() as c:
        viewed = c.client.persist(view(rows() * 2)) if persist else view(rows() * 2)
        squares = viewed.map_blocks(lambda block: block**2, dtype=float)
        expected = view(da.from_array(VALUES * 2, (1, -1))).compute(scheduler="sync") ** 2
        np.testing.assert_array_equal(await c.client.compute(squares), expected)
        assert 0 < moved(c, "download") <= VALUES.nbytes


async def test_a_persisted_array_is_uploaded_once_for_all_rounds(forced):
    async with forced() as c:
        x = c.client.persist(rows())
        for n in range(3):
            await c.client.compute(((x - n) ** 2).mean())
        assert moved(c, "upload") == VALUES.nbytes and moved(c, "download") < 1000


async def test_a_users_own_device_arrays_are_left_as_they_are(cupy):
    async with forcing(emulate=False) as c:
        own = rows().map_blocks(cupy.asarray, meta=VALUES[:0, :0])
        kinds = (own + 1).map_blocks(lambda x: np.array([[type(x).__module__]]), dtype=str)
        assert set((await c.client.compute(kinds)).flat) == {"cupy"}


async def test_results_pass_between_hybrid_functions_and_array_operations_on_the_device(forced):
    double = dh.hybrid(lambda x: 2 * x).on("gpu")
    async with forced() as c:
        total = await c.client.compute(np.exp(rows()).map_blocks(double, dtype=float).sum())
        np.testing.assert_allclose(total, 2 * np.exp(VALUES).sum())
        assert moved(c, "upload") == VALUES.nbytes and moved(c, "download") < 1000
