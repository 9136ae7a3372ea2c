import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from dask_hybrid.core import history
from dask_hybrid.core.durations import Durations, Hardware, Signature

BLUR = Signature("blur", ("blur:0a1b",))
GPU = Hardware("gpu", "A100", libraries=frozenset({None, "cupy"}))


def save(home, seconds, model=BLUR, hardware=GPU, nbytes=1e6):
    durations = Durations()
    durations.record(model, hardware, nbytes, seconds)
    history.save(home, [history.encode(model, hardware, durations.curve(model, hardware))])


def test_a_file_of_format_1_opens_whole(tmp_path):
    (tmp_path / f"{'0' * 32}.json").write_text(
        """{"version": 1, "model": {"prefix": "blur", "functions": ["blur:0a1b"]},
        "hardware": {"pool": "gpu", "model": "A100", "emulated": false,
        "libraries": [null, "cupy"]},
        "setup": 2.5, "tasks": 7, "overflows": {"20": 1},
        "points": [{"nbytes": 1e6, "warm": [0.1, 0.1, 0.1], "first_calls": [3.0]}]}"""
    )
    ((model, hardware, curve),) = history.load(tmp_path)
    assert (model, hardware, curve.setup, curve.tasks) == (BLUR, GPU, 2.5, 7)
    assert curve.predict(1e6) == pytest.approx(0.1)
    assert curve.overflows == {20: (1, 0)} and not curve.too_large(20, clock=0)  # one is no ban


def test_other_code_other_hardware_and_emulation_are_kept_apart(tmp_path):
    variants = [
        (BLUR, GPU),
        (Signature("blur", ("blur:ffff",)), GPU),
        (BLUR, GPU._replace(model="H100")),
        (BLUR, GPU._replace(emulated=True)),
    ]
    for seconds, variant in enumerate(variants, 1):
        save(tmp_path, seconds, *variant)
    loaded = {(e.signature, e.hardware): e.curve.predict(1e6) for e in history.load(tmp_path)}
    assert loaded == dict(zip(variants, [1, 2, 3, 4], strict=True))


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:40],
        lambda text: "",
        lambda text: "[]",
        lambda text: "\udcff\0",
        lambda text: text.replace("[0.5]", "[NaN]"),
        lambda text: text.replace("[0.5]", "[-1]"),
        lambda text: text.replace('"points"', '"pints"'),
    ],
)
def test_a_damaged_file_costs_only_its_own_curve_and_is_replaced(tmp_path, damage):
    save(tmp_path, 0.5)
    (path,) = tmp_path.iterdir()
    save(tmp_path, 2.0, Signature("other", ("f:1",)))
    path.write_text(damage(path.read_text()), errors="surrogateescape")
    assert [entry.signature.prefix for entry in history.load(tmp_path)] == ["other"]
    save(tmp_path, 0.7)
    assert len(history.load(tmp_path)) == 2


def test_a_later_format_is_neither_read_nor_overwritten(tmp_path):
    save(tmp_path, 0.5)
    (path,) = tmp_path.iterdir()
    path.write_text(later := json.dumps({"version": history.VERSION + 1}))
    save(tmp_path, 0.7)
    assert history.load(tmp_path) == [] and path.read_text() == later


def test_writers_at_once_keep_each_others_models_and_sizes(tmp_path):
    def write(i):
        save(tmp_path, 1.0, Signature(f"own{i}", ("f:1",)))
        save(tmp_path, 1.0)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(write, range(24)))
    save(tmp_path, 9.0, nbytes=1e8)
    learned = {entry.signature: entry.curve for entry in history.load(tmp_path)}
    assert len(learned) == 25
    assert (learned[BLUR].predict(1e6), learned[BLUR].predict(1e8)) == (1.0, 9.0)


def test_clearing_deletes_only_the_history(tmp_path):
    save(tmp_path, 0.5)
    (tmp_path / "notes.json").write_text("{}")
    assert history.clear(tmp_path) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["notes.json"]
