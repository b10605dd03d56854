"""An average of the weights: a moving one, or averaged SGD's plain mean once that has begun."""

from lm.config.groups import Averaging
from lm.model.ops import f32
from lm.model.types import Scalar
from lm.runtime import tf


def next_share(settings: Averaging, count: Scalar, begun: Scalar) -> tuple[Scalar, Scalar]:
    """With `count` weights averaged so far: the old average's share in the next, and the new count."""
    if settings.kind == "moving":  # Short at first, so as to forget the first weights.
        return tf.minimum(settings.decay, f32(count + 1) / f32(count + 10)), count + 1
    return f32(count) / f32(count + 1), count + tf.cast(begun, tf.int64)
