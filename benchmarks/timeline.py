"""Reading what null GPUs record: their timeline, and their counts."""

from typing import NamedTuple


class Call(NamedTuple):
    kind: str
    """forward, backward or all_reduce"""
    start: float
    end: float


def steps_of(path, device):
    """One device's calls by their starts, in ms. A forward call after an all-reduce begins a step."""
    lines = map(str.split, path.read_text().splitlines())
    calls = [Call(x[1], float(x[3]), float(x[4])) for x in lines if int(x[0]) == device]
    steps = [[]]
    for call in sorted(calls, key=lambda call: call.start):
        if call.kind == "forward" and any(x.kind == "all_reduce" for x in steps[-1]):
            steps.append([])
        steps[-1].append(call)
    return steps


def our_copies(counts):
    """To a device, in training. TensorFlow's cuDNN op makes one of its own, of the rows' lengths and
    on the compute stream, for each forward call and each pair of backward calls."""
    return counts["to_device"] - counts["rnn_calls"] * 2 / 3
