import os

import pytest


@pytest.fixture(autouse=True)
def no_surrounding_job(monkeypatch):
    """The tests may themselves run in a batch job, or on a machine with GPUs."""
    for name in os.environ:
        if name.startswith(("SLURM_", "SBATCH_", "PBS_", "LSB_")) and name != "SLURM_CONF":
            monkeypatch.delenv(name)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
