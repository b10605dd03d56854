"""From summed gradients to new weights: unscale, one finite check, clip, update, average.

It is one XLA function with no branch: a step that overflowed writes back what it read.
"""

from lm.config import Config
from lm.model.network import within
from lm.model.ops import Weights, f32
from lm.model.weights import is_bias
from lm.optim import lazy, loss_scale, rules
from lm.runtime import tf
from lm.training.state import TrainState


def _average_decay(
    config: Config, old: Weights, triggered: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """The old average's share in the new one, and the number of weights averaged by then."""
    count = old["count/averaged"]
    if config.averaging.kind == "moving":  # Short at first, so as to forget the first weights.
        return tf.minimum(config.averaging.decay, f32(count + 1) / f32(count + 10)), count + 1
    return f32(count) / f32(count + 1), count + tf.cast(triggered, tf.int64)


def update(
    config: Config,
    state: TrainState,
    rows: Weights,
    gradients: Weights,
    loss: tf.Tensor,
    rate: tf.Tensor,
    averaging: tf.Tensor,
) -> dict[str, tf.Tensor]:
    """Assigns the whole variables, and returns new values for `rows`."""
    settings = config.optimizer
    whole = [k for k in state.variables if k not in state.by_row and not k.startswith("carried/")]
    old = {key: state.variables[key].read_value() for key in whole} | dict(rows)
    scaler = within(old, "scaler")

    unscale = settings.gradient_scale / loss_scale.current(config, scaler)
    gradients = {
        name: rules.with_l2(settings, name, f32(gradient) * unscale, old[f"weights/{name}"])
        for name, gradient in gradients.items()
    }
    norm = tf.sqrt(sum(tf.reduce_sum(gradient * gradient) for gradient in gradients.values()))
    finite = tf.math.is_finite(norm + loss)
    clip = tf.minimum(1.0, config.max_grad_norm / norm) if config.max_grad_norm else 1.0

    count = old["count/updates"] + 1
    shrink = 1 - rate * rules.weight_decay(settings)
    kept, averaged = _average_decay(config, old, averaging)
    new = {
        "count/updates": count,
        "count/averaged": averaged,
        "log/grad_norm": tf.cast(norm, tf.float64),
    }
    for name, gradient in gradients.items():
        weight = old[f"weights/{name}"]
        gradient = rules.with_larc(settings.larc, gradient * clip, weight, rate)
        slots = {slot: old[f"{slot}/{name}"] for slot in rules.slot_names(settings, name)}
        direction, slots = rules.direction(settings, name, gradient, slots, f32(count))
        weight = (weight if is_bias(name) else weight * shrink) - rate * direction
        new |= {f"{kind}/{name}": value for kind, value in {"weights": weight, **slots}.items()}
        if f"average/{name}" in old:
            new[f"average/{name}"] = kept * old[f"average/{name}"] + (1 - kept) * weight
    if state.lazy:
        new["clock"] = lazy.tick(old["clock"], shrink, kept)
    new = {key: tf.where(finite, value, old[key]) for key, value in new.items()}

    skipped, counted = tf.cast(~finite, tf.int64), tf.math.is_finite(loss)
    new |= {
        f"scaler/{k}": v for k, v in loss_scale.advance(config, scaler, gradients, finite).items()
    }
    new["count/skipped"] = old["count/skipped"] + skipped
    new["count/skipped_in_a_row"] = (old["count/skipped_in_a_row"] + 1) * skipped
    new["log/loss_sum"] = old["log/loss_sum"] + tf.cast(tf.where(counted, loss, 0.0), tf.float64)
    new["log/steps"] = old["log/steps"] + tf.cast(counted, tf.float64)
    if state.lazy:
        new["stamps"] = tf.zeros_like(rows["stamps"]) + new["clock"]
    for key, value in new.items():
        if key not in rows:
            state.variables[key].assign(value)
    return {key: value for key, value in new.items() if key in rows}
