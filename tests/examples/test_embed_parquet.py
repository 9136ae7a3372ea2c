import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.devices.gpus import shared_cluster

pytest.importorskip("torch")

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "embed_parquet.py")


def test_the_embeddings_equal_a_serial_run(tmp_path, monkeypatch, capsys):
    texts = [f"Review {i} is {'very ' * (i % 3)}good" for i in range(22)]
    table = pd.DataFrame({"id": range(24), "review": [*texts, "", None]})
    source, target = tmp_path / "in", tmp_path / "out"
    source.mkdir()
    for i in range(7):  # the last is empty
        table[i * 4 : i * 4 + 4].to_parquet(source / f"part.{i}.parquet", index=False)
    with shared_cluster(cpus=1, plugin=False, emulate=True) as client:
        options = ["--column", "review", "--scheduler", client.scheduler.address]
        monkeypatch.setattr(sys, "argv", [EXAMPLE, str(source), str(target), *options])
        runpy.run_path(EXAMPLE, run_name="__main__")
    expected = runpy.run_path(EXAMPLE)["embed_partition"](table, "review")
    result = pd.read_parquet(target).sort_values("id")
    assert result.shape == (24, 34) and result.id.tolist() == table.id.tolist()
    np.testing.assert_allclose(result.iloc[:, 2:], expected.iloc[:, 2:], atol=1e-6)
    assert "embed" in capsys.readouterr().out
