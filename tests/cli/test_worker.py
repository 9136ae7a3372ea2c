import signal
import socket

import dask.config
import pytest
from click.testing import CliRunner

from dask_hybrid.cli import main
from tests.clusters import cluster, until
from tests.deploy.processes import by_name, facts, listening, running


async def test_it_divides_the_node_and_hands_its_results_over_when_stopped(tmp_path):
    env = {"CUDA_VISIBLE_DEVICES": "2,3", "FAST": str(tmp_path)}
    options = "--name=n", "--cores=5", "--cpu=1", "--memory=3 GiB", "--local-directory=$FAST/job"
    options += "--set=hybrid.emulate-gpu=true", "--resources=disk=2"
    async with cluster(cpus=1, gpus=0) as made:
        command = "dask", "hybrid", "worker", made.scheduler.address, *options
        with running(*command, log=tmp_path / "log", env=env) as process:
            await made.client.wait_for_workers(4, timeout=90)
            workers = by_name(await made.client.run(facts))
            del workers[made.cpus[0].name]
            assert {
                n: (w["visible"], w["threads"], w["resources"]) for n, w in workers.items()
            } == {
                "n-gpu-0": ("2", 1, {"GPU": 1, "disk": 2}),
                "n-gpu-1": ("3", 1, {"GPU": 1, "disk": 2}),
                "n-cpu-0": ("", 3, {"disk": 2}),
            }
            for worker in workers.values():
                assert {address.ip for address in listening(worker["pid"])} == {"127.0.0.1"}
                assert worker["memory"] == 2**30
                assert worker["cache"].startswith(f"{tmp_path}/job/")

            data = await made.client.scatter("kept", workers=["n-gpu-1"])
            process.send_signal(signal.SIGTERM)
            await until(lambda: process.poll() is not None, timeout=60)
            assert process.returncode == 0
            assert await data == "kept"
    assert "emulated GPU workers: 2" in (tmp_path / "log").read_text()


@pytest.fixture
def nobody():
    """An address of ours at which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"tcp://127.0.0.1:{held.getsockname()[1]}"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--gpu=1", "sees no GPUs"),
        ("--cpu=0", "no worker to start"),
        ("--memory=GB", "--memory is 'GB'"),
        ("--walltime=soon", "'soon' is not a duration"),
        ("--set=history", "is not NAME=VALUE"),
        ("--set=hybrid.histroy=false", "Did you mean hybrid.history?"),
        ("--gpu-option=rmm_pool=1GB", "Did you mean rmm_pool_size?"),
        ("--resources=GPU", "--resources is 'GPU'"),
        ("--cpu=1 --death-timeout=0.2", "could not join tcp://127.0.0.1"),
    ],
)
def test_a_mistake_gets_one_clear_line(nobody, monkeypatch, options, message):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with dask.config.set(hybrid=dask.config.merge(dask.config.get("hybrid"))):
        result = CliRunner().invoke(main, ["worker", nobody, *options.split()])
    assert isinstance(result.exception, SystemExit) and result.exit_code != 0
    assert message in result.output.splitlines()[-1]


def test_it_needs_an_address():
    assert "Give the scheduler's address" in CliRunner().invoke(main, ["worker"]).output
