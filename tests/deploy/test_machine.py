import pytest

from dask_hybrid.deploy import machine

LISTING = """\
GPU 0: NVIDIA A100 (UUID: GPU-aaaa)
GPU 1: NVIDIA A100 (UUID: GPU-bbbb)
  MIG 3g.20gb     Device  0: (UUID: MIG-1111)
  MIG 3g.20gb     Device  1: (UUID: MIG-2222)
GPU 2: NVIDIA A100 (UUID: GPU-cccc)
"""


@pytest.fixture
def driver(tmp_path, monkeypatch):
    program = tmp_path / "nvidia-smi"
    program.write_text(f"#!/bin/sh\nprintf '%s' '{LISTING}'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")


@pytest.mark.parametrize(
    ("listed", "found"),
    [
        ("", ()),
        ("-1", ()),
        ("NoDevFiles", ()),
        ("3, 1", ("3", "1")),
        ("0,-1,2", ("0",)),
        ("GPU-aa,MIG-bb", ("GPU-aa", "MIG-bb")),
    ],
)
def test_visible_devices_are_read_as_cuda_reads_them(driver, monkeypatch, listed, found):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    assert machine.find_gpus() == found


def test_a_split_gpu_counts_as_its_parts(driver):
    assert machine.find_gpus() == ("0", "MIG-1111", "MIG-2222", "2")


def test_a_job_keeps_to_what_it_was_given(driver, monkeypatch):
    monkeypatch.setattr(machine, "cpu_count", lambda: 64)
    assert machine.find_machine().gpus_are_granted
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "3")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "100")
    found = machine.find_machine()
    assert (found.cores, found.memory, found.gpus_are_granted) == (3, 300 * 2**20, False)
