"""A quick digest of the settings that code runs with, to tell whether the user has changed one.

A full digest also changes when a step counts its calls or fills a table of its own, and it may
take long. This one leaves out what the code itself assigns to and the insides of libraries'
objects, and it samples long containers. So it must never name a result.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable
from itertools import islice
from typing import Any

from dask_hybrid.core.hashing import arrays, distributions, objects
from dask_hybrid.core.hashing.errors import UnhashableError
from dask_hybrid.core.hashing.hasher import Hasher, Inline, Rule

_SAMPLE = 200  # items of a container or an array


def settings_digest(
    values: Iterable[Any], assigned: Collection[str], rule_for: Callable[[type], Rule | Inline]
) -> bytes | None:
    """The digest of `values`, without the globals and attributes named in `assigned`."""
    hasher = _SamplingHasher(lambda cls: _QUICKER.get(rule := rule_for(cls), rule))
    hasher.skipped = assigned
    try:
        return hasher.hash(*values).digest
    except UnhashableError:
        return None


class _SamplingHasher(Hasher):
    def add_at_once(self, items: Collection[Any]) -> bool:
        if len(items) > _SAMPLE:
            self.add(list(islice(items, _SAMPLE)))
            return True
        return super().add_at_once(items)


def _add_attributes(hasher: Hasher, value: Any) -> None:
    hasher.add(type(value))
    library = distributions.version(type(value).__module__)
    if isinstance(value, dict):
        objects.add_mapping(hasher, value)
    elif isinstance(value, list | tuple):
        objects.add_sequence(hasher, value)
    elif dataclasses.is_dataclass(value) or library in (None, distributions.PYTHON):
        for name, attribute in objects.attributes_of(value).items():
            if name not in hasher.skipped and not (library and name.startswith("_")):
                hasher.add((name, attribute))


def _add_sample_of_array(hasher: Hasher, array: Any) -> None:
    hasher.add((array.shape, array.flat[:: array.size // _SAMPLE + 1].tolist()))


_QUICKER: dict[Any, Rule] = {
    objects.add_object: _add_attributes,
    objects.add_generator: objects.add_kind,
    arrays.add_random_state: objects.add_kind,
    arrays.add_ndarray: _add_sample_of_array,
    arrays.add_tensor: objects.add_kind,
    arrays.add_arrow_array: objects.add_kind,
}
