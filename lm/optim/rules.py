"""Update rules, as pure functions. They serve a whole variable and a block of rows alike."""

import re

from lm.config.groups import Larc, Optimizer
from lm.model.ops import Weights
from lm.model.weights import is_bias
from lm.runtime import tf

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEPS = 5


def _rule(settings: Optimizer, name: str) -> str:
    if (
        settings.kind == "muon"
        and name.startswith("layer")
        and name.endswith(("kernel", "recurrent"))
    ):
        return "muon"
    return "adam" if settings.kind in ("adamw", "muon") else settings.kind


def slot_names(settings: Optimizer, name: str) -> list[str]:
    """Every slot starts at zero."""
    rule = _rule(settings, name)
    has_mean = rule in ("adam", "muon") or (rule != "adagrad" and settings.momentum > 0)
    return ["mean"] * has_mean + ["square"] * (rule not in ("sgd", "muon"))


def weight_decay(settings: Optimizer) -> float:
    if settings.weight_decay is None:
        return 0.01 if settings.kind == "adamw" else 0.0
    return settings.weight_decay


def with_l2(settings: Optimizer, name: str, gradient: tf.Tensor, weight: tf.Tensor) -> tf.Tensor:
    applies = settings.l2 and not is_bias(name) and re.match(settings.l2_variables, name)
    return gradient + settings.l2 * weight if applies else gradient


def with_larc(larc: Larc, gradient: tf.Tensor, weight: tf.Tensor, rate: tf.Tensor) -> tf.Tensor:
    """Layer-wise adaptive rate control (You et al. 2017)."""
    if larc.eta is None:
        return gradient
    trust = larc.eta * tf.norm(weight) / (tf.norm(gradient) + larc.epsilon)
    if larc.mode == "clip":
        trust = tf.minimum(tf.math.divide_no_nan(trust, rate), 1.0)
    return gradient * tf.maximum(trust, larc.min_update)


def orthogonalised(matrix: tf.Tensor) -> tf.Tensor:
    """Push every singular value toward 1, as Muon does (Jordan et al. 2024)."""
    if matrix.shape[0] > matrix.shape[1]:
        return tf.transpose(orthogonalised(tf.transpose(matrix)))
    a, b, c = NEWTON_SCHULZ
    x = matrix / (tf.norm(matrix) + 1e-12)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = tf.matmul(x, x, transpose_b=True)
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


def direction(
    settings: Optimizer, name: str, g: tf.Tensor, slots: Weights, count: tf.Tensor
) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
    """What to subtract, in learning rates, at update number `count`; and the new slots."""
    beta1, beta2, rule = settings.beta1, settings.beta2, _rule(settings, name)
    new = {}
    if rule == "muon":
        new["mean"] = beta1 * slots["mean"] + g
        size = settings.muon_scale * max(g.shape) ** 0.5
        return size * orthogonalised(g + beta1 * new["mean"]), new
    if rule == "adagrad":
        new["square"] = slots["square"] + g * g
        return g * tf.math.rsqrt(settings.initial_accumulator + new["square"]), new
    if rule != "sgd":
        new["square"] = beta2 * slots["square"] + (1 - beta2) * g * g
    if rule == "adam":
        new["mean"] = beta1 * slots["mean"] + (1 - beta1) * g
        root = tf.sqrt(new["square"] * (1 / (1 - beta2**count)))
        return new["mean"] * (1 / (1 - beta1**count)) / (root + settings.epsilon), new
    if rule == "rmsprop":  # beta2 ** count is what remains of a mean square that started at 1.
        g *= tf.math.rsqrt(new["square"] + beta2**count + settings.epsilon)
    if "mean" not in slots:
        return g, new
    new["mean"] = settings.momentum * slots["mean"] + g
    return g + settings.momentum * new["mean"] if settings.nesterov else new["mean"], new
