"""Trying a planned order on the sample, to see that it gives results of the same form."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np

from dask_hybrid.functions.step import Seeded
from dask_hybrid.optimizer.pipeline.ops import Op
from dask_hybrid.optimizer.pipeline.values import flaws_in, form_of


def try_order(
    ops: Sequence[Op], order: Sequence[int], samples: Sequence[tuple[Any, Any]], budget: float = 1.0
) -> str | None:
    """What is wrong with running `ops` in `order` instead of as written, or None.

    Values may differ. It must not raise, bring in NaN or infinity, or change the type, the shape
    or the dtype. `samples` are those of a `Measurement`. The first is always tried, and the
    others within `budget` seconds.
    """
    began = perf_counter()
    by_element = all(op.kind != "block" for op in ops)
    forms: tuple[list[Any], list[Any]] = [], []
    flaws = np.zeros((2, 2))
    for number, (sample, expected) in enumerate(samples):
        if number and perf_counter() - began > budget:
            break
        value = copy.deepcopy(sample)
        for index in order:
            try:
                with Seeded(0, number, index), np.errstate(all="ignore"):
                    value = ops[index].apply(value)
            except Exception as error:
                return f"{ops[index].name} raised {type(error).__name__}: {error}"
        results = (expected, value) if by_element else ([expected], [value])
        for side, values in enumerate(results):
            forms[side].extend(map(form_of, values[:1]))
            flaws[side] += flaws_in(values)
        if all(results) and (change := _change(forms[0][-1], forms[1][-1])):
            return change
    if all(forms) and not set(forms[0]) & set(forms[1]):
        # The filters let no element through in both orders, and shapes may vary by element.
        (kind, _, dtype), (new_kind, _, new_dtype) = forms[0][0], forms[1][0]
        if change := _change((kind, None, dtype), (new_kind, None, new_dtype)):
            return change
    for name, before, after in zip(("NaN", "infinity"), *flaws, strict=True):
        if after > before:
            return f"it brings in {name}"
    return None


def _change(before: Sequence[Any], after: Sequence[Any]) -> str | None:
    for aspect, old, new in zip(("type", "shape", "dtype"), before, after, strict=True):
        if old != new:
            return f"it changes the result's {aspect} from {old} to {new}"
    return None
