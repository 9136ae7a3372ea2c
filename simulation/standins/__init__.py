"""Stand-ins for what a software CUDA device lacks: a GPU's timing, PyTorch's tensors, and cuDF.

They share one `device`, which counts and charges for copies and kernels. With the folder `path` on
PYTHONPATH, ``import cupy`` gives the stand-in in every process.
"""

from pathlib import Path

PATH = Path(__file__).with_name("path")
