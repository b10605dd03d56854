"""Weight decay and averaging for rows that a step does not touch: they catch up later, exactly.

While a row gets no gradient, each step does  w <- f w  and  average <- d average + (1 - d) w.
A clock keeps three float64 numbers: the sums of log f and log d, and R, the average that a row
would have had from the start, as a multiple of its weight. A row is stamped with the clock when it
is written, and the two readings give its present values in closed form.
"""

from lm.model.ops import Weights, compiled, f32
from lm.model.weights import is_bias
from lm.runtime import tf

START = (0.0, 0.0, 1.0)


def tick(clock: tf.Tensor, f: tf.Tensor, d: tf.Tensor) -> tf.Tensor:
    f, d = (tf.maximum(tf.cast(x, tf.float64), 1e-30) for x in (f, d))
    return tf.stack(
        [clock[0] + tf.math.log(f), clock[1] + tf.math.log(d), d * clock[2] / f + 1 - d]
    )


@compiled
def caught_up(rows: Weights, clock: tf.Tensor, trained: tuple[str, ...]) -> dict[str, tf.Tensor]:
    """`rows` holds `stamps` `[rows, 3]`, and rows of `weights/...` and `average/...`."""
    stamps = rows["stamps"]
    decayed, kept = tf.exp(clock[0] - stamps[:, 0]), tf.exp(clock[1] - stamps[:, 1])
    added = decayed * clock[2] - kept * stamps[:, 2]
    new = dict(rows)
    for key, weight in rows.items():
        kind, _, name = key.partition("/")
        if kind != "weights" or name not in trained:
            continue
        if is_bias(name):
            factor, old_share, new_share = 1.0, f32(kept), f32(1 - kept)
        else:
            factor, old_share, new_share = (f32(x)[:, None] for x in (decayed, kept, added))
        new[key] = weight * factor
        if f"average/{name}" in rows:
            new[f"average/{name}"] = old_share * rows[f"average/{name}"] + new_share * weight
    return new
