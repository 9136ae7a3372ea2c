"""Three shuffled epochs of samples that cost almost nothing to make, so that the loader is timed.

Every run has a process of its own and two workers, whose start is timed. The loop reads every page.
A rival that is not installed is left out, and so are all in the quick pass.
"""

import importlib.util
import time

import numpy as np

import dask_hybrid as dh

from .figures import main, tracked
from .scale import QUICK
from .stream_pipeline import EPOCHS, grain_batches, in_new_process

# The number of samples, the shape of one, and the batch size.
SIZES = {"tiny": (50_000, (16,), 64), "large": (320, (3, 512, 512), 16)}
RIVALS = {"DataLoader": "torch", "DataLoader without workers": "torch", "Grain": "grain"}
FIGURES = [f"{size} over {rival}" for size in SIZES for rival in RIVALS]


class Samples:
    def __init__(self, count, shape):
        self.count, self.shape = count, shape

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return np.full(self.shape, index % 7, "f4"), index


def _batches(policy, dataset, batch_size):
    if policy == "Grain":
        return grain_batches(dataset, batch_size, shuffle=True)
    if policy == "stream":
        loader = dh.stream(dataset, batch_size, shuffle=True, num_workers=2)
    else:
        from torch.utils.data import DataLoader

        workers = {"num_workers": 2, "persistent_workers": True} if policy == "DataLoader" else {}
        loader = DataLoader(dataset, batch_size, shuffle=True, **workers)
    return (batch for _ in range(EPOCHS) for batch in loader)


def seconds_for(policy, size):
    count, shape, batch_size = SIZES[size]
    count = batch_size if QUICK else count
    if not QUICK:  # A training script has imported them, whichever loader it uses.
        for package in {"torch", RIVALS.get(policy, "torch")}:
            if importlib.util.find_spec(package):
                importlib.import_module(package)
    began, total = time.perf_counter(), 0
    for values, _ in _batches(policy, Samples(count, shape), batch_size):
        total += int(np.asarray(values).reshape(len(values), -1)[:, ::1024].mean(axis=1).sum())
    seconds = time.perf_counter() - began
    if total != EPOCHS * sum(index % 7 for index in range(count)):
        raise AssertionError(f"{policy} gave other samples")
    return seconds


def sizes():
    """The stream's rate over each rival's. Target: above 1."""
    figures = dict.fromkeys(FIGURES, np.nan)
    for size in SIZES:
        if QUICK:
            seconds_for("stream", size)
            continue
        ours = in_new_process("stream_samples", f"seconds_for('stream', {size!r})")
        for rival, package in RIVALS.items():
            if importlib.util.find_spec(package):
                theirs = in_new_process("stream_samples", f"seconds_for({rival!r}, {size!r})")
                figures[f"{size} over {rival}"] = theirs / ours
    return figures


def seconds_for_mixture(sources):
    rows = np.zeros((2000 if QUICK else 1_000_000, 8))
    loader = dh.stream(dh.mix(np.split(rows, sources)), 64, shuffle=True, num_workers=2)
    batches = iter(loader)
    count, began = len(next(batches)), time.perf_counter()
    if count + sum(map(len, batches)) != len(rows):
        raise AssertionError("the mixture lost samples")
    return time.perf_counter() - began


def mixture():
    """An epoch of a million rows, from its first batch on. Target: 1."""
    few, many = (in_new_process("stream_samples", f"seconds_for_mixture({n})") for n in (10, 1000))
    return {"1,000 sources over 10": many / few}


Sizes = tracked(sizes, FIGURES)
Mixture = tracked(mixture, ["1,000 sources over 10"])

if __name__ == "__main__":
    main(Sizes, Mixture)
