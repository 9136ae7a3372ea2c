"""A folder of small JSON records. Learned durations and profiles are each kept in one.

Each record is a file that is replaced atomically, so damage, or two processes writing at once,
costs at most one record's latest change.
"""

from __future__ import annotations

import json
import os
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_DAMAGE = (OSError, ValueError, TypeError, KeyError, AttributeError, OverflowError)


@dataclass(frozen=True)
class RecordFolder(Generic[T]):
    """Records by name, which is 32 hexadecimal digits.

    Parameters
    ----------
    version
        Written into each record. One of another version counts as absent, and one of a later
        version is never replaced.
    decode
        Makes a value of a record's fields. If it raises, the record counts as absent.
    most
        Beyond this many, the oldest are deleted.
    """

    path: Path
    version: int
    decode: Callable[[dict[str, Any]], T]
    most: int

    def get(self, name: str) -> T | None:
        with suppress(*_DAMAGE):
            if (fields := self._fields(name))["version"] == self.version:
                return self.decode(fields)
        return None

    def values(self) -> list[T]:
        """All that are readable, oldest first."""
        found = (self.get(file.stem) for file in self._by_age()[-self.most :])
        return [each for each in found if each is not None]

    def put(self, records: Mapping[str, Mapping[str, Any]]) -> None:
        """Write these fields under these names. Raises OSError if the folder cannot be written."""
        self.path.mkdir(parents=True, exist_ok=True)
        for name, fields in records.items():
            with suppress(*_DAMAGE):
                if self._fields(name)["version"] > self.version:
                    continue
            handle, draft = tempfile.mkstemp(".tmp", dir=self.path)
            try:
                with open(handle, "w") as file:
                    file.write(json.dumps({"version": self.version, **fields}))
                os.replace(draft, self.path / f"{name}.json")
            finally:
                Path(draft).unlink(missing_ok=True)
        if len(os.listdir(self.path)) > self.most:
            # A tenth more than it must, so that the next writes need not sort the folder again.
            for old in self._by_age()[: -self.most * 9 // 10]:
                old.unlink(missing_ok=True)

    def clear(self) -> int:
        """Delete the records, and nothing else; how many there were."""
        files = self._by_age()
        for file in [*files, *self.path.glob("tmp*.tmp")]:
            file.unlink(missing_ok=True)
        return len(files)

    def _fields(self, name: str) -> dict[str, Any]:
        return json.loads((self.path / f"{name}.json").read_bytes())

    def _by_age(self) -> list[Path]:
        ages = {}
        with suppress(OSError):
            for file in self.path.glob("[0-9a-f]" * 32 + ".json"):
                with suppress(OSError):  # Another process may be deleting it.
                    ages[file] = file.stat().st_mtime
        return sorted(ages, key=ages.__getitem__)
