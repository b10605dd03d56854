"""A model's settings, the layers and weights that follow from them, and the weights' first values."""

import dataclasses
import math
import zlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from lm.model.cells import CELL, Cell
from lm.model.heads import HEAD, SCOPE, AdaptiveSoftmax, Cluster, Head, Layout, Negatives
from lm.model.weights import Filled, HostParams, LogUnigram, Param, Uniform, matrix
from lm.util.errors import UserError
from lm.util.setting import MAX_VOCABULARY, Group, GroupWithParts, Rate, with_parts
from lm.util.tensors import Params, Tensor, subset


@with_parts
class Model(GroupWithParts):
    slots = (CELL, HEAD)

    embedding_size: PositiveInt = 256
    """Width of the word vectors"""
    layers: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (512,)
    """Units of each recurrent layer"""
    cell: Annotated[str, CELL] = "lstm"
    """The recurrent cell; cuDNN runs lstm and gru"""
    projection: bool = False
    """Project the last layer to embedding_size; always done when a tied table needs it"""
    tied: bool = True
    """Share the input and output tables; with the adaptive softmax, these are adaptive inputs"""
    residual: bool = False
    """Add each layer's input to its output, where the widths are equal"""
    softmax: Annotated[str, HEAD] = "full"
    """The softmax used in training; evaluation is always exact"""
    spelling_vectors: Annotated[int, Field(ge=0, le=MAX_VOCABULARY)] = 0
    """In training, words that are spelt alike share parts of their vectors: so many parts in all"""
    spelling_features: Literal["word", "subword"] = "word"
    """What counts as spelt alike; subword suits SentencePiece's pieces"""
    output_bias: bool = True
    """Give the softmax a bias, started at the log unigram frequency"""
    input_scale: PositiveFloat = 1.0
    """Multiply the word vectors by this on the way in"""
    init_scale: PositiveFloat = 0.1
    """Tables start uniform within plus or minus this"""
    longest_memory: Annotated[float, Field(ge=2)] | None = None
    """A third of each layer's units start with gates that remember from 2 to this many tokens"""


class DropoutRates(Group):
    input: Rate = 0.0
    """Dropout on the word vectors"""
    hidden: Rate = 0.0
    """Dropout between layers"""
    last_hidden: Rate | None = None
    """Dropout before the last layer, if that differs"""
    output: Rate = 0.0
    """Dropout on the last layer's output"""
    locked: bool = True
    """Dropout on activations keeps one mask for a whole window"""
    word: Rate = 0.0
    """Dropout on whole words of the input table"""
    table: Rate = 0.0
    """Dropout on single elements of the input table"""
    weight: Rate = 0.0
    """Dropout on the recurrent weights (weight drop)"""
    input_weight: Rate = 0.0
    """Dropout on each layer's input weights"""
    candidate: Rate = 0.0
    """Dropout on the cell's candidate values (keeps cuDNN off)"""
    activation_penalty: NonNegativeFloat = 0.0
    """Weight of the last layer's mean square (AWD-LSTM's alpha)"""
    temporal_penalty: NonNegativeFloat = 0.0
    """Weight of the last layer's mean square change (AWD-LSTM's beta)"""


INPUT_TABLE, PROJECTION, SPELLING = "input/table", "projection/kernel", "output/spelling"


@dataclass(frozen=True)
class Layer:
    name: str
    units: int
    params: tuple[Param, ...]
    """Under the cell's own names for them."""
    state_sizes: tuple[tuple[str, int], ...]
    residual: bool

    def full_name(self, param: Param) -> str:
        return f"{self.name}/{param.name}"


@dataclass(frozen=True)
class ModelSpec:
    settings: Model
    cell: Cell
    head: Head
    layout: Layout
    layers: tuple[Layer, ...]
    params: Mapping[str, Param] = dataclasses.field(hash=False)
    """The order is that of checkpoints and of sums, and the names seed the first values."""

    @property
    def sparse(self) -> tuple[str, ...]:
        """The weights of which a training step needs only the entries of the words it touches."""
        cluster = self.layout.clusters[0]
        names = (INPUT_TABLE, cluster.table, cluster.bias) if self.layout.num_sampled else ()
        return tuple(name for name in names if name in self.params)

    @property
    def in_training(self) -> Mapping[str, Param]:
        """`params`, and the spelling vectors if there are any. Those start at zero."""
        shape = (self.settings.spelling_vectors, self.layout.clusters[0].width)
        if not shape[0] or isinstance(self.head, AdaptiveSoftmax):
            return self.params
        return {**self.params, SPELLING: Param(SPELLING, shape, "table", Filled())}

    @property
    def softmaxes(self) -> tuple[Cluster, ...]:
        """The clusters of words among which the model chooses."""
        return self.layout.clusters

    def rate_factor(self, name: str) -> float:
        """On this weight's learning rate."""
        return 1.0

    def head_params(self, params: Params) -> Params:
        return subset(params, (name for name in self.params if name.startswith(SCOPE)))

    def _unscoped(self, params: Params) -> Params:
        return Params({name.removeprefix(SCOPE): x for name, x in self.head_params(params).items()})

    def log_probs(self, params: Params, hidden: Tensor) -> Tensor:
        """The head's own equations: `[N, vocabulary]`."""
        return self.head.log_probs(self._unscoped(params), hidden)

    def token_losses(
        self, params: Params, hidden: Tensor, targets: Tensor, negatives: Negatives | None
    ) -> Tensor:
        own = self._unscoped(params)
        return self.head.token_losses(own, hidden, targets, negatives)

    @property
    def state_size(self) -> int:
        return sum(size for layer in self.layers for _, size in layer.state_sizes)

    def size(self, name: str) -> int:
        """Zero for a weight that this model lacks."""
        return math.prod(self.params[name].shape) if name in self.params else 0

    def flops_per_token(self, counts: NDArray[np.int64]) -> float:
        """In training: six for each weight that a token meets in a matrix product."""
        first = self.layout.clusters[0]
        matrices = [x.full_name(p) for x in self.layers for p in x.params if p.is_matrix]
        met = float(sum(map(self.size, [*matrices, PROJECTION])))
        met += self.layout.num_sampled * first.width or self.size(first.table)
        for cluster in self.layout.tail:
            share = counts[cluster.start : cluster.stop].sum() / counts.sum()
            met += share * (self.size(cluster.table) + self.size(cluster.projection))
        return 6 * met

    def check_fits(self, weights: Mapping[str, Any]) -> None:
        if difference := first_difference(self.params, weights):
            name, wanted, found = difference
            raise UserError(
                f"The model settings do not fit this run's checkpoint: its {name} is {found}, and "
                f"theirs is {wanted}. Drop any --model or --classifier flags. Without them, run.json "
                "is damaged or the checkpoint is another run's."
            )


def first_difference(
    params: Mapping[str, Param], weights: Mapping[str, Any]
) -> tuple[str, object, object] | None:
    """A weight's name, the shape that it should have, and the one that it has."""
    for name in {**params, **weights}:
        wanted, found = (tuple(x[name].shape) if name in x else "absent" for x in (params, weights))
        if wanted != found:
            return name, wanted, found
    return None


def model_spec(model: Model, vocab_size: int) -> ModelSpec:
    cell = CELL.of(model)
    head = HEAD.of(model)
    params = []
    layers = []
    width = model.embedding_size
    if not model.tied:
        params.append(Param(INPUT_TABLE, (vocab_size, width), "table", Uniform(model.init_scale)))
    for number, units in enumerate(model.layers):
        own = tuple(cell.params(width, units))
        state = tuple(cell.state_sizes(units).items())
        outputs = state[0][1]
        layer = Layer(f"layer_{number}", units, own, state, model.residual and outputs == width)
        params += [dataclasses.replace(param, name=layer.full_name(param)) for param in own]
        layers.append(layer)
        width = outputs
    if model.projection or (model.tied and width != model.embedding_size):
        params.append(matrix(PROJECTION, width, model.embedding_size))
        width = model.embedding_size
    output = head.layout(vocab_size, width)
    for cluster in output.clusters:
        classes = output.classes(cluster)
        shape = classes, cluster.width
        params.append(Param(cluster.table, shape, "table", Uniform(model.init_scale)))
        if model.output_bias:
            params.append(Param(cluster.bias, (classes,), "bias", LogUnigram(cluster.number)))
        if cluster.width != width:
            params.append(matrix(cluster.projection, width, cluster.width))
    params += [dataclasses.replace(x, name=SCOPE + x.name) for x in head.params(width)]
    names = Counter([SPELLING, *(param.name for param in params)])
    if twice := [name for name, count in names.items() if count > 1]:
        raise UserError(
            f"Two weights are named {twice[0]}. Give one in your cell or head another name."
        )
    return ModelSpec(model, cell, head, output, tuple(layers), {x.name: x for x in params})


# The weights' first values. They are drawn on the host, so that every device starts alike.


def _chrono_init(gates: NDArray[np.float32], signs: NDArray[np.int64], longest: float) -> None:
    """After Tallec and Ollivier (2018): at a bias of log n, a state fades over about n tokens."""
    spans = np.geomspace(2, longest, gates.shape[1] // 3)
    gates[signs != 0, : len(spans)] = signs[signs != 0, None] * np.log(spans)


def initial_params(spec: ModelSpec, counts: NDArray[np.int64], seed: int) -> HostParams:
    """`counts` are each word's in the training text."""
    by_cluster = [counts[cluster.start : cluster.stop] + 1.0 for cluster in spec.layout.clusters]
    by_cluster[0] = np.append(by_cluster[0], [cluster.sum() for cluster in by_cluster[1:]])
    values = {}
    for name, param in spec.params.items():
        values[name] = value = np.empty(param.shape, np.float32)
        match param.init:
            case Uniform(limit):
                random = np.random.default_rng([seed, zlib.crc32(name.encode())])
                random.random(dtype=np.float32, out=value)
                value -= 0.5
                value *= 2 * limit
            case Filled(parts, memory):
                gates = value.reshape(len(parts), -1)
                gates[:] = np.array(parts)[:, None]
                if memory and spec.settings.longest_memory:
                    _chrono_init(gates, np.array(memory), spec.settings.longest_memory)
            case LogUnigram(cluster):
                value[:] = np.log(by_cluster[cluster] / by_cluster[cluster].sum())
    return HostParams(values)
