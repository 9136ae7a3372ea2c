"""Becomes the stand-in for CuPy. STANDIN_GPU may hold its `Device`'s arguments, as JSON."""

import json
import os

from simulation.standins import cupy_standin

cupy_standin.install(**json.loads(os.environ.get("STANDIN_GPU", "{}")))
