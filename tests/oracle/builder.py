"""A language model's batches."""

import functools

import numpy as np

from lm.data.batches import Batch, Microbatch, Sample, Sharding
from lm.data.pipeline import Windows, step_draws, uniform
from tests.oracle import padding
from tests.oracle.lines import cut_at_ends
from tests.oracle.negatives import Sampler


class BatchBuilder:
    def __init__(self, config, layout, ids, counts, eos, replicas):
        self.config, self.layout, self.eos = config, layout, eos
        self.sharding = Sharding.of(config, replicas)
        self.windows = Windows(len(ids), self.sharding.global_batch, config)
        self.ids = ids[: config.data.max_train_tokens]
        if layout.num_sampled:
            self._sampler = Sampler(counts, layout.num_sampled, config.model.sampling_power)
        self._room_for_touched = functools.cache(self._survey_touched)
        self._room_for_clusters = functools.cache(self._survey_clusters)

    @staticmethod
    def like(config, corpus, layout, replicas=1):
        ids, eos = corpus.ids("train"), corpus.tokenizer.eos
        return BatchBuilder(config, layout, ids, corpus.counts, eos, replicas)

    def window(self, step):
        """`[global batch, T + 1]`"""
        return self._stretches(*self.windows.at(step))

    def at(self, step, replicas):
        window, (key, u) = self.window(step), step_draws(self.config, step)
        carries = np.array(self.windows.carries_state(step), np.float32)
        sample, places = self._sample(window, u, key) if self.layout.num_sampled else (None, None)
        return [
            Batch(self._parts(window, i, places), np.array(key), carries, sample) for i in replicas
        ]

    def _stretches(self, starts, time):
        return self.ids[(starts[:, None] + np.arange(time + 1)) % len(self.ids)].astype(np.int64)

    def _parts(self, window, replica, places):
        rows, weights = self.sharding.rows[replica], self.sharding.weights(replica)
        ids = np.ascontiguousarray(window[rows].swapaxes(1, 2))  # [parts, T + 1, B]
        inputs, targets = ids[:, :-1], ids[:, 1:]
        lines = cut_at_ends(inputs, self.eos) if self.config.data.sentences else None
        part = Microbatch(inputs, targets, rows, lines=lines, row_weights=weights)
        if places is not None:
            return part._replace(targets=places[targets], touched_inputs=places[inputs])
        clusters = tuple(
            padding.cluster_members(targets, cluster, self._room_for_clusters(targets.shape[1])[i])
            for i, cluster in enumerate(self.layout.tail)
        )
        return part._replace(members=clusters)

    def _sample(self, window, u, key):
        negatives, log_q = self._negatives(window, u, key)
        touched, words = self._distinct(window, negatives), self.layout.vocab_size
        places = np.zeros(words, np.int64)
        places[touched] = np.arange(len(touched))
        room = self._room_for_touched(window.shape[1] - 1)
        touched = padding.padded([touched], room, words)[0]
        return Sample(touched, places[negatives], log_q), places

    def _negatives(self, window, u, key):
        if self.config.model.batch_negatives:
            return self._sampler.draw_with(self._distinct(window), u, key)
        return self._sampler.draw(u)

    def _distinct(self, *ids):
        seen = np.zeros(self.layout.vocab_size, bool)  # Several times faster than np.unique.
        for each in ids:
            seen[each.ravel()] = True
        return np.flatnonzero(seen)

    def _surveyed(self, time):
        return (self._stretches(x, time) for x in self.windows.survey(padding.SURVEYED_STEPS))

    def _survey_touched(self, time):
        random = np.random.default_rng(0)
        return padding.size_for(
            [
                len(self._distinct(window, self._negatives(window, uniform(random), key)[0]))
                for key, window in enumerate(self._surveyed(time))
            ]
        )

    def _survey_clusters(self, time):
        tokens, rows = self.sharding.microbatch_rows * time, self.sharding.rows
        targets = np.concatenate([x[rows, 1:].reshape(-1, tokens) for x in self._surveyed(time)])
        return [padding.size_for(padding.in_band(targets, x).sum(1)) for x in self.layout.tail]
