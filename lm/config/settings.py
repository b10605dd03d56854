"""Every setting: the groups, and then `Config`. A cell, head, optimizer or schedule declares its own."""

import codecs
import os
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)
from pydantic.fields import FieldInfo

from lm.model.cells import CELL
from lm.model.heads import HEAD
from lm.model.spec import DropoutRates, Model
from lm.optim.optimizers import OPTIMIZER
from lm.optim.schedules import SCHEDULE
from lm.util.setting import (
    MAX_VOCABULARY,
    Fraction,
    Group,
    GroupWithParts,
    Rate,
    Regex,
    Slot,
    with_parts,
)

MAX_SOURCES = 1000
MAX_LOSS_SCALE = 2.0**24
MAX_SUGGESTIONS = 100
LEGACY_SPLITS = {"hold_out": "end", "max_overlap": 1.0}
"""How a run of format 1 or 2 got its splits, and gets them again."""
Name = Annotated[str, Field(min_length=1), BeforeValidator(str)]
VocabularySize = Annotated[int, Field(ge=3, le=MAX_VOCABULARY)]
Scale = Annotated[float, Field(gt=0, le=MAX_LOSS_SCALE)]
Suggestions = Annotated[int, Field(ge=1, le=MAX_SUGGESTIONS)]
Location = Annotated[
    str,
    Field(min_length=1),
    BeforeValidator(lambda v: os.path.expanduser(v) if isinstance(v, str | os.PathLike) else v),
]
ExportFormat = Literal[
    "savedmodel",
    "keras",
    "litert",
    "litert_int8",
    "onnx",
    "onnx_int8",
    "sherpa_offline",
    "sherpa_online",
]


class Data(Group):
    train: str | None = None
    """Glob for the training files inside data_root; unset, they are found by name"""
    valid: str | None = None
    """Glob for the validation files"""
    test: str | None = None
    """Glob for the test files"""
    mix: (
        Annotated[dict[Name, PositiveFloat], Field(min_length=1, max_length=MAX_SOURCES)] | None
    ) = None
    """Several corpora with their shares of the training tokens, as in {"general/": 0.8, "clinic.txt": 0.2}"""
    text_field: str = "text"
    """The field or column that holds the text in JSON Lines, CSV, TSV, parquet and TFRecords"""
    label_field: str = "label"
    """The field or column that holds the class"""
    label_pattern: Regex | None = None
    """With a file for each text: its class is this pattern's first group in its path, not its folder"""
    valid_share: Annotated[float, Field(gt=0, le=0.5)] = 0.1
    """Without a validation split, a classifier holds out this share of each class"""
    sentences: bool = False
    """Reset the state at each line, in training and evaluation"""
    carry_state: bool = True
    """Carry the state from one training window to the next"""
    shuffle: bool = False
    """Shuffle the windows each epoch; needs data.carry_state=false"""
    random_offset: bool = True
    """Start each epoch at another place in the corpus"""
    varied_windows: bool = False
    """Vary the window length around bptt, and the learning rate with it (AWD-LSTM)"""
    subword_dropout: NonNegativeFloat = 0.0
    """In training, a piece that the text has n times is split with probability this / (this + n)"""
    max_train_tokens: PositiveInt | None = None
    """Use only the start of the training split"""
    max_valid_tokens: PositiveInt | None = None
    """Use only the start of the validation split"""
    max_held_out_bytes: PositiveInt = 2_000_000
    """A split that is held out of the text takes a twentieth, and at most this much"""
    hold_out: Literal["blocks", "end"] = "blocks"
    """Running text without splits gives them in blocks from all over it, or from its end"""
    max_overlap: Fraction = 0.1
    """Refuse a given split if more of it is in the training text; 1 also leaves copies of our own splits"""

    @model_validator(mode="after")
    def _shuffled_windows_are_alike(self) -> Self:
        if self.shuffle and (self.carry_state or self.varied_windows):
            raise ValueError("shuffle needs data.carry_state=false and data.varied_windows=false")
        return self

    @model_validator(mode="after")
    def _sources_have_their_own_splits(self) -> Self:
        if self.mix and (self.train or self.valid or self.test):
            raise ValueError(
                "each source of data.mix has its own splits, so drop data.train, data.valid and data.test"
            )
        return self


class Tokenization(Group):
    kind: Literal["word", "char", "sentencepiece"] = "word"
    """How text is tokenized"""
    min_count: PositiveInt = 1
    """Rarer words or characters become <unk>"""
    vocab_size: VocabularySize | None = None
    """The most words or characters to keep; SentencePiece's exact size (unset: up to 8,000)"""
    hard_vocab_limit: bool = True
    """With false, a text that has too few pieces for vocab_size gets fewer, and a large alphabet more"""
    vocabulary: str | None = None
    """A file with one word a line, to use as the vocabulary"""
    algorithm: Literal["unigram", "bpe"] = "unigram"
    """SentencePiece's algorithm"""
    model: str | None = None
    """A SentencePiece model to use in place of training one"""
    replacements: tuple[tuple[Regex, str], ...] = ()
    """(pattern, replacement) pairs applied to the text first"""
    split_sentences: bool = False
    """Read a corpus as running text, and put each sentence on a line of its own"""
    spell_out: bool = False
    """Write numbers as words; in English also titles such as Mr., and signs such as % and $"""
    drop_punctuation: bool = False
    """Keep only letters, digits and the apostrophes within words"""
    case: Literal["keep", "upper", "lower"] = "keep"
    """Fold the text's letter case"""
    language: Annotated[str, Field(pattern=r"^[a-z]{2,3}(_[A-Z]{2})?$")] = "en"
    """The language's code, for split_sentences and spell_out"""

    @model_validator(mode="after")
    def _files_fit_the_kind(self) -> Self:
        if self.model and self.kind != "sentencepiece":
            raise ValueError("tokenizer.model needs tokenizer.kind=sentencepiece")
        if self.vocabulary and self.kind != "word":
            raise ValueError("tokenizer.vocabulary needs tokenizer.kind=word")
        return self


class Classification(Group):
    pooling: Annotated[tuple[Literal["last", "mean", "max"], ...], Field(min_length=1)] = (
        "last",
        "mean",
        "max",
    )
    """What the classes are read from: any of the last, mean and max of the top layer's outputs"""
    max_tokens: PositiveInt = 2048
    """Of a longer text, training reads only this many at the end. In use all of it is read"""
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Each layer, and last the word vectors, learns at this share of the rate of what is above it"""


class Larc(Group):
    eta: PositiveFloat | None = None
    """Trust coefficient of layer-wise adaptive rate control; unset is off"""
    mode: Literal["clip", "scale"] = "clip"
    """Cap each variable's rate at the learning rate, or scale it freely"""
    min_update: NonNegativeFloat = 1e-7
    """The least factor on a gradient"""
    epsilon: NonNegativeFloat = 1e-7
    """Added to the gradient's norm"""


@with_parts
class OptimizerSettings(GroupWithParts):
    slots = (OPTIMIZER,)

    kind: Annotated[str, OPTIMIZER] = "adam"
    """The optimizer; muon takes the recurrent layers' matrices and leaves the rest to Adam"""
    learning_rate: NonNegativeFloat = 1e-3
    """The rate at the schedule's peak"""
    weight_decay: NonNegativeFloat | None = None
    """Decoupled decay of matrices and tables, times the rate; unset: 0.01 for adamw, else 0"""
    gradient_scale: PositiveFloat = 1.0
    """Multiply the mean loss's gradient by this"""
    l2: NonNegativeFloat = 0.0
    """Add this times a matrix or table to its gradient"""
    l2_variables: Regex = ""
    """Which variables l2 reaches, by the start of the name"""
    freeze: Regex | None = None
    """Variables to leave as they are, by the start of the name, as in 'layer_0|output'"""
    larc: Larc = Larc()

    @property
    def decay(self) -> float:
        if self.weight_decay is None:
            return OPTIMIZER.of(self).default_weight_decay
        return self.weight_decay


@with_parts
class ScheduleSettings(GroupWithParts):
    slots = (SCHEDULE,)

    kind: Annotated[str, SCHEDULE] = "constant"
    """How the learning rate falls"""
    warmup_steps: NonNegativeInt = 0
    """The rate rises linearly over these steps"""
    max_lr: PositiveFloat | None = None
    """A cap on the rate"""
    plateau_patience: PositiveInt | None = None
    """Lower the rate after this many validations without a new best"""
    plateau_factor: Rate = 0.25
    """The factor on the rate at each plateau"""
    stop_patience: PositiveInt | None = None
    """Stop after this many validations without a new best"""
    min_gain: NonNegativeFloat = 0.0
    """For plateaus and early stopping, a new best must lower the loss by more than this"""


class Averaging(Group):
    kind: Literal["none", "moving", "asgd"] = "none"
    """Evaluate and export an exponential moving average (EMA) of the weights, or averaged SGD's plain mean"""
    decay: Rate = 0.999
    """Decay of the EMA"""
    patience: PositiveInt = 5
    """asgd starts once validation is worse than the best of more than this many checks ago"""
    start_step: NonNegativeInt | None = None
    """asgd starts at this step, if it has not begun"""


class LossScale(Group):
    initial: Scale = 2.0**16
    """The first scale of Backoff and LogMax"""
    minimum: Scale = 1.0
    """The least scale"""
    maximum: Scale = MAX_LOSS_SCALE
    """The greatest scale"""
    factor: Annotated[float, Field(gt=1)] = 2.0
    """The scale falls by this on overflow, and Backoff grows by it"""
    window: PositiveInt = 2000
    """Clean steps before Backoff grows"""
    log_max: PositiveFloat = 16.0
    """LogMax aims the largest gradient at 2 to this power"""
    beta1: Rate = 0.99
    """LogMax's decay for the mean"""
    beta2: Rate = 0.999
    """LogMax's decay for the variance"""
    deviations: NonNegativeFloat = 3.09
    """LogMax's margin"""
    max_skips: PositiveInt = 50
    """Stop after this many skipped steps in a row"""


class ClusterSettings(Group):
    timeout: PositiveFloat = 600.0
    """Seconds that a process waits for the others before it exits"""
    commit_steps: PositiveInt = 100
    """An elastic job keeps its state in memory this often: the most steps that a lost rank costs"""
    wire_dtype: Literal["float32", "float16"] = "float32"
    """How gradients travel; float16 turns loss scaling on"""
    reduction: Literal["nccl", "copy"] = "nccl"
    """How the two Mirrored strategies sum between GPUs"""


class Eval(Group):
    carry_state: bool = True
    """Carry the state between windows; false starts every window from zero"""
    bptt: PositiveInt | None = None
    """Without carried state: the windows' length, if not the training one"""
    streams: PositiveInt = 16
    """The split is read as this many streams, whatever the hardware"""
    keystrokes: Suggestions | None = None
    """Also type the text with so many suggestions of words, and give the share of keystrokes saved"""
    cache_size: Annotated[int, Field(ge=0, le=100_000)] = 0
    """Tokens in the neural cache, for --mode=eval; 0 is off"""
    cache_theta: NonNegativeFloat | None = None
    """The cache's sharpness; unset, it is tuned on the validation split"""
    cache_lambda: Rate | None = None
    """The cache's share of the mixture; unset, it is tuned"""
    dynamic: bool = False
    """Dynamic evaluation, for --mode=eval"""
    dynamic_window: PositiveInt = 32
    """Tokens between dynamic evaluation's updates"""
    dynamic_rate: NonNegativeFloat | None = None
    """Dynamic evaluation's learning rate; unset, it is tuned on the validation split"""
    dynamic_decay: Rate | None = None
    """Dynamic evaluation's pull toward the trained weights; unset, it is tuned"""
    dynamic_limit: PositiveFloat | None = None
    """The most that dynamic evaluation's update moves a weight; unset, it is tuned"""


class Generate(Group):
    prompts: tuple[str, ...] = ("",)
    """Texts to continue, when neither --prompt nor --input is given"""
    max_tokens: PositiveInt = 100
    """Tokens to add to each prompt"""
    temperature: NonNegativeFloat = 1.0
    """Divides the log-probabilities before the draw; 0 is greedy"""
    top_k: PositiveInt | None = None
    """Draw among this many likeliest tokens"""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Draw among the fewest tokens that hold this much probability"""
    stop_at_eos: bool = False
    """Stop at the first end of line"""
    start_of_line: bool = True
    """Read an end of line before the prompt"""


class Complete(Group):
    k: Suggestions = 3
    """Words to suggest"""
    block: str | None = None
    """A file with a word or a phrase on each line, which is never suggested"""


class Score(Group):
    format: Literal["json", "table"] | None = None
    """score prints json, or a table of surprisals. rescore prints `ID words`, or with json each best record"""
    tokens: bool = True
    """Give each token's log-probability too"""
    carry_state: bool | None = None
    """A record's lines are the context of its later ones; unset, they are if they were in training"""
    pair: tuple[str, str] | None = None
    """Score these two fields, as in good,bad, and give the share of records whose first is likelier"""
    against: str | None = None
    """Another run or export. Each result gets the difference in bits a byte: this model's less that one's"""
    lm_weight: float | None = None
    """The weight of the model's log-probability; unset, each weight is the tuned one or else a default"""
    length_bonus: float | None = None
    """Added for each word"""
    unknown_penalty: float | None = None
    """Taken off for each word that training never saw"""
    graph_weight: float | None = None
    """The weight of the recogniser's own language model, in Kaldi's lists"""
    ngram: str | None = None
    """An n-gram model, as an ARPA file or in KenLM's binary form, whose score is added"""
    ngram_weight: float | None = None
    """The weight of the n-gram model's log-probability"""
    frequency_discount: float | None = None
    """How much of the log-probability that the tokens have by frequency alone is taken off"""
    bigram_discount: float | None = None
    """How much of the log-probability that each token has after only the one before it is taken off"""
    beam: Annotated[float, Field(gt=0)] | None = None
    """Faster, and not exact: leave out what a bigram estimate puts this many nats behind, such as 5"""


class Export(Group):
    formats: tuple[ExportFormat, ...] | None = None
    """Any of savedmodel, keras, litert, litert_int8, onnx, onnx_int8, sherpa_offline and sherpa_online;
    unset, all that can be written"""
    tokens: str | None = None
    """A sherpa-onnx recogniser's tokens.txt, whose ids the two sherpa formats use"""
    folder: str | None = None
    """Where to write; unset, export/ in the run folder"""
    check: str | None = None
    """A file of private lines or records, in any form that --input reads. Nothing is exported if a
    file would hold one, or the model recites one"""
    keep_replacements: bool = False
    """Ship the tokenizer.replacements that spell out text, which is often what they were to hide"""
    drop_replacements: bool = False
    """Leave those replacements out, and apply them to the export's input yourself"""


class Config(Group):
    """Every setting of a run. Groups are given as dicts: `Config(model={"layers": [512]})`."""

    task: Literal["language_model", "classifier"] = "language_model"
    """Predict the next token, or a text's class"""
    derive: bool = False
    """Derive all that is not given from the text, the budget and the devices, as `auto` does"""
    logdir: Location | None = None
    """The run folder. To use a model, also an export: a folder, an archive or a URL"""
    mirror: Location | None = None
    """A folder or URL, such as s3://bucket/run, to which the run is copied, and from which it resumes"""
    data_root: Location | None = None
    """The corpus: a folder, file, archive or URL, or wikitext-2, wikitext-103 (add -raw for raw)"""
    processed_data_folder: Location | None = None
    """Where prepared ids are kept; unset, under data/"""
    encoding: str = "utf-8"
    """The text's encoding"""

    device: Literal["auto", "gpu", "cpu"] = "auto"
    """auto takes GPUs if there are any"""
    num_gpus: Annotated[int, Field(ge=1, le=256)] | None = None
    """Replicas in this process (logical CPUs with --device=cpu); unset, every GPU, else one CPU"""
    gpu_ids: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)] | None = None
    """Which of the visible GPUs to use"""
    use_horovod: bool = False
    """One replica in each launched process, summed by Horovod"""
    use_cudnn: bool = True
    """On a GPU, let cuDNN run the layers that it can; false runs them in the compiled loop"""
    use_cpp_kernels: bool = True
    """On a CPU, train with the kernels that `lstm-lm-kernels` has built; false uses the compiled loop"""
    use_int8: bool = False
    """With an export folder as logdir, run model-int8.onnx"""

    batch_size_per_gpu: PositiveInt = 32
    """Rows a replica; with global_batch_size, the most that it takes at once"""
    global_batch_size: PositiveInt | None = None
    """Rows a step, on any number of replicas; unset, replicas x batch_size_per_gpu x iter_size"""
    eval_batch_size_per_gpu: PositiveInt = 64
    """The most rows a replica evaluates at once; it does not change the result"""
    bptt: PositiveInt = 64
    """Window length"""
    iter_size: PositiveInt = 1
    """Steps of gradient accumulation"""

    max_steps: PositiveInt | None = None
    """The run's length in steps"""
    num_epochs: PositiveFloat | None = None
    """The run's length in epochs; one epoch if no length is set"""
    train_minutes: PositiveFloat | None = None
    """The run's length in minutes: the speed is measured at the start, and fixes the number of steps"""
    max_minutes: PositiveFloat | None = None
    """Save and stop after this much wall-clock time; the run can be continued"""

    always_validate: bool = False
    """Validate, and keep the best model, in the mode train too"""
    eval_steps: PositiveInt | None = None
    """Steps between validations in train_eval; unset, once an epoch"""
    eval_growth: Fraction = 0.0
    """Validate ever less often: leave out those within this share of the run so far after the last"""
    print_loss_steps: PositiveInt | None = 100
    """Steps between training lines in the log and the metrics"""
    save_checkpoint_steps: PositiveInt | None = 1000
    """Steps between checkpoints; the last step is always saved"""
    num_checkpoints: PositiveInt = 3
    """Checkpoints to keep, besides the best"""
    restore_best_checkpoint: bool | Literal["always"] = True
    """Use the better of best.npz and a later checkpoint that training never validated. false takes the
    latest. always takes best.npz, and so does this flag in a command that uses a run"""

    dtype: Literal["float32", "mixed", "mixed_bfloat16"] = "float32"
    """Precision of the products in training; mixed is float16"""
    loss_scaling: Literal["Backoff", "LogMax"] | Scale = "Backoff"
    """Backoff, LogMax or a fixed scale; used with float16"""
    max_grad_norm: PositiveFloat | None = None
    """Clip the summed gradient to this global norm"""

    random_seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Seeds the weights, batches, dropout and generation"""
    load_model: Location | None = None
    """A run or an export whose weights this one starts from; an export may be an archive or a URL"""
    keep_tokenizer: bool = True
    """With load_model, keep that run's tokenizer; if false, known words keep their rows"""

    data: Data = Data()
    tokenizer: Tokenization = Tokenization()
    model: Model = Model()
    classifier: Classification = Classification()
    dropout: DropoutRates = DropoutRates()
    optimizer: OptimizerSettings = OptimizerSettings()
    schedule: ScheduleSettings = ScheduleSettings()
    averaging: Averaging = Averaging()
    loss_scale: LossScale = LossScale()
    cluster: ClusterSettings = ClusterSettings()
    eval: Eval = Eval()
    generate: Generate = Generate()
    score: Score = Score()
    complete: Complete = Complete()
    export: Export = Export()

    @property
    def scales_loss(self) -> bool:
        return self.dtype == "mixed" or self.cluster.wire_dtype == "float16"

    @property
    def users_parts(self) -> dict[Slot[Any], str]:
        return self.model.users_parts | self.optimizer.users_parts | self.schedule.users_parts

    @property
    def names_text(self) -> bool:
        """Otherwise its corpus is one that is prepared already."""
        return bool(self.data_root or self.data.mix)

    @field_validator("encoding")
    @classmethod
    def _is_a_text_encoding(cls, name: str) -> str:
        try:
            "".encode(name)
            return codecs.lookup(name).name
        except LookupError:
            raise ValueError("unknown encoding; try utf-8, utf-16, cp1252 or shift_jis") from None

    @field_validator("loss_scaling", mode="before")
    @classmethod
    def _in_any_letter_case(cls, value: Any) -> Any:
        return {"backoff": "Backoff", "logmax": "LogMax"}.get(str(value).lower(), value)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.max_steps and self.num_epochs:
            raise ValueError("give max_steps or num_epochs, not both")
        if self.gpu_ids and len(set(self.gpu_ids)) < len(self.gpu_ids):
            raise ValueError("gpu_ids names a GPU twice")
        if self.gpu_ids and self.num_gpus not in (None, len(self.gpu_ids)):
            raise ValueError("num_gpus differs from the length of gpu_ids; give only one of them")
        if self.loss_scale.minimum > self.loss_scale.maximum:
            raise ValueError("loss_scale.minimum is above loss_scale.maximum")
        return self


def _fields(group: type[Group], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in group.model_fields.items():
        if isinstance(field.default, Group):
            yield from _fields(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field


FIELDS = dict(_fields(Config))
"""Our own settings, by dotted name."""
SLOTS: dict[str, Slot[Any]] = {x.name: x for x in (CELL, HEAD, OPTIMIZER, SCHEDULE)}


def flatten(settings: Mapping[str, Any], separator: str = ".", above: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, Mapping) and f"{above}{name}" not in FIELDS:
            flat |= flatten(value, separator, f"{above}{name}{separator}")
        else:
            flat[f"{above}{name}"] = value
    return flat
