"""A CTC model's output, however it is scaled, rounded or padded, as probabilities."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lm.errors import UserError

Frames = NDArray[Any]
"""`[frames, columns]`, in the precision that it came in."""
SLACK = 0.01
"""How far outside 0 to 1 low precision may leave a probability."""
FORM = "log_probs must be an array of [frames, labels] numbers, or a list of such arrays"


def utterances_of(log_probs: Any, lengths: Any) -> tuple[list[Frames], bool]:
    """Each utterance, cut to its length, and whether `log_probs` was a single one."""
    dimensions = getattr(log_probs, "ndim", 0)
    if not (dimensions or isinstance(log_probs, Sequence)):
        raise UserError(f"{FORM}, and is of type {type(log_probs).__name__}.")
    is_one = dimensions == 2 or (
        len(log_probs) > 0 and _numbers(next(iter(log_probs)), FORM).ndim < 2
    )
    utterances = [_numbers(x, FORM) for x in ([log_probs] if is_one else log_probs)]
    for each in utterances:
        if each.ndim != 2 or each.shape[1] != utterances[0].shape[1]:
            raise UserError(f"{FORM} with the same labels. One has the shape {list(each.shape)}.")
    if lengths is None:
        return utterances, is_one
    form = f"lengths must be a whole number of frames for each of the {len(utterances)} utterances"
    counts = np.atleast_1d(_numbers(lengths, form))
    # Some toolkits' lengths are shares of the longest, so 1.0 cannot be taken for one frame.
    if counts.shape != (len(utterances),) or (counts.size and counts.dtype.kind not in "iu"):
        raise UserError(f"{form}, and is {list(counts.shape)} of {counts.dtype}.")
    for each, count in zip(utterances, counts, strict=True):
        if not 0 <= count <= len(each):
            raise UserError(
                f"lengths has {count} for an utterance of {len(each)} frames. Count the frames of "
                "the recogniser's output, and not those of its input."
            )
    return [each[:count] for each, count in zip(utterances, counts, strict=True)], is_one


def _numbers(values: Any, form: str) -> NDArray[Any]:
    if hasattr(values, "detach"):  # NumPy cannot read PyTorch's bfloat16, gradients or GPU memory.
        values = (values.double() if values.is_floating_point() else values).detach().cpu()
    try:
        array = np.asarray(values)
    except (TypeError, ValueError) as error:
        raise UserError(f"{form}: {error}") from error
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise UserError(f"{form}, and holds values of type {array.dtype}.")
    return array


def probabilities(frames: Frames) -> NDArray[np.float64]:
    """Without padding: the frames that have one value in every column."""
    x = np.asarray(frames, np.float64)
    peaks = x.max(1)
    if not (peaks < np.inf).all():
        raise UserError(
            "log_probs has a frame with NaN or infinity. If that is padding, give lengths=."
        )
    x = x[peaks > x.min(1)]
    if x.min(initial=0) < -SLACK or x.max(initial=0) > 1 + SLACK:
        x -= x.max(1, keepdims=True)
        np.exp(x, out=x)
    else:
        np.maximum(x, 0, out=x)
        # Rounding at most doubles a value.
        if not ((sums := x.sum(1)) <= 2).all() or not sums.all():
            raise UserError(
                "log_probs lie between 0 and 1, as probabilities do, but a frame's sum is far from "
                "1. Give the recogniser's logits, or their softmax over the labels."
            )
    x /= x.sum(1, keepdims=True)
    return x
