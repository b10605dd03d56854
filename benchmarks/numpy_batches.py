"""The training batches in plain NumPy: for peers that have no TensorFlow, and as the tests' reference
for the pipeline."""

import functools

import numpy as np

from lm.data.batches import Batch, Microbatch, Sample, Sharding
from lm.data.pipeline import Windows, inclusion_probs, integer_probs, step_draws, uniform
from lm.tasks.classifier.batches import BatchSampler, in_windows
from lm.tasks.classifier.pooling import framed
from lm.util.tensors import Lines, round_up

SURVEYED_STEPS = 48


def size_for(sizes):
    return round_up(max(1, *map(int, sizes), int(np.mean(sizes) + 5 * np.std(sizes))), 8)


def padded(rows, room, filler):
    while room < max(map(len, rows)):
        room = round_up(room + room // 4 + 1, 8)
    result = np.full((len(rows), room), filler)
    for target, row in zip(result, rows, strict=True):
        target[: len(row)] = row
    return result


def in_band(ids, cluster):
    return (ids >= cluster.start) & (ids < cluster.stop)


def cluster_members(targets, cluster, room):
    """One entry of `Part.clusters`, for targets `[parts, T, B]`."""
    return padded(
        [np.flatnonzero(each) for each in in_band(targets, cluster)], room, targets[0].size
    )


def _murmur(x):
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


class Sampler:
    def __init__(self, counts, size, power):
        self._size, self._probs = size, inclusion_probs(counts, size, power)
        self._ends, self._certain = np.cumsum(self._probs), np.flatnonzero(self._probs == 1)

    def draw(self, u):
        words = np.searchsorted(self._ends, np.arange(self._size) + u)
        return words, np.log(self._probs[words]).astype(np.float32)

    def draw_with(self, wanted, u, key):
        wanted, free = wanted[self._probs[wanted] < 1], self._size - len(self._certain)
        ranks = _murmur(np.uint32(key) + _murmur(wanted.astype(np.uint32)))
        wanted = wanted[np.argsort(ranks)[::-1][: free // 2]]
        widths, count = integer_probs(self._probs), free - len(wanted)
        widths[wanted] = 0
        apart = widths.sum() / count
        points = ((np.arange(count) + u) * apart).astype(np.int64)
        picked = np.searchsorted(np.cumsum(widths), points, "right")
        log_q = np.log(widths[picked] / apart).astype(np.float32)
        words = np.concatenate([self._certain, np.sort(wanted), picked])
        return words, np.pad(log_q, (self._size - count, 0))


def split_at_eos(inputs, eos):
    """`inputs` are [parts, T, B]."""
    parts, time, _ = inputs.shape
    begins = inputs == eos
    keep = (~begins).astype(np.float32)
    begins[:, 0] = True
    numbers = (begins.reshape(parts, -1).cumsum(1) - 1).reshape(inputs.shape)
    numbers = np.maximum.accumulate(numbers * begins, 1)
    now = np.arange(time)[:, None]
    positions = now - np.maximum.accumulate(now * begins, 1)
    count = numbers.max() + 2  # One is padding.
    lengths = [np.bincount(part.ravel(), minlength=count).clip(1) for part in numbers]
    return Lines(keep, np.stack([positions, numbers], -1), np.array(lengths, np.int32))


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
        lines = split_at_eos(inputs, self.eos) if self.config.data.sentences else None
        part = Microbatch(inputs, targets, rows, lines=lines, row_weights=weights)
        if places is not None:
            return part._replace(targets=places[targets], touched_inputs=places[inputs])
        clusters = tuple(
            cluster_members(targets, cluster, self._room_for_clusters(targets.shape[1])[i])
            for i, cluster in enumerate(self.layout.tail)
        )
        return part._replace(members=clusters)

    def _sample(self, window, u, key):
        negatives, log_q = self._negatives(window, u, key)
        touched, words = self._distinct(window, negatives), self.layout.vocab_size
        places = np.zeros(words, np.int64)
        places[touched] = np.arange(len(touched))
        room = self._room_for_touched(window.shape[1] - 1)
        touched = padded([touched], room, words)[0]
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
        return (self._stretches(x, time) for x in self.windows.survey(SURVEYED_STEPS))

    def _survey_touched(self, time):
        random = np.random.default_rng(0)
        return size_for(
            [
                len(self._distinct(window, self._negatives(window, uniform(random), key)[0]))
                for key, window in enumerate(self._surveyed(time))
            ]
        )

    def _survey_clusters(self, time):
        tokens, rows = self.sharding.microbatch_rows * time, self.sharding.rows
        targets = np.concatenate([x[rows, 1:].reshape(-1, tokens) for x in self._surveyed(time)])
        return [size_for(in_band(targets, x).sum(1)) for x in self.layout.tail]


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
        steps = range(min(SURVEYED_STEPS, self.texts.steps_per_epoch))
        sizes = [len(np.unique(np.concatenate(self._read(step)))) for step in steps]
        return min(size_for(sizes), self.vocab_size)

    def at(self, step, replicas):
        key, texts = np.array(step_draws(self.config, step)[0]), self._read(step)
        ids, left = in_windows(texts, *self.texts.windows(step))
        left = left.astype(np.float32)
        touched = np.unique(np.concatenate(texts)).astype(np.int64)
        places = np.searchsorted(touched, ids)
        none = np.zeros(0, np.int64), np.zeros(0, np.float32)
        sample = Sample(padded([touched], self._room, self.vocab_size)[0], *none)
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
