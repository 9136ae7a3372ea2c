import sys
from pathlib import Path

# asv loads this package without putting it on the path, which worker processes inherit.
sys.path.append(str(Path(__file__).parent.parent))
