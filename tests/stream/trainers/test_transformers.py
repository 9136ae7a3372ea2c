import re
from pathlib import Path

import numpy as np
import pytest

import dask_hybrid as dh

MANUAL = Path(__file__).parents[3] / "docs" / "training.md"


@pytest.mark.slow
def test_the_manuals_trainer_sees_every_sample_in_each_epoch(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.chdir(tmp_path)
    transformers, torch = map(pytest.importorskip, ("transformers", "torch"))
    seen = []

    class Model(torch.nn.Linear):
        def forward(self, number):
            seen.extend(number.tolist())
            return {"loss": super().forward(number.float()[:, None]).mean()}

    (code,) = re.findall(r"```python\n(class StreamTrainer.*?)```", MANUAL.read_text(), re.DOTALL)
    names = {"model": Model(1, 1), "samples": {"number": np.arange(20)}}
    try:
        exec(code, {"dh": dh, "transformers": transformers, **names})
    finally:
        pytest.importorskip("accelerate.state").AcceleratorState._reset_state(True)
    epochs = [seen[start : start + 20] for start in (0, 20, 40)]
    assert len(seen) == 60 and epochs[0] != epochs[1]
    assert list(map(sorted, epochs)) == [list(range(20))] * 3
