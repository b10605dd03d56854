"""XLA compiles each shape anew, so what varies in size is padded to one size for the whole run."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from lm.spec.layout import Band, round_up

MARGIN = 5
"""Standard deviations above the mean size."""


def room_for(sizes: Sequence[int]) -> int:
    """Enough for nearly any size that comes about as these did."""
    return round_up(max(1, *sizes, int(np.mean(sizes) + MARGIN * np.std(sizes))), 8)


def padded(rows: Sequence[NDArray[np.int64]], room: int, filler: int) -> NDArray[np.int64]:
    """`[rows, room]`. For the rare row that is longer, the room grows by quarters."""
    while room < max(map(len, rows)):
        room = round_up(room + room // 4 + 1, 8)
    result = np.full((len(rows), room), filler)
    for target, row in zip(result, rows, strict=True):
        target[: len(row)] = row
    return result


def in_band(ids: NDArray[np.int64], band: Band) -> NDArray[np.bool_]:
    return (ids >= band.start) & (ids < band.stop)


def cluster_members(targets: NDArray[np.int64], band: Band, room: int) -> NDArray[np.int64]:
    """One entry of `Part.clusters`, for targets `[parts, T, B]`."""
    return padded([np.flatnonzero(each) for each in in_band(targets, band)], room, targets[0].size)
