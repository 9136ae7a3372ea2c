import pytest

from dask_hybrid.deploy.retirement import parse_walltime


@pytest.mark.parametrize(
    ("system", "text", "seconds"),
    [
        ("slurm", 30, 1800),
        ("slurm", "30:15", 1815),
        ("slurm", "02:00:05", 7205),
        ("slurm", "1-2", 93600),
        ("slurm", "1-2:03", 93780),
        ("slurm", "1-02:03:04", 93784),
        ("slurm", "UNLIMITED", None),
        ("slurm", "0", None),
        ("pbs", 30, 30),
        ("pbs", "100:00:00", 360000),
        ("lsf", "30", 1800),
        ("lsf", "01:30", 5400),
        ("oar", "2", 7200),
        ("htcondor", None, None),
    ],
)
def test_a_time_limit_is_read_as_its_system_reads_it(system, text, seconds):
    assert parse_walltime(system, text) == seconds
