import json
import os
import subprocess
import sys

import dask.bag as db
import pytest

import dask_hybrid as dh
from dask_hybrid.stream import ranks
from tests.stream.pipelines import flat


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"RANK": "1", "WORLD_SIZE": "2"}, [2, 3]),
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


def test_ranks_on_one_node_divide_its_cores(monkeypatch):
    monkeypatch.setattr(ranks, "CPU_COUNT", 64)
    assert (ranks.own_cores(1), ranks.own_cores(4), ranks.own_cores(128)) == (64, 16, 1)
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", "4(x2),3")
    assert ranks.own_cores(11) == 16
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert ranks.own_cores(32) == 8


TRAINING = """
import json, sys
import dask.array as da, numpy as np, torch, torch.distributed as dist
from torch.utils.data import DataLoader
import dask_hybrid as dh

dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=int(sys.argv[2]), world_size=2)
loader = dh.stream(da.arange(21, chunks=4), 5, shuffle=True)
seen, total = [], 0
for batch in DataLoader(loader, batch_size=None):
    seen += batch.tolist()
    count = torch.tensor(len(batch))
    dist.all_reduce(count)  # hangs if the other rank has no batch
    total += count.item()
dist.destroy_process_group()
try:
    next(iter(DataLoader(loader, batch_size=None, num_workers=1)))
except RuntimeError as error:
    print(json.dumps([seen, total, str(error)]))
"""


def test_two_torch_processes_train_in_step_and_a_dataloaders_workers_are_refused(tmp_path):
    pytest.importorskip("torch")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-c", TRAINING, tmp_path / "rendezvous"]
    runs = [subprocess.Popen([*command, r], stdout=subprocess.PIPE, env=environment) for r in "01"]
    try:
        (one, total, refusal), (other, *_) = (
            json.loads(r.communicate(timeout=100)[0]) for r in runs
        )
    finally:
        for run in runs:
            run.kill()
    assert (len(one), len(other), total) == (11, 11, 22)
    assert {*one, *other} == set(range(21))
    assert "num_workers=0" in refusal
