import re
from pathlib import Path

import numpy as np
import pytest

import dask_hybrid as dh

MANUAL = Path(__file__).parents[3] / "docs" / "training.md"


@pytest.mark.slow
def test_the_manuals_trainer_sees_every_sample_in_each_epoch_and_resumes_anywhere(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.chdir(tmp_path)
    transformers, torch = map(pytest.importorskip, ("transformers", "torch"))
    seen = []

    class Model(torch.nn.Linear):
        def forward(self, number):
            seen.extend(number.tolist())
            return {"loss": super().forward(number.float()[:, None]).mean()}

    (code,) = re.findall(r"```python\n(class StreamTrainer.*?)```", MANUAL.read_text(), re.DOTALL)
    code = code.replace('"runs"', '"runs", save_steps=1, gradient_accumulation_steps=2')

    def train(checkpoint):
        seen.clear()
        names = {"model": Model(1, 1), "samples": {"number": np.arange(36)}}
        exec(code, names | {"dh": dh, "transformers": transformers, "checkpoint": checkpoint})
        return list(seen)

    try:
        whole = train(None)
        for step, samples in ((1, 16), (3, 36), (5, 68)):
            assert train(f"runs/checkpoint-{step}") == whole[samples:]
    finally:
        pytest.importorskip("accelerate.state").AcceleratorState._reset_state(True)
    epochs = [whole[start : start + 36] for start in (0, 36, 72)]
    assert len(whole) == 108 and epochs[0] != epochs[1]
    assert list(map(sorted, epochs)) == [list(range(36))] * 3
