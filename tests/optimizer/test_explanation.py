import re
from xml.etree import ElementTree

import dask.array as da
import dask.bag as db
import numpy as np
import pytest

import dask_hybrid as dh
from tests.optimizer.steps import chain, crop, expensive, smooth, tasks_of, undeclared

pytestmark = pytest.mark.usefixtures("calls")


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
