import json
from importlib import import_module
from importlib.util import find_spec

import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("lightning"), reason="needs lightning"),
    pytest.mark.filterwarnings("ignore:::lightning"),
]


@pytest.fixture
def runs():
    """Imported late, since collecting this file must not take Lightning's seconds."""
    return import_module("tests.stream.trainers.lightning_runs")


@pytest.fixture(params=["KNOWN", "UNKNOWN"])
def bag(request, runs):
    return getattr(runs, request.param)


def plain_epochs(runs, bag, count=None):
    loader = runs.make_loader(bag)
    return [batch.tolist() for _ in range(runs.EPOCHS) for batch in list(loader)[:count]]


@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_steps": 24}], ids=str)
@pytest.mark.parametrize("every", [None, 1], ids=["at the ends of epochs", "at each step"])
def test_a_resumed_run_sees_what_the_unbroken_one_did(runs, bag, every, limit, tmp_path):
    whole = runs.fit(runs.make_loader(bag), tmp_path, every=every, **limit).trained
    assert whole == plain_epochs(runs, bag)
    for step in (1, 7, 8, 11) if every else (8, 16):
        resumed = runs.fit(runs.make_loader(bag), resume=tmp_path / f"step={step}.ckpt", **limit)
        assert resumed.trained == whole[step:], step


def test_a_run_that_max_steps_stopped_in_mid_epoch_goes_on_from_there(runs, bag, tmp_path):
    first = runs.fit(runs.make_loader(bag), tmp_path, max_steps=3).trained
    rest = runs.fit(runs.make_loader(bag), resume=tmp_path / "step=3.ckpt", max_steps=24).trained
    assert first + rest == plain_epochs(runs, bag)


@pytest.mark.parametrize("every", [None, 1])
def test_epochs_that_the_trainer_ends_early_resume_too(runs, bag, every, tmp_path):
    whole = runs.fit(runs.make_loader(bag), tmp_path, every=every, limit_train_batches=3).trained
    assert whole == plain_epochs(runs, bag, 3)
    for step in (3, 4) if every else (3,):
        path = tmp_path / f"step={step}.ckpt"
        assert (
            runs.fit(runs.make_loader(bag), resume=path, limit_train_batches=3).trained
            == whole[step:]
        )


def test_validation_sees_each_sample_in_each_epoch_and_disturbs_no_resuming(runs, bag, tmp_path):
    def fit(*folder, **options):
        return runs.fit(
            runs.make_loader(bag), *folder, validation=runs.make_loader(bag, pad=False), **options
        )

    whole = fit(tmp_path)
    assert whole.trained == whole.validated == plain_epochs(runs, bag)
    resumed = fit(resume=tmp_path / "step=8.ckpt")
    assert resumed.trained == resumed.validated == whole.trained[8:]


def test_a_loader_that_lightning_asks_for_anew_goes_on_with_the_epochs(runs, bag, monkeypatch):
    for make in (lambda _: runs.make_loader(bag), lambda _, same=runs.make_loader(bag): same):  # noqa: B008
        monkeypatch.setattr(runs.Model, "train_dataloader", make, raising=False)
        assert runs.fit(None, reload_dataloaders_every_n_epochs=1).trained == plain_epochs(
            runs, bag
        )


@pytest.mark.parametrize(("batch_size", "step"), [(4, 3), (16, 2), (16, 5), (16, 8), (4, 8)])
def test_another_batch_size_loses_no_sample(runs, batch_size, step, tmp_path):
    first = runs.fit(runs.make_loader(runs.KNOWN), tmp_path, every=step, max_epochs=1).trained[
        :step
    ]
    loader = runs.make_loader(runs.KNOWN, batch_size=batch_size)
    rest = runs.fit(
        loader, resume=tmp_path / f"step={step}.ckpt", max_steps=step + 128 // batch_size
    ).trained
    seen = [number for batch in first + rest for number in batch]
    assert sorted(seen[:64]) == sorted(seen[64:128]) == list(range(64))


def test_two_ddp_processes_get_disjoint_samples_and_resume_from_one_checkpoint(
    runs, launch, tmp_path
):
    launch(runs.__file__, tmp_path)
    for name in ("known", "unknown"):
        ranks = [json.loads((tmp_path / f"{name}-{rank}.json").read_text()) for rank in (0, 1)]
        for start in (0, 4, 8):
            one, other = ({n for b in own["whole"][start : start + 4] for n in b} for own in ranks)
            assert not one & other
            assert len(one | other) == 64 or name == "unknown"
        for own in ranks:
            whole = own.pop("whole")
            assert own == {saved: whole[int(saved[-1]) :] for saved in own}
