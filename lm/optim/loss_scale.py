"""Loss scaling for float16, as a pure function on a few scalars that stay on the device."""

import math

from lm.config import Config
from lm.model.ops import Weights
from lm.runtime import tf


def in_use(config: Config) -> bool:
    return config.dtype == "mixed" or config.cluster.wire_dtype == "float16"


def _policy(config: Config) -> str | float:
    return config.loss_scaling if in_use(config) else 1.0


def initial(config: Config) -> dict[str, float]:
    """`ceiling` falls on overflow and grows after clean steps. Backoff's scale is the ceiling;
    LogMax's stays under it, because an overflow inside the model does not show in its statistics."""
    settings = config.loss_scale
    first = min(max(settings.initial, settings.minimum), settings.maximum)
    ceiling = settings.maximum if config.loss_scaling == "LogMax" else first
    statistics = dict.fromkeys(["clean", "count", "mean", "slow_mean", "slow_square"], 0.0)
    return {"scale": first, "ceiling": ceiling, **statistics}


def current(config: Config, state: Weights) -> tf.Tensor:
    policy = _policy(config)
    return state["scale"] if isinstance(policy, str) else tf.constant(policy, tf.float32)


def _log_max(config: Config, state: Weights, gradients: Weights) -> tuple[tf.Tensor, Weights]:
    """Model log2 of the largest gradient as normal, and keep its upper tail in range."""
    settings = config.loss_scale
    largest = tf.reduce_max([tf.reduce_max(tf.abs(g)) for g in gradients.values()])
    x, count = tf.math.log(tf.maximum(largest, 1e-30)) / math.log(2), state["count"] + 1
    new, unbiased = {"count": count}, {}
    for name, beta, value in [
        ("mean", settings.beta1, x),
        ("slow_mean", settings.beta2, x),
        ("slow_square", settings.beta2, x * x),
    ]:
        new[name] = beta * state[name] + (1 - beta) * value
        unbiased[name] = new[name] / (1 - beta**count)
    deviation = tf.sqrt(tf.maximum(unbiased["slow_square"] - unbiased["slow_mean"] ** 2, 0))
    return 2 ** tf.floor(settings.log_max - unbiased["mean"] - settings.deviations * deviation), new


def advance(config: Config, state: Weights, gradients: Weights, finite: tf.Tensor) -> Weights:
    """The state after a step with these unscaled gradients."""
    settings, policy = config.loss_scale, _policy(config)
    if not isinstance(policy, str):
        return state
    clean = tf.where(finite, state["clean"] + 1, 0.0)
    grows = clean >= settings.window
    ceiling = state["ceiling"] * tf.where(grows, settings.factor, 1.0)
    ceiling = tf.where(finite, ceiling, state["scale"] / settings.factor)
    ceiling = tf.clip_by_value(ceiling, settings.minimum, settings.maximum)
    new = {**state, "clean": tf.where(grows, 0.0, clean), "ceiling": ceiling, "scale": ceiling}
    if policy == "LogMax":
        target, statistics = _log_max(config, state, gradients)
        new |= {name: tf.where(finite, value, state[name]) for name, value in statistics.items()}
        new["scale"] = tf.where(
            finite, tf.clip_by_value(target, settings.minimum, ceiling), ceiling
        )
    return new
