"""From summed gradients to the next state: unscale, one finite check, clip, update, average.

There is no branch: a step that overflowed gives back the weights that it was given.
"""

from lm.config import Config
from lm.model.ops import f32, map_leaves
from lm.model.types import Params, Scalar
from lm.optim import averaging, catch_up, loss_scale, rules
from lm.runtime import tf
from lm.spec.model import ModelSpec
from lm.training.state import Controls, Counters, Log, TrainState


def apply_update(
    config: Config,
    spec: ModelSpec,
    state: TrainState,
    scaled: Params,
    loss: Scalar,
    controls: Controls,
) -> TrainState:
    """`scaled` are the gradients of the loss times the loss scale."""
    settings = config.optimizer
    unscale = settings.gradient_scale / loss_scale.current(config, state.scaler)
    gradients = {
        name: rules.with_l2(settings, param, f32(scaled[name]) * unscale, state.params[name])
        for name, param in spec.params.items()
        if name in scaled
    }
    norm = tf.sqrt(sum(tf.reduce_sum(gradient * gradient) for gradient in gradients.values()))
    finite = tf.math.is_finite(norm + loss)
    clip = tf.minimum(1.0, config.max_grad_norm / norm) if config.max_grad_norm else 1.0

    moved = _moved(
        config, spec, state, Params({k: g * clip for k, g in gradients.items()}), controls
    )
    moved = moved._replace(log=state.log._replace(grad_norm=tf.cast(norm, tf.float64)))
    new: TrainState = map_leaves(lambda a, b: a if a is b else tf.where(finite, a, b), moved, state)
    return new._replace(
        # The touched words were caught up when they were read, even if the step is skipped.
        clock=new.clock
        and new.clock._replace(stamps=tf.zeros_like(new.clock.stamps) + new.clock.now),
        scaler=loss_scale.advance(config, state.scaler, Params(gradients), finite),
        counters=_with_skip(new.counters, tf.cast(~finite, tf.int64)),
        log=_with_loss(new.log, loss),
    )


def _moved(
    config: Config, spec: ModelSpec, state: TrainState, gradients: Params, controls: Controls
) -> TrainState:
    settings, rate, updates = config.optimizer, controls.rate, state.counters.updates + 1
    shrink = 1 - rate * rules.weight_decay(settings)
    kept, averaged = averaging.next_share(
        config.averaging, state.counters.averaged, controls.averaging
    )
    params, moments, average = Params(dict(state.params)), {}, Params({})
    for name, gradient in gradients.items():
        param, weight = spec.params[name], state.params[name]
        gradient = rules.with_larc(settings.larc, gradient, weight, rate)
        direction, moments[name] = rules.move(
            settings, param, gradient, state.moments[name], f32(updates)
        )
        params[name] = (weight * shrink if param.is_matrix else weight) - rate * direction
        if name in state.average:
            average[name] = kept * state.average[name] + (1 - kept) * params[name]
    return state._replace(
        params=params,
        moments=moments,
        average=average,
        clock=state.clock
        and state.clock._replace(now=catch_up.tick(state.clock.now, shrink, kept)),
        counters=state.counters._replace(updates=updates, averaged=averaged),
    )


def _with_skip(counters: Counters, skipped: Scalar) -> Counters:
    return counters._replace(
        skipped=counters.skipped + skipped,
        skipped_in_a_row=(counters.skipped_in_a_row + 1) * skipped,
    )


def _with_loss(log: Log, loss: Scalar) -> Log:
    counted = tf.math.is_finite(loss)
    return log._replace(
        loss_sum=log.loss_sum + tf.cast(tf.where(counted, loss, 0.0), tf.float64),
        steps=log.steps + tf.cast(counted, tf.float64),
    )
