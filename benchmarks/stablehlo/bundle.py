"""A run folder that has, in stablehlo.npz, its programs and all that they need to start."""

import json
from pathlib import Path

import numpy as np

from benchmarks.numpy_batches import BatchBuilder
from lm.model.spec import model_spec
from lm.runs.folder import RunFolder
from lm.storage import atomic_file, check_format

FORMAT = 1
NAME = "stablehlo.npz"
EVALUATION_WINDOW = 32


def leaves(nest):
    """A batch's arrays, in the order in which a program takes them."""
    if isinstance(nest, tuple):
        return [leaf for each in nest for leaf in leaves(each)]
    return [] if nest is None else [nest]


def step_name(dtype, batch):
    """Each shape has a program of its own."""
    return f"step {dtype} {[each.shape for each in leaves(batch)]}"


def for_the_loop(batch):
    """Only cuDNN needs more of the lines than where they start."""
    lines = batch.microbatches.lines and batch.microbatches.lines._replace(
        places=None, lengths=None
    )
    return batch._replace(microbatches=batch.microbatches._replace(lines=lines))


def widest(batch, vocab_size):
    """Padded to the most that any batch with its window could need. It serves the rare batch that
    outgrows the usual padding."""
    tokens, sample = batch.microbatches.inputs[0].size, batch.sample

    def padded(x, size, filler):
        x = x[..., :size]
        return np.pad(
            x, [(0, 0)] * (x.ndim - 1) + [(0, size - x.shape[-1])], constant_values=filler
        )

    clusters = tuple(padded(each, tokens, tokens) for each in batch.microbatches.members)
    if sample:
        most = (
            batch.microbatches.inputs.size
            + batch.microbatches.global_rows.size
            + len(sample.negatives)
        )
        sample = sample._replace(touched=padded(sample.touched, most, vocab_size))
    return batch._replace(microbatches=batch.microbatches._replace(members=clusters), sample=sample)


def write(folder, ids, facts):
    content = json.dumps({"format": FORMAT, **facts})
    with atomic_file(Path(folder, NAME)) as out:
        np.savez_compressed(out, ids=ids, facts=np.frombuffer(content.encode(), np.uint8))


class Bundle:
    def __init__(self, folder):
        self.run = RunFolder(folder)
        self.config, self.corpus = self.run.config, self.run.corpus
        with np.load(self.run.path / NAME) as stored:
            ids, facts = stored["ids"], json.loads(stored["facts"].tobytes())
        check_format(facts["format"], FORMAT, self.run.path / NAME)
        self.spec = model_spec(self.config.model, len(self.corpus.counts))
        self.programs, self.states = facts["programs"], facts["states"]
        eos = self.corpus.tokenizer.eos
        self.builder = BatchBuilder(self.config, self.spec.layout, ids, self.corpus.counts, eos, 1)
