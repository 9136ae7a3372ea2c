"""Digests that change whenever a result could, and that outlive the process.

A fingerprint is taken in two stages. `walker` reduces objects to a digest and collects the
strings that they mention; `discovery` finds which of those name files, and their versions.
See docs/result-cache.md for what is covered and what is refused.
"""

from dask_hybrid.resultcache.fingerprint.fingerprinter import Fingerprinter, fingerprint
from dask_hybrid.resultcache.fingerprint.inputs import Input, revalidate
from dask_hybrid.resultcache.fingerprint.record import Fingerprint
from dask_hybrid.resultcache.fingerprint.refusal import Unfingerprintable

__all__ = [
    "Fingerprint",
    "Fingerprinter",
    "Input",
    "Unfingerprintable",
    "fingerprint",
    "revalidate",
]
