"""Everything that a replica needs for one step, built on the host from the seed and the step."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lm.config import Config
from lm.corpus.layout import Layout, round_up
from lm.corpus.sampling import Sampler
from lm.corpus.tokenizer import Ids
from lm.corpus.windows import STEP_DRAWS, Windows

HostBatch = dict[str, NDArray[Any]]
SHARED = ("key", "carry", "block", "negative_slots", "log_chances")
"""The entries that are the same for every replica, and have no axis for accumulation."""


def bucket(size: int) -> int:
    """Round up by at most an eighth, so that XLA sees a few sizes and not a new one each step."""
    return round_up(size, max(64, 1 << max(0, size.bit_length() - 4)))


def cluster_members(targets: NDArray[np.int64], layout: Layout, steps: list[int]) -> HostBatch:
    """Each cluster's tokens, padded to a multiple of its step."""
    flat = targets.reshape(len(targets), -1)
    clusters = {}
    for band, step in zip(layout.clusters, steps, strict=True):
        members = [np.flatnonzero((row >= band.start) & (row < band.stop)) for row in flat]
        padded = np.full((len(flat), round_up(max(1, *map(len, members)), step)), flat.shape[1])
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
    """

    def __init__(
        self, ids: Ids, counts: NDArray[np.int64], layout: Layout, replicas: int, config: Config
    ) -> None:
        self.config = config
        self.layout = layout
        self.rows_per_replica = config.batch_size_per_gpu * config.iter_size
        self.windows = Windows(ids, replicas * self.rows_per_replica, config)
        if layout.num_sampled:
            self._sampler = Sampler(counts, layout.num_sampled, config.model.sampling_power)
            self._slots = np.zeros(layout.vocab_size, np.int64)
        tokens = config.batch_size_per_gpu * config.bptt
        shares = [counts[band.start : band.stop].sum() / counts.sum() for band in layout.clusters]
        # A quarter of a cluster's mean size: more would waste work on padding, less on compiling.
        self._cluster_steps = [round_up(int(tokens * share / 4) + 1, 8) for share in shares]
        self.example = self.at(0, [0])[0]

    def _block(self, window: NDArray[np.int64], random: np.random.Generator) -> HostBatch:
        negatives = self._sampler.draw(random)
        touched = np.zeros(self.layout.vocab_size, bool)  # Several times faster than np.unique.
        touched[window.ravel()] = touched[negatives] = True
        ids = np.flatnonzero(touched)
        self._slots[ids] = np.arange(len(ids))
        spare = self.layout.vocab_size
        return {
            "block": np.pad(ids, (0, bucket(len(ids)) - len(ids)), constant_values=spare),
            "negative_slots": self._slots[negatives],
            "log_chances": self._sampler.log_chances[negatives],
        }

    def at(self, step: int, replicas: Sequence[int]) -> list[HostBatch]:
        random = np.random.default_rng([self.config.random_seed, STEP_DRAWS, step])
        window = self.windows.at(step)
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
                batch | cluster_members(batch["targets"], self.layout, self._cluster_steps)
            )
        return batches
