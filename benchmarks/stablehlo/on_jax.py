"""An exported run's state on JAX's first device, and the programs that act on it."""

import functools
import itertools
import os
import re

import jax
import jax.extend
import numpy as np

from benchmarks.stablehlo.bundle import EVALUATION_WINDOW, for_the_loop, leaves, step_name, widest
from lm.evaluation.segments import inputs_for, segments_of
from lm.model.spec import SPELLING, initial_params
from lm.runs.checkpoints import as_model

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch may share the GPU.
jax.config.update("jax_enable_x64", True)


def _in_place(text, count):
    """Let each of the first `count` results take the memory of the argument with its number."""
    head, main, rest = text.partition("@main(")
    mark = r"%arg\1: \2 {tf.aliasing_output = \1 : i32}"
    return head + main + re.sub(r"%arg(\d+): (tensor<[^>]*>)( {[^}]*})?", mark, rest, count=count)


class OnJax:
    def __init__(self, bundle, dtype):
        self.bundle, self.dtype, self.described = bundle, dtype, bundle.states[dtype]
        self._program = functools.cache(self._compiled)
        weights = initial_params(bundle.spec, bundle.corpus.counts, bundle.config.random_seed)
        self.load(
            {
                key: weights[key.partition("/")[2]]
                if key.startswith(("weights/", "average/")) and not key.endswith(SPELLING)
                else np.full(
                    [x["shape"][0] - 1, *x["shape"][1:]] if x["sparse"] else x["shape"], x["row"]
                )
                for key, x in self.described.items()
            }
        )

    def _compiled(self, name):
        text = self.bundle.programs[name]
        text = _in_place(text, len(self.state)) if name.startswith("step") else text
        return jax.extend.backend.get_backend().compile_and_load(text, jax.devices()[:1])

    def load(self, arrays):
        """From a checkpoint's, which lack the padding row."""
        self.state = {}
        for key, x in self.described.items():
            value = np.asarray(arrays[key], x["dtype"])
            value = np.concatenate([value, np.zeros_like(value[:1])]) if x["sparse"] else value
            self.state[key] = jax.numpy.array(value.reshape(x["shape"]))

    def step(self, batch, rate, averaging=False):
        """Launch it. Nothing waits for the device."""
        batch = for_the_loop(batch)
        if step_name(self.dtype, batch) not in self.bundle.programs:
            batch = widest(batch, self.bundle.spec.layout.vocab_size)
        rate *= batch.microbatches.inputs.shape[1] / self.bundle.config.bptt
        given = jax.device_put([*leaves(batch), np.float32(rate), np.float32(averaging)])
        after = self._program(step_name(self.dtype, batch)).execute([*self.state.values(), *given])
        self.state = dict(zip(self.state, after, strict=True))

    def mean_loss(self):
        """Since the last call. This waits for the device."""
        total, steps = (float(self.state[key]) for key in ("log/loss_sum", "log/steps"))
        self.state |= {key: jax.numpy.zeros(()) for key in ("log/loss_sum", "log/steps")}
        return total / steps if steps else float("nan")

    def model(self):
        weights = self._program("model").execute(list(self.state.values()))
        return dict(zip(self.bundle.spec.params, weights, strict=True))

    def model_on_host(self):
        return as_model({name: np.array(value) for name, value in self.model().items()})

    def snapshot(self):
        """A checkpoint's arrays."""
        arrays = {}
        for key, value in self.state.items():
            value = np.array(value)[:-1] if self.described[key]["sparse"] else np.array(value)
            arrays[key] = (
                value.reshape(-1, value.shape[-1]) if key.startswith("carried/") else value
            )
        differs = any(key in ("clock", "spelling") or key.startswith("average/") for key in arrays)
        return arrays | self.model_on_host() if differs else arrays

    def validation_loss(self):
        config, corpus, spec = self.bundle.config, self.bundle.corpus, self.bundle.spec
        ids, eos = corpus.ids("valid")[: config.data.max_valid_tokens], corpus.tokenizer.eos
        segments, rows = segments_of(ids, config, eos), self.bundle.programs["evaluation rows"]
        segments = segments[np.argsort(np.diff(segments)[:, 0], kind="stable")]
        weights, run, results = list(self.model().values()), self._program("evaluation").execute, []
        sizes = [size for _, size in itertools.chain(*(x.state_sizes for x in spec.layers))]
        for first in range(0, len(segments), rows):
            group = segments[first : first + rows]
            starts, stops = np.pad(group, [(0, rows - len(group)), (0, 0)]).T
            state = [jax.numpy.zeros((rows, size), np.float32) for size in sizes]
            for offset in range(0, max(stops - starts), EVALUATION_WINDOW):
                positions = starts + offset + np.arange(EVALUATION_WINDOW)[:, None]
                real = positions < stops
                given = [
                    inputs_for(ids, positions * real, eos),
                    ids[positions * real].astype(np.int64),
                ]
                log_probs, *state = run([*weights, *jax.device_put(given), *state])
                results.append((log_probs, real))
        return -sum(np.asarray(x)[real].sum(dtype=np.float64) for x, real in results) / len(ids)
