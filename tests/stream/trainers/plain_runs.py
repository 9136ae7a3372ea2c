"""A loop under torchrun or Accelerate that stops in mid-epoch, and resumes with smaller batches.

torchrun --nproc-per-node=2 plain_runs.py torchrun|accelerate FOLDER
"""

import json
import sys
from itertools import islice, product
from pathlib import Path

import dask.array as da
import numpy as np
import torch
import torch.distributed as dist

import dask_hybrid as dh

SAMPLES, STEPS = 120, 5


def make_loader(batch_size):
    numbers = da.arange(SAMPLES, chunks=10)
    return dh.stream(
        (numbers[:, None] / SAMPLES, numbers), batch_size, shuffle=True, output="torch"
    )


def train(model, batches):
    """The backward pass hangs unless every rank has a batch."""
    seen = []
    for features, numbers in batches:
        model(features.float()).mean().backward()
        seen += numbers.tolist()
    return seen


def under_torchrun(folder):
    loader = make_loader(6)
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    before = train(model, islice(loader, STEPS))
    if dist.get_rank() == 0:
        torch.save(loader.state_dict(), folder / "saved.pt")
    dist.barrier()
    loader = make_loader(4)
    loader.load_state_dict(torch.load(folder / "saved.pt"))
    return before, train(model, loader)


def under_accelerate(folder):
    from accelerate import Accelerator

    def start(batch_size):
        accelerator = Accelerator(cpu=True)
        model, loader = accelerator.prepare(torch.nn.Linear(1, 1), make_loader(batch_size))
        accelerator.register_for_checkpointing(loader)
        return accelerator, model, loader

    accelerator, model, loader = start(6)
    before = train(model, islice(loader, STEPS))
    accelerator.save_state(folder / "saved")
    accelerator.wait_for_everyone()
    accelerator, model, loader = start(4)
    accelerator.load_state(folder / "saved")
    after = train(model, loader)
    check_metrics(accelerator)
    check_tensor_parallel(accelerator)
    return before, after


def check_metrics(accelerator):
    for count, size in product((1, 7, 8, 9), (1, 2, 3)):
        loader = dh.stream(np.arange(count), size, shuffle=True, output="torch")
        gathered = torch.cat([accelerator.gather_for_metrics(batch) for batch in loader])
        assert sorted(gathered.tolist()) == list(range(count)), (count, size, gathered)
    for batch in dh.stream(np.ones((8, 5)), 4, output="torch"):  # nothing is repeated
        assert len(accelerator.gather_for_metrics(batch.flatten())) == 40


def check_tensor_parallel(accelerator):
    """Accelerate makes this mesh itself only on GPUs."""
    accelerator.state.device_mesh = dist.init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    assert [batch.tolist() for batch in dh.stream(np.arange(4), 2)] == [[0, 1], [2, 3]]


if __name__ == "__main__":
    run, folder = (
        {"torchrun": under_torchrun, "accelerate": under_accelerate}[sys.argv[1]],
        Path(sys.argv[2]),
    )
    seen = run(folder)
    (folder / f"{dist.get_rank()}.json").write_text(json.dumps(seen))
    dist.barrier()
    dist.destroy_process_group()
