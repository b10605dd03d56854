"""A classifier's batches."""

import functools

import numpy as np

from lm.data.batches import Batch, Microbatch, Sample, Sharding
from lm.data.pipeline import step_draws
from lm.tasks.classifier.batches import BatchSampler, in_windows
from lm.tasks.classifier.pooling import framed
from tests.oracle import padding


class TextBatches:
    def __init__(self, config, examples, vocab_size, eos, replicas):
        self.config, self.examples, self.vocab_size, self.eos = config, examples, vocab_size, eos
        self.sharding = Sharding.of(config, replicas)
        self.texts = BatchSampler(examples.ends, self.sharding.global_batch, config)

    def _read(self, step):
        members = self.texts.members(step)
        return [
            framed(self.examples.text(i), self.eos, self.config.classifier.max_tokens)
            for i in members
        ]

    @functools.cached_property
    def _room(self):
        steps = range(min(padding.SURVEYED_STEPS, self.texts.steps_per_epoch))
        sizes = [len(np.unique(np.concatenate(self._read(step)))) for step in steps]
        return min(padding.size_for(sizes), self.vocab_size)

    def at(self, step, replicas):
        key, texts = np.array(step_draws(self.config, step)[0]), self._read(step)
        ids, left = in_windows(texts, *self.texts.windows(step))
        left = left.astype(np.float32)
        touched = np.unique(np.concatenate(texts)).astype(np.int64)
        places = np.searchsorted(touched, ids)
        none = np.zeros(0, np.int64), np.zeros(0, np.float32)
        sample = Sample(padding.padded([touched], self._room, self.vocab_size)[0], *none)
        labels = self.examples.labels[self.texts.members(step)]

        def parts(replica):
            own, weights = self.sharding.rows[replica], self.sharding.weights(replica)
            inputs, touched_inputs, tokens_left = (
                np.moveaxis(x[..., own], 2, 0) for x in (ids, places, left)
            )
            return Microbatch(
                inputs, labels[own], own, touched_inputs, (), None, tokens_left, weights
            )

        return [Batch(parts(i), key, np.zeros((), np.float32), sample) for i in replicas]
