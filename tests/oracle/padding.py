"""What varies in size, padded to one size for the whole run."""

import numpy as np

from lm.util.tensors import round_up

SURVEYED_STEPS = 48


def size_for(sizes):
    return round_up(max(1, *map(int, sizes), int(np.mean(sizes) + 5 * np.std(sizes))), 8)


def padded(rows, room, filler):
    while room < max(map(len, rows)):
        room = round_up(room + room // 4 + 1, 8)
    result = np.full((len(rows), room), filler)
    for target, row in zip(result, rows, strict=True):
        target[: len(row)] = row
    return result


def in_band(ids, cluster):
    return (ids >= cluster.start) & (ids < cluster.stop)


def cluster_members(targets, cluster, room):
    """One entry of `Part.clusters`, for targets `[parts, T, B]`."""
    return padded(
        [np.flatnonzero(each) for each in in_band(targets, cluster)], room, targets[0].size
    )
