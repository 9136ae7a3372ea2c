import dask.bag as db
import dask.config
import pytest

import dask_hybrid as dh
from dask_hybrid.stream import ranks
from tests.stream.pipelines import flat

SHELL = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "4", "SLURM_JOB_NAME": "bash"}  # srun --pty


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"RANK": "1", "WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "a"}, [2, 3]),
        ({"RANK": "1", "WORLD_SIZE": "2"}, [0, 1, 2, 3]),  # a shell in a pod
        (SHELL, [0, 1, 2, 3]),
        (SHELL | {"PMI_RANK": "0", "PMI_SIZE": "4"}, [0, 1, 2, 3]),
        (SHELL | {"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALNRANKS": "2"}, [2, 3]),
        ({"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2"}, [0, 1]),
        ({"SLURM_PROCID": "3", "SLURM_STEP_NUM_TASKS": "4"}, [3]),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, [0, 1, 2, 3]),  # a batch script, not srun
    ],
)
def test_the_launcher_decides_the_shard_unless_told_otherwise(monkeypatch, environment, expected):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert flat(dh.stream(db.range(4, 2))) == expected
    assert flat(dh.stream(db.range(4, 2), world_size=1)) == [0, 1, 2, 3]


def test_the_rank_is_found_when_a_pass_begins(monkeypatch):
    loader = dh.stream(db.range(8, 2), 2)
    running = iter(loader)
    next(running)
    loader.load_state_dict(loader.state_dict())
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert (len(loader), flat(loader), flat(loader)) == (2, [5, 6, 7], [4, 5, 6, 7])


def test_ranks_on_one_node_divide_its_cores(monkeypatch):
    def workers(world_size):
        with dask.config.set(num_workers=None):
            list(loader := dh.stream(db.range(128, 1), rank=0, world_size=world_size))
        loader.close()
        return loader.stats()["parallelism"] - 1  # One more task waits for the first free worker.

    monkeypatch.setattr(ranks, "CPU_COUNT", 64)
    assert (workers(1), workers(4), workers(128)) == (64, 16, 1)
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", "4(x2),3")
    assert workers(11) == 16
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert workers(32) == 8


def test_a_dataloader_may_wrap_a_stream_but_not_in_worker_processes():
    data = pytest.importorskip("torch.utils.data")
    loader = dh.stream(db.range(4, 2), 3)
    assert flat(data.DataLoader(loader, batch_size=None)) == [0, 1, 2, 3]
    with pytest.raises(RuntimeError, match="num_workers=0"):
        list(data.DataLoader(loader, batch_size=None, num_workers=1))
