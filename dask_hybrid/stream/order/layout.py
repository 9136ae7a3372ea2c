"""The choices that fix the order of one epoch. A state holds them, so that resuming keeps them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

#: How an epoch is shuffled.
#:
#: ``"none"``: not at all.
#: ``"elements"``: the source's elements are dealt to the pieces anew, so no buffer is needed.
#: ``"groups"``: as many pieces as the buffer holds are shuffled together.
#: ``"dealt"``: the same, of pieces to which the samples were dealt at random once.
Shuffle = Literal["none", "elements", "groups", "dealt"]

VERSION = 3  # of the states that are written
FEWEST_PIECES = 4  # in a group, whatever the buffer holds
# Pieces that were dealt at random are mixed already. A wider group would only delay its batches.
_MOST_DEALT_PIECES = 32
_KEY_BYTES = 8


@dataclass(frozen=True)
class Layout:
    """
    Attributes
    ----------
    version
        That of the state with which the epoch began.
    piece_size
        The most elements in a piece, where the source's elements are at hand.
    buffer_bytes
        About the most that a group holds.
    sample_bytes
        If set, groups are formed by this size of a sample and not by the true sizes, so that one
        rank can work out the groups of another.
    """

    version: int
    shuffle: Shuffle
    piece_size: int
    buffer_bytes: int = 0
    sample_bytes: int | None = None

    @property
    def has_groups(self) -> bool:
        return self.shuffle in ("groups", "dealt")

    def assumed_bytes(self, samples: int) -> int:
        return samples * ((self.sample_bytes or 0) + _KEY_BYTES)

    def group_size(self, first: int, total: int, split_bytes: float) -> int:
        """How many splits of this mean size to group, from the `first` of a rank's `total` on."""
        if not self.has_groups or first >= total:
            return 1
        most = max(FEWEST_PIECES, int(self.buffer_bytes / max(split_bytes, 1)))
        if self.shuffle == "dealt":  # Small groups come first, so that training starts soon.
            most = min(most, first + FEWEST_PIECES, _MOST_DEALT_PIECES)
        # Groups of one size, since a small last one would be mixed badly.
        groups = -(-(total - first) // most)
        return -(-(total - first) // groups)
