"""Strict stand-ins for CuPy, cuDF and PyTorch's CUDA tensors, which compute on the host.

They share one `device`, which counts and charges for copies and kernels. With the folder `path` on
PYTHONPATH, ``import cupy`` gives the stand-in in every process.
"""

from pathlib import Path

PATH = Path(__file__).with_name("path")
