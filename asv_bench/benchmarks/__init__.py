import sys
from pathlib import Path

# asv puts neither this package nor `simulation` on the path, which worker processes inherit.
sys.path += [str(folder) for folder in Path(__file__).resolve().parents[1:3]]
