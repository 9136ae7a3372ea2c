"""A sample's failure, in a form that can travel to the consumer."""

from __future__ import annotations

import reprlib
import sys
import traceback
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import cloudpickle

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 200


@dataclass(frozen=True)
class Failure:
    code: int | None  # None: a whole partition
    message: str
    trace: str
    kind: bytes | None  # the exception's class, pickled apart since the consumer may lack it

    @classmethod
    def of(cls, error: Exception, code: int | None, step: str, subject: str) -> Failure:
        """Describe `error`, or raise it again if it is the worker's trouble, not the sample's."""
        reschedule = getattr(sys.modules.get("distributed.exceptions"), "Reschedule", ())
        if isinstance(error, reschedule):
            raise error
        kind = None
        with suppress(Exception):
            kind = cloudpickle.dumps(type(error))
        message = f"{step} failed on {subject}: {type(error).__name__}: {error}"
        return cls(code, message, "".join(traceback.format_exception(error)), kind)

    def exception(self) -> Exception:
        """One of the original class, if that can carry the message."""
        error: Exception = RuntimeError(self.message)
        with suppress(Exception):
            same = cloudpickle.loads(self.kind)(_Plain(self.message))
            # A generator would take these for its end.
            ends = isinstance(same, StopIteration | StopAsyncIteration)
            if self.message in str(same) and not ends:
                error = same
        error.add_note(f'Pass on_error="skip" to go on without it. In the step:\n{self.trace}')
        return error


class _Plain(str):
    """KeyError shows the repr of its argument."""

    __repr__ = str.__str__


def glimpse(value: Any) -> str:
    """A source element in a few words, if it is of a kind that tells which sample it is."""
    if hasattr(value, "shape"):
        return ""
    return f" ({_BRIEF.repr(value)[:300]})"
