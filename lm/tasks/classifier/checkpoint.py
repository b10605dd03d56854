"""A classifier's checkpoint, in use."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lm.config import Config
from lm.data.text.tokenizer import Ids, Tokenizer
from lm.framework import tf
from lm.inference.checkpoint_engine import CheckpointEngine, Evaluated
from lm.inference.engine import Floats
from lm.model.network import join_state, split_state
from lm.tasks.classifier import documents, pooling
from lm.tasks.classifier.order import framed
from lm.tasks.classifier.pooling import classifier_spec
from lm.tasks.classifier.reader import TextReader
from lm.tensors import Params, Tensor

CHECKED_LENGTHS = 8


class ClassEngine(CheckpointEngine):
    exported_settings = ("data.text_field",)

    def __init__(
        self,
        config: Config,
        tokenizer: Tokenizer,
        classes: int,
        weights: Mapping[str, Any],
        device: str,
    ) -> None:
        self.spec = spec = classifier_spec(config, len(tokenizer), classes)
        super().__init__(spec, tokenizer, weights, device)
        self._sizes = [spec.state_size, 1, spec.width, spec.width]
        """The layers' state; the number of tokens read; the sum and the max of the top layer's outputs."""
        self.state_size = sum(self._sizes)
        self._reader = TextReader(config, spec, tokenizer.eos, device)

    def decode(self, params: Params, ids: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """The `[B, classes]` log-probabilities are of the texts that end with `ids`."""
        layers, count, total, peak = tf.split(state, self._sizes, 1)
        x, after = self.network.layers(params, ids, split_state(self.spec, layers))
        before_any = (1 - tf.minimum(count, 1.0)) * pooling.BELOW_ALL
        pools, count = pooling.Pools(x, total + x, tf.maximum(peak + before_any, x)), count + 1
        log_probs = pooling.log_probs(params, pooling.summary(self.spec, pools, count))
        return log_probs, tf.concat([join_state(after), count, pools.total, pools.peak], 1)

    def classify(self, texts: Sequence[Ids]) -> Floats:
        with tf.device(self.device):
            return self._reader.log_probs(self.params, texts)

    def worked_example(self, line: str, tokenizer: Tokenizer) -> dict[str, Any]:
        ids = documents.encode(line, tokenizer)
        log_probs = self.along(framed(ids, tokenizer.eos))[-1].astype(float)
        return {"ids": ids[:-1].tolist(), "log_probs": log_probs.round(4).tolist()}

    def evaluated(self, ids: Ids) -> Evaluated:
        """Each class counts by the checkpoint's own belief in it."""
        ends = np.linspace(1, len(ids) - 2, CHECKED_LENGTHS).astype(np.int64)
        log_probs = self.classify([row[1 : end + 1] for end in ends for row in ids.T])
        turns, rows, classes = np.indices((len(ends), ids.shape[1], self.spec.classes)).reshape(
            3, -1
        )
        return Evaluated(
            (ends[turns], rows, classes),
            log_probs.ravel(),
            (np.exp(log_probs).ravel() / len(log_probs)).astype(np.float32),
        )
