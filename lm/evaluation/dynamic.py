"""Dynamic evaluation (Krause et al. 2018): score a window, then learn from it, then go on.

The rule is the paper's RMS update with an RMS prior. It works on copies of the weights.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lm.batches.builder import Batches, cluster_members
from lm.config import Config
from lm.corpus.store import Corpus
from lm.evaluation.scorer import Observer, Segments, Window, inputs_for
from lm.kernels import cudnn
from lm.model.gradients import window_gradients
from lm.model.network import Network, State
from lm.model.ops import Weights, compiled
from lm.runtime import tf
from lm.spec.layout import layout
from lm.text.tokenizer import Ids

EPSILON = 0.01
"""Added to each root mean square, as a share of their mean."""
STATISTICS_BATCHES, STATISTICS_ROWS = 40, 32


class DynamicEvaluation:
    def __init__(self, config: Config, corpus: Corpus, weights: Weights, gpu: bool) -> None:
        softmax = "adaptive" if config.model.softmax == "adaptive" else "full"
        model = config.model.model_copy(update={"softmax": softmax})
        plain = Config(model=model, bptt=config.eval.dynamic_window, use_cudnn=config.use_cudnn)
        self.window, self.eos = plain.bptt, corpus.tokenizer.eos
        self.layout = layout(model, len(corpus.counts))
        self.network = Network(plain, self.layout, tf.float32, gpu)
        if self.network.uses_cudnn(None):
            cudnn.check(weights["output/table"].device, tf.float32)
        self.trained = dict(weights)
        self.adapted = {name: tf.Variable(value) for name, value in weights.items()}
        self._gradients = tf.function(self._window_gradients, autograph=False)
        self._step = tf.function(self._score_and_learn, autograph=False)
        self.rms = self._relative_rms(plain, corpus)

    def _window_gradients(self, weights: Weights, batch: Weights, state: State, share: Any) -> Any:
        return window_gradients(self.network, weights, list(weights), batch, state, share, None)

    def _relative_rms(self, plain: Config, corpus: Corpus) -> Weights:
        """Root mean squares of gradients on the start of the training text, over their mean."""
        ids = np.resize(
            corpus.ids("train"), max(len(corpus.ids("train")), STATISTICS_ROWS * self.window)
        )
        config = plain.model_copy(update={"batch_size_per_gpu": STATISTICS_ROWS})
        batches = Batches(ids, corpus.counts, self.layout, 1, config, self.eos)
        squares = {name: tf.zeros_like(value) for name, value in self.trained.items()}
        state = self.network.zero_state(STATISTICS_ROWS)
        for step in range(min(STATISTICS_BATCHES, batches.windows.steps_per_epoch)):
            batch = {k: tf.constant(v[0]) for k, v in batches.at(step, [0])[0].items() if v.ndim}
            _, gradients, output = self._gradients(
                self.trained, batch, state, 1 / batch["inputs"].shape.num_elements()
            )
            state = output.state
            squares = {name: total + gradients[name] ** 2 for name, total in squares.items()}
        roots = {name: tf.sqrt(total) for name, total in squares.items()}
        mean = sum(tf.reduce_mean(root) for root in roots.values()) / len(roots)
        return {name: root / mean for name, root in roots.items()}

    def _score_and_learn(
        self, batch: Weights, state: State, real: tf.Tensor, rate: Any, decay: Any
    ) -> Any:
        weights = {name: value.read_value() for name, value in self.adapted.items()}
        losses, gradients, output = self._window_gradients(
            weights, batch, state, real / self.window
        )
        _learn(self.adapted, self.trained, self.rms, gradients, rate, decay)
        return losses, output

    def log_probs(
        self, ids: Ids, segments: Segments, observers: Sequence[Observer], rate: float, decay: float
    ) -> NDArray[np.float32]:
        """`segments` are read in order, one at a time, starting from the trained weights."""
        for name, variable in self.adapted.items():
            variable.assign(self.trained[name])
        result = np.zeros(len(ids), np.float32)
        settings = tf.constant(rate, tf.float32), tf.constant(decay, tf.float32)
        for start, stop in segments:
            state = self.network.zero_state(1)
            for offset in range(start, stop, self.window):
                positions = offset + np.arange(self.window)[:, None]
                real = positions < stop
                positions[~real] = -1
                targets = np.where(real, ids[positions], 0).astype(np.int64)
                clusters = cluster_members(
                    targets[None], self.layout, [self.window] * len(self.layout.clusters)
                )
                batch = {
                    "inputs": inputs_for(ids, positions, self.eos),
                    "targets": tf.constant(targets),
                }
                batch |= {name: tf.constant(members[0]) for name, members in clusters.items()}
                losses, output = self._step(batch, state, tf.constant(real, tf.float32), *settings)
                state = output.state
                result[positions[real]] = -losses.numpy()[real]
                for observe in observers:
                    observe(Window(positions, output.hidden, output.features, offset == start))
        return result


@compiled
def _learn(
    adapted: Any, trained: Weights, rms: Weights, gradients: Weights, rate: Any, decay: Any
) -> None:
    for name, variable in adapted.items():
        pull = tf.minimum(decay * rms[name], 1.0) * (trained[name] - variable)
        variable.assign_add(pull - rate * gradients[name] / (rms[name] + EPSILON))
