import json
from importlib.util import find_spec
from pathlib import Path

import pytest

SCRIPT = Path(__file__).with_name("plain_runs.py")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("trainer", "package"), [("torchrun", "torch"), ("accelerate", "accelerate")]
)
def test_rank_0s_state_resumes_every_rank(trainer, package, launch, port, tmp_path):
    if not find_spec(package):
        pytest.skip(f"needs {package}")
    where = "--master-addr=127.0.0.1", f"--master-port={port}", "--nproc-per-node=2"
    launch("-m", "torch.distributed.run", *where, SCRIPT, trainer, tmp_path)
    parts = [
        part for rank in (0, 1) for part in json.loads((tmp_path / f"{rank}.json").read_text())
    ]
    assert list(map(len, parts)) == [30] * 4
    assert sorted(number for part in parts for number in part) == list(range(120))
