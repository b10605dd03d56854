"""How the output vocabulary is laid out, which both the host batches and the model follow."""

from dataclasses import dataclass

from lm.config.groups import Model


@dataclass(frozen=True)
class Band:
    """Ids `start` to `stop`, with vectors of `width`. Its variables' names end in `suffix`."""

    start: int
    stop: int
    width: int
    suffix: str

    @property
    def size(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class Layout:
    vocab_size: int
    softmax: str
    bands: tuple[Band, ...]
    """One band, or the adaptive softmax's shortlist and then its clusters."""
    num_sampled: int
    note: str

    @property
    def clusters(self) -> tuple[Band, ...]:
        return self.bands[1:]


def output_width(model: Model) -> int:
    return model.embedding_size if model.projection or model.tied else model.layers[-1]


def layout(model: Model, vocab_size: int) -> Layout:
    """Cutoffs and sample counts past the vocabulary's end are dropped."""
    softmax, note = model.softmax, ""
    cutoffs = [cutoff for cutoff in model.cutoffs if cutoff < vocab_size and softmax == "adaptive"]
    if softmax == "adaptive" and len(cutoffs) < len(model.cutoffs):
        note = f"Cutoffs past the vocabulary of {vocab_size:,} are dropped, leaving {cutoffs}."
    if softmax == "sampled" and model.num_sampled >= vocab_size:
        note = f"num_sampled covers the vocabulary of {vocab_size:,}, so the softmax is full."
        softmax = "full"
    if softmax == "adaptive" and not cutoffs:
        softmax = "full"
    edges = [0, *cutoffs, vocab_size]
    widths = (max(1, int(output_width(model) / model.cluster_shrink**i)) for i in range(len(edges)))
    bands = tuple(
        Band(start, stop, width, f"_{i}" if i else "")
        for i, (start, stop, width) in enumerate(zip(edges, edges[1:], widths, strict=False))
    )
    return Layout(vocab_size, softmax, bands, model.num_sampled * (softmax == "sampled"), note)


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
