"""A sample's failure, in a form that can travel from a stage to the consumer."""

from __future__ import annotations

import reprlib
import sys
import traceback
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import cloudpickle

from dask_hybrid.core.hashing.errors import redact

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 10_000  # A URL that is cut could not be redacted.


@dataclass(frozen=True)
class Failure:
    sample_id: int | None  # None: a whole partition
    message: str
    trace: str
    error_class: bytes | None  # pickled apart since the consumer may lack it

    @classmethod
    def of(cls, error: Exception, sample_id: int | None, step: str, subject: str) -> Failure:
        """Describe `error`, or raise it again if it is the worker's trouble, not the sample's."""
        reschedule = getattr(sys.modules.get("distributed.exceptions"), "Reschedule", ())
        if isinstance(error, reschedule):
            raise error
        error_class = None
        with suppress(Exception):
            error_class = cloudpickle.dumps(type(error))
        message = f"{step} failed on {subject}: {type(error).__name__}: {error}"
        trace = "".join(traceback.format_exception(error))
        return cls(sample_id, redact(message), redact(trace), error_class)

    def exception(self) -> Exception:
        """One of the original class, if that can carry the message."""
        error: Exception = RuntimeError(self.message)
        with suppress(Exception):
            same = cloudpickle.loads(self.error_class)(_Unquoted(self.message))
            # A generator would take these for its end.
            ends = isinstance(same, StopIteration | StopAsyncIteration)
            if self.message in str(same) and not ends:
                error = same
        error.add_note(f'Pass on_error="skip" to go on without it. In the step:\n{self.trace}')
        return error


class _Unquoted(str):
    """KeyError shows the repr of its argument."""

    __repr__ = str.__str__


def describe_element(value: Any) -> str:
    """A source element in a few words, if it is of a kind that tells which sample it is."""
    if hasattr(value, "shape"):
        return ""
    return f" ({redact(_BRIEF.repr(value))[:300]})"
