"""Code that differs, when a task runs, from the code that was fingerprinted."""

import pickle
from pathlib import Path

import cloudpickle
import pytest

import dask_hybrid as dh
from dask_hybrid.devices.current import Device
from dask_hybrid.resultcache import results
from dask_hybrid.resultcache.fingerprint import Unfingerprintable, declared, fingerprint

LIBRARIES = {
    "body": "def helper(): return 111",
    "constant": "K = 111\ndef helper(): return K",
    "settings": "C = {'k': [111]}\ndef helper(): return C['k']",
    "array": "import numpy as np\nW = np.full(10**5, 111)\ndef helper(): return W",
    "class": "class helper:\n def __init__(self): self.k = 111",
    "step": "import dask_hybrid as dh\n@dh.step\ndef helper(): return 111",
    "GPU body": "import dask_hybrid as dh\nhelper = dh.hybrid(lambda: 1, lambda: 111)",
}


@pytest.mark.parametrize("source", LIBRARIES.values(), ids=LIBRARIES)
def test_a_worker_that_imported_other_code_is_noticed(project, source):
    project.write(lib=source, job="import lib\ndef step(): return lib.helper()")
    sent = pickle.dumps(fingerprint(project.load().step))
    project.load()
    assert pickle.loads(sent).change() is None
    project.edit("111", "222")
    project.load()
    assert "restart any process" in pickle.loads(sent).change()


def test_a_gpu_body_that_reached_a_worker_by_name_is_followed(project):
    project.write(
        job="import dask_hybrid as dh\ndef body(x): return 111\nstep = dh.hybrid(abs, body)"
    )
    sent, before = cloudpickle.dumps(project.load().step), project.digest()
    assert fingerprint(pickle.loads(sent)).digest == before
    project.edit("111", "222")
    project.forget()
    assert fingerprint(pickle.loads(sent)).digest != before


@pytest.mark.parametrize("body", [None, "kernels:body"])
def test_a_gpu_body_that_a_worker_lacks_matters_only_if_it_has_a_gpu(project, monkeypatch, body):
    project.write(kernels="def body(x): return x", job="def cpu(x): return 111")
    kernels, job = project.load("kernels"), __import__("job")
    step = dh.hybrid(job.cpu, body or kernels.body)
    sent = cloudpickle.dumps(step), cloudpickle.dumps(step.on("gpu"))
    project.forget()
    (project.root / "kernels.py").unlink()
    monkeypatch.setattr(declared, "current_worker", lambda: "a worker")
    monkeypatch.setattr(declared, "worker_device", lambda _: Device("cpu", ""))

    found = fingerprint(pickle.loads(sent[0]))
    assert results.load_or_compute(found, lambda: 111) == results.load(found.digest) == 111
    project.edit("111", "222")
    project.forget()
    assert fingerprint(pickle.loads(sent[0])).digest != found.digest
    with pytest.raises(Unfingerprintable, match="kernels"):
        fingerprint(pickle.loads(sent[1]))
    monkeypatch.setattr(declared, "worker_device", lambda _: Device("gpu", "", frozenset({"cupy"})))
    assert "GPU body" in fingerprint(pickle.loads(sent[0])).change()


def test_a_constant_that_is_assigned_after_planning_is_noticed():
    notebook = {"__name__": "__main__"}
    exec("K = 1\ndef step(): return K", notebook)
    planned = fingerprint(notebook["step"])
    assert pickle.loads(pickle.dumps(planned)).change() is None
    notebook["K"] = 2
    assert "__main__.K" in planned.change()
    assert "__main__.K" in pickle.loads(pickle.dumps(planned)).change()


def test_a_variable_of_a_closure_that_is_assigned_after_planning_is_noticed():
    gain = 1
    planned = fingerprint(lambda: gain)
    assert planned.change() is None
    gain = 2
    assert "gain" in planned.change()
    assert "gain" in pickle.loads(pickle.dumps(planned)).change()


def test_an_object_that_is_altered_after_planning_is_noticed(project):
    project.write(job="class Scale:\n k = 1\n def __call__(self): return self.k\nstep = Scale()")
    step = project.load().step
    planned = fingerprint(step)
    step.k = 2
    assert "Scale" in planned.change()


def test_an_argument_that_is_altered_after_planning_is_noticed():
    settings = {"gain": 1}
    planned = fingerprint(abs, {"settings": settings})
    settings["gain"] = 2
    assert "dict argument was altered" in planned.change()


def test_state_that_the_code_keeps_for_itself_does_not_stop_it_being_stored(project):
    project.write(
        job="""
        count, squares = 0, {}
        def step(x):
            global count
            count += 1
            if x not in squares:
                squares[x] = x * x
            return squares[x]
        """
    )
    step = project.load().step
    planned = fingerprint(step)
    step(2)
    assert planned.change() is None


KEEPERS = {
    "lru_cache": """
        import functools
        @functools.cache
        def model(): return open("weights.txt").read()
        def step(): return model()
        """,
    "setup": """
        import dask_hybrid as dh
        @dh.hybrid(setup=lambda device: open("weights.txt").read())
        def step(model): return model
        """,
}


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("source", KEEPERS.values(), ids=KEEPERS)
@pytest.mark.parametrize("send", [lambda x: x, lambda x: pickle.loads(cloudpickle.dumps(x))])
def test_what_was_loaded_from_an_older_file_is_loaded_again(project, source, send):
    project.write(job=source)
    step = project.load().step
    Path("weights.txt").write_text("old")
    assert send(step)() == "old"
    for text in ("new", "end"):
        Path("weights.txt").write_text(text)
        planned, task = send((fingerprint(step), step))
        assert results.load_or_compute(planned, task) == results.load(planned.digest) == text


@pytest.mark.parametrize("source", KEEPERS.values(), ids=KEEPERS)
def test_an_unchanged_model_is_loaded_once(project, source):
    project.write(job=source.replace(".read()", ".read().split()"))
    Path("weights.txt").write_text("one")
    step = project.load().step
    first, second = (results.load_or_compute(fingerprint(step, i), step) for i in range(2))
    assert first is second


def test_a_setup_that_loads_from_nowhere_known_is_refused(project):
    project.write(
        job="""
        import dask_hybrid as dh, absent_hub as hub
        step = dh.hybrid(abs, setup=lambda device: hub.from_pretrained("some/model"))
        plain = dh.hybrid(abs, setup=lambda device: [1, 2])
        """,
        absent_hub="",
    )
    job = project.load()
    with pytest.raises(Unfingerprintable, match="names no file"):
        fingerprint(job.step)
    assert fingerprint(job.plain).inputs == ()


def test_a_global_that_keeps_a_loaded_file_is_refused(project):
    project.write(
        job="""
        model = None
        def step():
            global model
            if model is None:
                model = open("weights.txt").read()
            return model
        """
    )
    with pytest.raises(Unfingerprintable, match=r"global model.*functools\.cache"):
        project.digest()
