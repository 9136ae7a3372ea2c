"""The stand-in for CuPy installs this package too."""

import cupy  # noqa: F401
