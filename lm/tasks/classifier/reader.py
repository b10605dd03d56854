"""A classifier's log-probabilities for whole texts, and how often they are right."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm import console
from lm.config import Config
from lm.data.corpus.store import Examples
from lm.data.pipeline.feed import feed_arrays
from lm.data.text.tokenizer import Ids
from lm.framework import exact_float32, tf
from lm.inference.engine import Floats
from lm.kernels.plan import plan_for
from lm.model.network import Network, zero_state
from lm.parallel.replicas import Replicas, summed_over_replicas
from lm.tasks.classifier import pooling
from lm.tasks.classifier.order import framed, in_windows
from lm.tasks.classifier.pooling import BIAS, KERNEL, ClassifierSpec, Pools
from lm.tensors import Params, State, Tensor, compiled, f32, map_leaves, only, traced

WINDOW = 16
MOST_PADDED_TOKENS = 1 << 18
"""In a group, unless one text has more."""


class Group(NamedTuple):
    texts: NDArray[np.int64]
    """The numbers of some of like length."""
    rows: int
    """Copies fill the rows that are left."""


@compiled
def _pooled_on(before: Pools, features: Tensor, tokens_left: Tensor) -> Pools:
    pools = pooling.of_window(features, f32(tokens_left))
    return pooling.merged(map_leaves(lambda *both: tf.stack(both), before, pools))


class TextReader:
    def __init__(self, config: Config, spec: ClassifierSpec, eos: int, device: str) -> None:
        self.config, self.spec, self.eos, self.device = config, spec, eos, device
        self._head = compiled(self._from_pools)

    @cached_property
    def _window(self) -> Callable[..., tuple[Pools, State]]:
        plan = plan_for(self.device, self.config, self.spec, "score")
        network = Network.shared(self.spec, plan.recurrence, plan.dtype)

        def window(params: Params, ids: Tensor, left: Tensor, pools: Pools, state: State) -> Any:
            features, state = network.layers(params, ids, state)
            return _pooled_on(pools, features, left), state

        return traced(window)

    def _from_pools(self, head: Params, pools: Pools, left: Tensor) -> Tensor:
        """`left` is of the first window."""
        return pooling.log_probs(head, pooling.summary(self.spec, pools, f32(left[0, :, None])))

    def _groups(self, texts: Sequence[Ids]) -> Iterator[Group]:
        """Each number of rows is compiled, so it is a power of two."""
        order = np.argsort(list(map(len, texts)), kind="stable")
        rows = min(self.config.eval_batch_size_per_gpu, 1 << (len(texts) - 1).bit_length())
        while len(order):
            while rows > 1 and rows * len(texts[order[:rows][-1]]) > MOST_PADDED_TOKENS:
                rows //= 2
            yield Group(order[:rows], rows)
            order = order[rows:]

    def _empty(self, rows: int) -> tuple[Pools, State]:
        zeros = tf.zeros([rows, self.spec.width])
        return Pools(zeros, zeros, zeros + pooling.BELOW_ALL), zero_state(self.spec, rows)

    @exact_float32()
    def log_probs(
        self, params: Params, texts: Sequence[Ids], observe: Callable[[int], object] = int
    ) -> Floats:
        """`[texts, classes]`. `observe` is told the size of each group that is queued."""

        def arrays_of(group: Group) -> tuple[NDArray[Any], NDArray[Any]]:
            filled = [framed(texts[i], self.eos) for i in np.resize(*group).tolist()]
            return in_windows(filled, -(-max(map(len, filled)) // WINDOW), WINDOW)

        head, empty, queued = only(params, [KERNEL, BIAS]), cache(self._empty), []
        for group, tensors in feed_arrays(self._groups(texts), arrays_of):
            ids, left = map(tf.unstack, tensors)
            pools, state = empty(group.rows)
            for window in zip(ids, left, strict=True):
                pools, state = self._window(params, *window, pools, state)
            queued.append((group.texts, self._head(head, pools, left[0])))
            observe(len(group.texts))
        result = np.empty((len(texts), self.spec.classes), np.float32)
        for some, log_probs in queued:
            result[some] = log_probs.numpy()[: len(some)]
        return result


def accuracy(
    reader: TextReader, replicas: Replicas, params: Sequence[Params], examples: Examples, name: str
) -> dict[str, Any]:
    """`params` are on each local device. The macro F1 leaves out classes that are neither true of
    any text nor predicted for one."""
    texts, classes, done = examples.texts(), reader.spec.classes, 0

    def observe(count: int) -> None:
        nonlocal done
        replicas.watchdog.beat()
        show(done := done + count * replicas.processes)

    def share(index: int) -> NDArray[np.float64]:
        """For each class: the nats of its texts, how often it was predicted, and how often rightly."""
        own = slice(replicas.local[index], None, replicas.count)
        log_probs = reader.log_probs(params[index], texts[own], observe)
        labels, guesses = examples.labels[own], log_probs.argmax(1)
        sums = np.zeros((3, classes))
        np.add.at(sums[0], labels, -log_probs[np.arange(len(labels)), labels])
        np.add.at(sums[1], guesses, 1)
        np.add.at(sums[2], guesses, guesses == labels)
        return sums.ravel()

    with console.progress(f"Evaluating {name}", len(texts)) as show:
        nats, predicted, right = summed_over_replicas(replicas, share).reshape(3, classes)
    mentions = predicted + np.bincount(examples.labels, minlength=classes)
    return {
        "split": name,
        "loss": float(nats.sum() / len(texts)),
        "accuracy": float(right.sum() / len(texts)),
        "macro_f1": float(np.mean(2 * right[mentions > 0] / mentions[mentions > 0])),
        "examples": len(texts),
    }
