import re
from xml.etree import ElementTree

import dask
import dask.array as da
import dask.bag as db
import numpy as np
import pytest

import dask_hybrid as dh
from tests.optimizer.steps import called, chain, crop, expensive, smooth, tasks_of, undeclared

pytestmark = pytest.mark.usefixtures("calls", "auto")


def pipeline():
    bag = db.from_sequence([np.arange(1000.0)] * 2)
    return bag.map(expensive).map(smooth).map(crop).map(undeclared)


def test_the_text_shows_both_plans_their_costs_the_gain_and_the_reasons():
    explanation = dh.explain(pipeline())
    (shown,) = explanation.chains
    assert [row.name for row in shown.before[1:]] == ["expensive", "smooth", "crop", "undeclared"]
    assert [row.name for row in shown.after[1:]] == ["expensive", "crop", "smooth", "undeclared"]
    assert shown.before[1].seconds >= 0.03 and shown.before[3].size == 80
    assert explanation.seconds[0] > 3 * explanation.seconds[2]
    text = repr(explanation)
    assert re.search(r"Predicted gain: [\d.]+x", text)
    for words in (
        "+ reorder: crop moves before smooth: it shrinks the data to 1%",
        "+ cache: expensive is cached",
        "- cache: nothing is cached at or after crop: crop has cache=False",
        "- profile: undeclared: not declared with dh.step",
    ):
        assert words in text


def test_it_tells_how_many_entries_exist():
    assert dh.explain(pipeline()).entries == (2, 0)
    dh.optimize(pipeline())[0].compute()
    assert dh.explain(pipeline()).entries == (2, 2)


def test_its_task_counts_are_the_real_ones():
    ends = [chain(n, *[undeclared] * 4) for n in range(3)]
    explanation = dh.explain(ends)
    assert (
        explanation.tasks == (len(tasks_of(*ends)), len(tasks_of(*dh.optimize(*ends)))) == (12, 3)
    )
    assert [each.partitions for each in explanation.chains] == [3]


def test_it_says_what_is_switched_off_and_when_there_is_nothing_to_gain():
    text = str(dh.explain(pipeline(), reorder=False, cache=False))
    assert "Nothing to gain" in text and "reorder: switched off" in text
    assert "Nothing to gain" in str(dh.explain(da.ones(4).sum()))
    with pytest.raises(TypeError, match="got ndarray"):
        dh.explain(np.ones(4))


def test_the_picture_is_well_formed_and_users_names_stay_text():
    def marked_up(x):
        return x

    marked_up.__name__ = "<script>&"
    page = dh.explain(chain(1, expensive, marked_up, abs))._repr_html_()
    assert "<script>" not in page
    picture = ElementTree.fromstring(re.search("<svg.*</svg>", page, re.DOTALL)[0])
    words = [each.text for each in picture.iter("{http://www.w3.org/2000/svg}text")]
    assert (words.count("<script>&"), words.count("cached")) == (2, 1)


def test_it_lists_the_files_that_a_run_read(tmp_path):
    (tmp_path / "mask").write_text("cat")
    load = dh.step(lambda folder: (folder / "MASK".lower()).read_text(), cache=True)
    bag = db.from_sequence([tmp_path]).map(load)
    dh.optimize(bag)[0].compute()
    assert f"Files tracked:\n  {tmp_path}/mask" in str(dh.explain(bag))
    (tmp_path / "mask").write_text("dog")
    assert dh.explain(bag).entries == (1, 0)


def test_it_sees_a_streams_entries_until_the_step_is_edited(tmp_path):
    (tmp_path / "n").write_text("1")
    settings = {"gain": 1}
    load = dh.step(lambda n: settings["gain"] * len((tmp_path / "n").read_text()), cache=True)
    bag = db.range(96, npartitions=1).map(load)
    list(loader := dh.stream(bag, 32))
    assert dh.explain(loader).entries == (3, 3)
    explanation = dh.explain(bag)
    assert (explanation.entries, explanation.files) == ((3, 3), (str(tmp_path / "n"),))
    assert "Entries that dh.stream stored: 3, of which this node holds 3." in str(explanation)
    settings["gain"] = 2
    assert dh.explain(bag).stream_entries == (0, 0)


def test_like_chains_are_shown_once():
    bags = [db.range(4 + n, npartitions=2).map(dh.step(abs, cache=True)) for n in range(3)]
    assert len(dh.explain(*bags).chains) == 1
    assert dh.explain(*bags).chains[0].title.endswith("6 partitions in 3 like chains")


def test_it_advises_declaring_only_what_can_be_declared():
    stored = da.store(da.ones(4, chunks=2), np.zeros(4), compute=False, return_stored=True)
    text = str(dh.explain(stored.map_blocks(expensive, meta=np.empty(0))))
    assert "an operation of Dask's that may have side effects" in text
    assert "not declared" not in text
    assert "give it a list" in str(dh.explain(chain((n for n in [1]), dh.step(sum), expensive)))
    wrapped = (
        da.ones(1000).map_blocks(smooth, meta=np.empty(0))[:10].map_blocks(crop, meta=np.empty(0))
    )
    assert "not declared movable" not in str(dh.explain(wrapped))


def test_a_larger_budget_measures_what_a_smaller_one_could_not(calls):
    slow = chain(1, *[dh.step(lambda x: called("slow", 40) or x, movable=True)] * 2)
    for budget, runs in (("0s", 0), ("30s", 1), ("30s", 1)):
        with dask.config.set({"hybrid.optimizer.profile-budget": budget}):
            text = str(dh.explain(slow))
        assert ("the profile budget ran out" in text, calls["slow"]) == (True, runs)
        assert runs or "raise hybrid.optimizer.profile-budget" in text
    with dask.config.set({"hybrid.optimizer.profile-budget": "90s"}):
        assert "not measured" not in str(dh.explain(slow))


def test_it_shows_the_array_rewrites_and_what_stopped_them(calls):
    x = da.ones((400, 400), chunks=100)
    own = x.map_blocks(undeclared, meta=x._meta)
    masked = da.ma.masked_greater(x, 2) + 1
    plan = dh.explain(np.exp(own * 2)[:, :10].sum(), (x[1:] - x[:-1]).max(), masked)
    said = {(reason.topic, reason.made): reason.text for reason in plan.reasons}
    assert said["tile", True].endswith("one pass over each chunk")
    assert said["select", True] == "exp: 31.25 kiB are computed, and not 312.50 kiB"
    assert said["select", False] == "undeclared can only make whole chunks"
    assert said["merge", False].startswith("undeclared: one task for each chunk")
    assert "MaskedArray" in said["arrays", False]
    assert plan.changed and plan.tasks[1] < plan.tasks[0]
    assert "dh.install()" in str(plan) and "dh.install()" in plan._repr_html_()
