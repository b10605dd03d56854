"""Dynamic evaluation (Krause et al. 2018): score a window, then learn from it, then go on.

The rule is the paper's RMS update with an RMS prior, and a limit on how far one window moves a weight.
Without the limit, the rare words' gradients, which are now and then huge, hold the rate down for all.
It works on copies of the weights.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm.config import Config
from lm.data.batches import Microbatch
from lm.data.corpus.store import Corpus
from lm.data.pipeline import WindowPipeline
from lm.data.text.tokenizer import Ids
from lm.evaluation.perplexity import Observer, ScoredWindow
from lm.evaluation.segments import Segments, inputs_for
from lm.kernels.backward import Pass, WindowPass
from lm.kernels.plan import plan_for
from lm.model.network import NO_DROPOUT, Output, zero_state
from lm.model.spec import model_spec
from lm.util.framework import tf
from lm.util.tensors import Params, State, Tensor, compiled, f32, map_leaves, traced

EPSILON = 0.2
"""Added to each root mean square, as a share of their mean. It is far above the paper's, or every
step of a word that the statistics missed would be at the limit."""
STATISTICS_BATCHES, STATISTICS_ROWS = 40, 32


class DynamicSettings(NamedTuple):
    rate: float
    decay: float
    limit: float


class DynamicEvaluation:
    def __init__(self, config: Config, corpus: Corpus, params: Params, device: str) -> None:
        spec = model_spec(config.model, len(corpus.counts))
        self.spec = replace(spec, layout=replace(spec.layout, num_sampled=0))
        self.time = config.eval.dynamic_window
        self.eos = corpus.tokenizer.eos
        plan = plan_for(device, config, self.spec, "adapt")
        self.objective = WindowPass(self.spec, plan, list(params))
        self.trained = params
        self.adapted = {name: tf.Variable(value) for name, value in params.items()}
        self._step = traced(self._score_and_learn)
        self.rms = self._relative_rms(corpus)

    def _pass(
        self, params: Params, part: Microbatch[Tensor], state: State, token_weight: Tensor
    ) -> Pass:
        return self.objective(params, part, None, state, NO_DROPOUT, token_weight)

    def _relative_rms(self, corpus: Corpus) -> Params:
        """Root mean squares of gradients on the start of the training text, over their mean."""
        tokens = STATISTICS_ROWS * self.time
        ids = np.resize(corpus.ids("train"), max(len(corpus.ids("train")), tokens))
        shape = Config(bptt=self.time, batch_size_per_gpu=STATISTICS_ROWS)
        pipeline = WindowPipeline(shape, self.spec.layout, ids, corpus.counts, self.eos, 1)
        squares = map_leaves(tf.zeros_like, self.trained)
        state = zero_state(self.spec, STATISTICS_ROWS)
        one_pass = traced(self._pass)
        steps = range(min(STATISTICS_BATCHES, pipeline.steps_per_epoch))
        for (batch,) in pipeline.batches(steps, [0]):
            part = map_leaves(lambda x: x[0], batch.microbatches)
            done = one_pass(self.trained, part, state, tf.constant(1 / tokens))
            squares = map_leaves(lambda s, g: s + g * g, squares, done.gradients)
            state = done.state
        roots = map_leaves(tf.sqrt, squares)
        mean = sum(tf.reduce_mean(root) for root in roots.values()) / len(roots)
        return Params({name: root / mean for name, root in roots.items()})

    def _score_and_learn(
        self, part: Microbatch[Tensor], state: State, real: Tensor, settings: DynamicSettings
    ) -> tuple[Tensor, Output]:
        params = map_leaves(tf.convert_to_tensor, self.adapted)
        done = self._pass(params, part, state, real / self.time)
        _learn(self.adapted, self.trained, self.rms, done.gradients, settings)
        assert done.output
        return done.losses, done.output

    def _part(self, ids: Ids, positions: NDArray[np.int64]) -> Microbatch[Tensor]:
        targets = np.where(positions >= 0, ids[positions], 0).astype(np.int64)
        now = np.arange(self.time)[:, None]
        inside = (cluster.holds(targets) for cluster in self.spec.layout.tail)
        members = tuple(np.sort(np.where(x, now, self.time).ravel()) for x in inside)
        inputs = inputs_for(ids, positions, self.eos)
        microbatch = Microbatch(inputs, targets, np.zeros(1, np.int64), members=members)
        return map_leaves(tf.constant, microbatch)

    def log_probs(
        self, ids: Ids, segments: Segments, observers: Sequence[Observer], settings: DynamicSettings
    ) -> NDArray[np.float32]:
        """`segments` are read in order, one at a time, starting from the trained weights."""
        for name, variable in self.adapted.items():
            variable.assign(self.trained[name])
        result = np.full(len(ids), np.nan, np.float32)
        tensors = map_leaves(f32, settings)
        for start, stop in segments:
            state = zero_state(self.spec, 1)
            for offset in range(start, stop, self.time):
                positions = offset + np.arange(self.time)[:, None]
                real = positions < stop
                positions[~real] = -1
                part = self._part(ids, positions)
                losses, output = self._step(part, state, tf.constant(real, tf.float32), tensors)
                state = output.state
                result[positions[real]] = -losses.numpy()[real]
                for observe in observers:
                    observe(
                        ScoredWindow(positions, output.hidden, output.features, offset == start)
                    )
        return result


@compiled
def _learn(
    adapted: dict[str, tf.Variable],
    trained: Params,
    rms: Params,
    gradients: Params,
    settings: DynamicSettings,
) -> None:
    for name, variable in adapted.items():
        pull = tf.minimum(settings.decay * rms[name], 1.0) * (trained[name] - variable)
        step = settings.rate * gradients[name] / (rms[name] + EPSILON)
        variable.assign_add(pull - tf.clip_by_value(step, -settings.limit, settings.limit))
