"""DASK_HYBRID_BENCH=quick shrinks every benchmark: it shows that they run, not how fast."""

import os

QUICK = os.environ.get("DASK_HYBRID_BENCH") == "quick"
