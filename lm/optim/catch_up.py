"""Weight decay and averaging for the words that a step does not touch: they catch up later, exactly.

While a word gets no gradient, each step does  w <- f w  and  average <- d average + (1 - d) w.
A clock keeps three float64 numbers: the sums of log f and log d, and R, the average that a word
would have had from the start, as a multiple of its weight. A word is stamped with the clock when it
is written, and the two readings give its present values in closed form.
"""

from collections.abc import Mapping
from typing import NamedTuple

from lm.model.ops import compiled, f32
from lm.model.types import Params, Scalar, Tensor
from lm.runtime import tf
from lm.spec.params import Param

START = (0.0, 0.0, 1.0)


class Clock(NamedTuple):
    now: Tensor
    """[3]"""
    stamps: Tensor
    """[words, 3]"""


def tick(now: Tensor, f: Scalar, d: Scalar) -> Tensor:
    f, d = (tf.maximum(tf.cast(x, tf.float64), 1e-30) for x in (f, d))
    return tf.stack([now[0] + tf.math.log(f), now[1] + tf.math.log(d), d * now[2] / f + 1 - d])


@compiled
def caught_up(
    described: Mapping[str, Param], params: Params, average: Params, clock: Clock
) -> tuple[Params, Params]:
    """The present `params` and `average` of the words that `clock.stamps` belong to."""
    now, stamps = clock
    decayed, kept = tf.exp(now[0] - stamps[:, 0]), tf.exp(now[1] - stamps[:, 1])
    added = decayed * now[2] - kept * stamps[:, 2]
    new_params, new_average = Params({}), Params({})
    for name, weight in params.items():
        if described[name].is_matrix:
            new_params[name] = weight * f32(decayed)[:, None]
            old_share, new_share = f32(kept)[:, None], f32(added)[:, None]
        else:
            old_share, new_share = f32(kept), f32(1 - kept)
        if name in average:
            new_average[name] = old_share * average[name] + new_share * weight
    return new_params, new_average
