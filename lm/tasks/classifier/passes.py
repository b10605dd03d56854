"""A classifier's passes over whole texts: with gradients for training, and without for its use."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm.config import Config
from lm.data.batches import Microbatch, Sample, feed_arrays
from lm.data.corpus.store import Examples
from lm.data.text.tokenizer import Floats, Ids
from lm.kernels.backward import GradientSink, Pass
from lm.kernels.plan import Plan, plan_for
from lm.model.dropout import Dropout
from lm.model.network import Boundary, Network, no_boundary, zero_state
from lm.parallel.replicas import Replicas, summed_over_replicas
from lm.tasks.classifier import pooling
from lm.tasks.classifier.batches import in_windows
from lm.tasks.classifier.pooling import BIAS, KERNEL, ClassifierSpec, Pools, framed
from lm.util import console
from lm.util.framework import exact_float32, tf
from lm.util.tensors import (
    Params,
    State,
    Tensor,
    compiled,
    f32,
    jit_remat,
    map_leaves,
    scan,
    subset,
    traced,
)

# The forward and backward pass over a batch of whole texts.
#
# The state is carried from each window to the next, but no gradient is. So the backward pass can take
# one window at a time, computing it again, and a text of any length needs the memory of one.


class TextWindow(NamedTuple):
    """Each `[T, B]`, or stacked `[W, T, B]`."""

    ids: Tensor
    touched_ids: Tensor | None
    tokens_left: Tensor


class TextPass:
    def __init__(self, spec: ClassifierSpec, plan: Plan, trained: Sequence[str]) -> None:
        self.spec = spec
        self.network = Network.shared(spec, plan.recurrence, plan.dtype)
        self.below = [name for name in trained if name not in (KERNEL, BIAS)]
        self.trained = trained
        self._pool = jit_remat(pooling.of_window)
        self._head = compiled(self._head_and_gradients)

    def pools(
        self, params: Params, window: TextWindow, state: State, dropout: Dropout, boundary: Boundary
    ) -> tuple[Pools, State]:
        features, after = self.network.layers(
            params, window.ids, state, dropout, touched_ids=window.touched_ids, boundary=boundary
        )
        return self._pool(features, window.tokens_left), after

    def _head_and_gradients(
        self,
        head: Params,
        stacked: Pools,
        microbatch: Microbatch[Tensor],
        dropout: Dropout,
        weight: Tensor,
    ) -> tuple[Tensor, Params, Pools]:
        assert microbatch.tokens_left is not None
        with tf.GradientTape() as tape:
            tape.watch((head, stacked))
            lengths = microbatch.tokens_left[0, 0, :, None]
            x = pooling.summary(self.spec, pooling.merged(stacked), lengths)
            x = dropout.activations(x[None], "output", dropout.rates.output)[0]
            is_target = tf.one_hot(microbatch.targets, self.spec.classes)
            losses = -tf.reduce_sum(pooling.log_probs(head, x) * is_target, 1)
        upstream = tf.broadcast_to(weight, losses.shape)
        zero = tf.UnconnectedGradients.ZERO
        return losses, *tape.gradient(losses, (head, stacked), upstream, zero)

    def __call__(
        self,
        params: Params,
        microbatch: Microbatch[Tensor],
        sample: Sample[Tensor] | None,
        state: State,
        dropout: Dropout,
        weight: Tensor,
        sink: GradientSink | None = None,
    ) -> Pass:
        assert microbatch.tokens_left is not None
        windows = TextWindow(microbatch.inputs, microbatch.touched_inputs, microbatch.tokens_left)
        watched = subset(params, self.below)
        head = subset(params, [KERNEL, BIAS])

        def taped(window: TextWindow, before: State, boundary: Boundary) -> tuple[Any, Pools]:
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(watched)
                return tape, self.pools(params, window, before, dropout, boundary)[0]

        def forward(before: State, window: TextWindow) -> tuple[State, tuple[Pools, State]]:
            pools, after = self.pools(params, window, before, dropout, no_boundary)
            return map_leaves(_like, after, before), (pools, before)

        def backward(
            totals: Params, saved: tuple[TextWindow, State, Pools]
        ) -> tuple[Params, tuple[()]]:
            tape, pools = taped(*saved[:2], no_boundary)
            more = tape.gradient(pools, watched, map_leaves(_like, saved[2], pools))
            return map_leaves(lambda a, b: _like(a + b, a), totals, more), ()

        if microbatch.inputs.shape[0] == 1:
            boundary = sink.boundary if sink else no_boundary
            tape, pools = taped(map_leaves(lambda x: x[0], windows), state, boundary)
            stacked = map_leaves(lambda x: x[None], pools)
            losses, d_head, d_pools = self._head(head, stacked, microbatch, dropout, weight)
            below = tape.gradient(pools, watched, map_leaves(lambda x: x[0], d_pools))
        else:
            types = map_leaves(lambda _: tf.float32, (Pools(*windows[:1] * 3), state))
            _, (stacked, states) = scan(forward, state, windows, types)
            losses, d_head, d_pools = self._head(head, stacked, microbatch, dropout, weight)
            zeros = map_leaves(tf.zeros_like, watched)
            below = scan(backward, zeros, (windows, states, d_pools), ())[0] if watched else {}
        # The next step's texts are others, so it gets the state that this one was given.
        return Pass(losses, subset(Params(below | d_head), self.trained), state)


def _like(x: Tensor, other: Tensor) -> Tensor:
    """A loop forgets shapes."""
    return tf.ensure_shape(x, other.shape)


# A classifier's log-probabilities for whole texts, and how often they are right.


WINDOW = 16
MAX_PADDED_TOKENS = 1 << 18
"""In a group, unless one text has more."""


class TextBatch(NamedTuple):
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
        self.config = config
        self.spec = spec
        self.eos = eos
        self.device = device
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

    def _batches(self, texts: Sequence[Ids]) -> Iterator[TextBatch]:
        """Each number of rows is compiled, so it is a power of two."""
        order = np.argsort(list(map(len, texts)), kind="stable")
        rows = min(self.config.eval_batch_size_per_gpu, 1 << (len(texts) - 1).bit_length())
        while len(order):
            while rows > 1 and rows * len(texts[order[:rows][-1]]) > MAX_PADDED_TOKENS:
                rows //= 2
            yield TextBatch(order[:rows], rows)
            order = order[rows:]

    def _empty(self, rows: int) -> tuple[Pools, State]:
        zeros = tf.zeros([rows, self.spec.width])
        return Pools(zeros, zeros, zeros + pooling.MASK_VALUE), zero_state(self.spec, rows)

    @exact_float32()
    def log_probs(
        self, params: Params, texts: Sequence[Ids], observe: Callable[[int], object] = int
    ) -> Floats:
        """`[texts, classes]`. `observe` is told the size of each group that is queued."""

        def arrays_of(batch: TextBatch) -> tuple[NDArray[Any], NDArray[Any]]:
            filled = [framed(texts[i], self.eos) for i in np.resize(*batch).tolist()]
            return in_windows(filled, -(-max(map(len, filled)) // WINDOW), WINDOW)

        head = subset(params, [KERNEL, BIAS])
        empty = cache(self._empty)
        queued = []
        for batch, tensors in feed_arrays(self._batches(texts), arrays_of):
            ids, left = map(tf.unstack, tensors)
            pools, state = empty(batch.rows)
            for window in zip(ids, left, strict=True):
                pools, state = self._window(params, *window, pools, state)
            queued.append((batch.texts, self._head(head, pools, left[0])))
            observe(len(batch.texts))
        result = np.empty((len(texts), self.spec.classes), np.float32)
        for some, log_probs in queued:
            result[some] = log_probs.numpy()[: len(some)]
        return result


def accuracy(
    reader: TextReader, replicas: Replicas, params: Sequence[Params], examples: Examples, name: str
) -> dict[str, Any]:
    """`params` are on each local device. The macro F1 leaves out classes that are neither true of
    any text nor predicted for one."""
    texts = examples.texts()
    classes = reader.spec.classes
    done = 0

    def observe(count: int) -> None:
        nonlocal done
        replicas.watchdog.heartbeat()
        show(done := done + count * replicas.processes)

    def share(index: int) -> NDArray[np.float64]:
        """For each class: the nats of its texts, how often it was predicted, and how often rightly."""
        own = slice(replicas.local[index], None, replicas.count)
        log_probs = reader.log_probs(params[index], texts[own], observe)
        labels = examples.labels[own]
        predictions = log_probs.argmax(1)
        sums = np.zeros((3, classes))
        np.add.at(sums[0], labels, -log_probs[np.arange(len(labels)), labels])
        np.add.at(sums[1], predictions, 1)
        np.add.at(sums[2], predictions, predictions == labels)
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
