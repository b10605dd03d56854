"""Everything that a replica needs for one step, built on the host from the seed and the step."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lm.batches.lines import stretches
from lm.batches.negatives import Sampler
from lm.batches.windows import STEP_DRAWS, Windows
from lm.config import Config
from lm.spec.layout import Layout, round_up
from lm.text.tokenizer import Ids

HostBatch = dict[str, NDArray[Any]]
SHARED = ("key", "carry", "block", "negative_slots", "log_chances")
"""The entries that are the same for every replica, and have no axis for accumulation."""
SURVEYED_WINDOWS, MARGIN = 48, 5
"""XLA compiles each shape. So what varies in size is padded to one size for the whole run: the mean
over this many windows, plus this many standard deviations."""


def capacity(sizes: Sequence[int]) -> int:
    """Room for nearly any size that comes about as these did."""
    return round_up(max(1, *sizes, int(np.mean(sizes) + MARGIN * np.std(sizes))), 8)


def padded_size(size: int, usual: int) -> int:
    """`usual`; or for the rare size beyond it, a quarter more until that fits."""
    while usual < size:
        usual = round_up(usual + usual // 4 + 1, 8)
    return usual


def cluster_members(targets: NDArray[np.int64], layout: Layout, room: Sequence[int]) -> HostBatch:
    """Each cluster's tokens, padded to its `room`."""
    flat = targets.reshape(len(targets), -1)
    clusters = {}
    for band, usual in zip(layout.clusters, room, strict=True):
        members = [np.flatnonzero((row >= band.start) & (row < band.stop)) for row in flat]
        padded = np.full((len(flat), padded_size(max(map(len, members)), usual)), flat.shape[1])
        for row, tokens in zip(padded, members, strict=True):
            row[: len(tokens)] = tokens
        clusters[f"cluster{band.suffix}"] = padded
    return clusters


class Batches:
    """`at` gives, for each replica (A is iter_size, T the window, B its rows):

    inputs, targets  [A, T, B] ids
    rows             [A, B] the rows' numbers in the global batch, which seed their dropout
    key              the step's dropout seed
    carry            1 if the state carries over from the last step, else 0

    With the sampled softmax:
    block            the distinct ids of the global batch and its negatives, padded with the spare id
    input_slots, target_slots, negative_slots   where those ids are in the block
    log_chances      each negative's log chance of being drawn

    With the adaptive softmax, for each cluster:
    cluster_N        [A, members] the tokens whose target is in it, padded with T * B

    With `data.sentences`, the entries of `lines.stretches`.
    """

    def __init__(
        self,
        ids: Ids,
        counts: NDArray[np.int64],
        layout: Layout,
        replicas: int,
        config: Config,
        eos: int,
    ) -> None:
        self.config = config
        self.layout, self.eos = layout, eos
        self.rows_per_replica = config.batch_size_per_gpu * config.iter_size
        self.windows = Windows(ids, replicas * self.rows_per_replica, config)
        if layout.num_sampled:
            self._sampler = Sampler(counts, layout.num_sampled, config.model.sampling_power)
            self._slots = np.zeros(layout.vocab_size, np.int64)
        self._block_room = functools.cache(self._survey_blocks)
        self._cluster_room = functools.cache(self._survey_clusters)
        self.example = self.at(0, [0])[0]

    def _touched(
        self, window: NDArray[np.int64], negatives: NDArray[np.int64]
    ) -> NDArray[np.int64]:
        touched = np.zeros(self.layout.vocab_size, bool)  # Several times faster than np.unique.
        touched[window.ravel()] = touched[negatives] = True
        return np.flatnonzero(touched)

    def _survey_blocks(self, time: int) -> int:
        random = np.random.default_rng(0)
        windows = self.windows.survey(time, SURVEYED_WINDOWS)
        return capacity([len(self._touched(each, self._sampler.draw(random))) for each in windows])

    def _survey_clusters(self, time: int) -> list[int]:
        if not self.layout.clusters:
            return []
        tokens = self.config.batch_size_per_gpu * time
        windows = self.windows.survey(time, SURVEYED_WINDOWS)
        targets = np.concatenate([each[:, 1:].reshape(-1, tokens) for each in windows])
        return [
            capacity(((targets >= band.start) & (targets < band.stop)).sum(1).tolist())
            for band in self.layout.clusters
        ]

    def _block(self, window: NDArray[np.int64], random: np.random.Generator) -> HostBatch:
        negatives = self._sampler.draw(random)
        ids = self._touched(window, negatives)
        size = padded_size(len(ids), self._block_room(window.shape[1] - 1))
        self._slots[ids] = np.arange(len(ids))
        spare = self.layout.vocab_size
        return {
            "block": np.pad(ids, (0, size - len(ids)), constant_values=spare),
            "negative_slots": self._slots[negatives],
            "log_chances": self._sampler.log_chances[negatives],
        }

    def at(self, step: int, replicas: Sequence[int]) -> list[HostBatch]:
        random = np.random.default_rng([self.config.random_seed, STEP_DRAWS, step])
        window = self.windows.at(step)
        time = window.shape[1] - 1
        shared: HostBatch = {
            "key": np.array(random.integers(1 << 32)),
            "carry": np.array(self.windows.carries_state(step), np.float32),
        }
        if self.layout.num_sampled:
            shared |= self._block(window, random)
        shape = (-1, self.config.iter_size, self.config.batch_size_per_gpu)
        all_rows = np.arange(len(window)).reshape(shape)
        all_ids = window.reshape(*shape, window.shape[1]).swapaxes(2, 3)
        batches = []
        for replica in replicas:
            rows, ids = all_rows[replica], np.ascontiguousarray(all_ids[replica])
            batch = shared | {"rows": rows, "inputs": ids[:, :-1], "targets": ids[:, 1:]}
            if self.layout.num_sampled:
                slots = self._slots.take(ids)
                batch |= {"input_slots": slots[:, :-1], "target_slots": slots[:, 1:]}
            batches.append(
                batch | cluster_members(batch["targets"], self.layout, self._cluster_room(time))
            )
            if self.config.data.sentences:
                batches[-1] |= stretches(batch["inputs"], self.eos)
        return batches
