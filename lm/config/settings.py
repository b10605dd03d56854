"""The top-level settings of a run."""

import codecs
import os
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)
from pydantic.fields import FieldInfo

from lm.config.data import FOR_CLASSES, FROM_FILES, OF_FILES, Classification, Data, Tokenization
from lm.config.training import (
    ON_GPUS,
    SCALED,
    WITHOUT_HOROVOD,
    Averaging,
    ClusterSettings,
    LossScale,
    OptimizerSettings,
    Scale,
    ScheduleSettings,
)
from lm.config.using import Complete, Eval, Export, Generate, Score
from lm.model.spec import DropoutRates, Model
from lm.util.setting import FOR_TOKENS, Fraction, Group, In, Is, Needs, OneOf, Setting, walk, when
from lm.util.slots import Slot

Location = Annotated[
    str,
    Field(min_length=1),
    BeforeValidator(lambda v: os.path.expanduser(v) if isinstance(v, str | os.PathLike) else v),
]
IN_WINDOWS = Needs(
    "eval.carry_state=false", lambda c: not (c.eval.carry_state or c.eval.bptt), In.EVAL
)


class Config(Group):
    """Every setting of a run. Groups are given as dicts: `Config(model={"layers": [512]})`."""

    task: Annotated[Literal["language_model", "classifier"], In.ALL, Is.FIXED | Is.EXPORTED] = (
        "language_model"
    )
    """Predict the next token, or a text's class"""
    derive: Annotated[bool, In.PREPARING, Is.OWN | Is.UNSTORED] = False
    """Derive all that is not given from the text, the budget and the devices, as `auto` does"""
    logdir: Annotated[
        Location | None,
        In.TRAINING | In.USING,
        Is.COMMON | Is.ADDRESS | Is.OWN | Is.LOCAL | Is.UNSTORED,
    ] = None
    """The run folder. To use a model, also an export: a folder, an archive or a URL"""
    mirror: Annotated[Location | None, In.TRAINING, Is.ADDRESS | Is.OWN | Is.LOCAL] = None
    """A folder or URL, such as s3://bucket/run, to which the run is copied, and from which it resumes"""
    data_root: Annotated[Location | None, In.PREPARING, OF_FILES | Is.COMMON] = None
    """The corpus: a folder, file, archive or URL, or wikitext-2, wikitext-103 (add -raw for raw)"""
    processed_data_folder: Annotated[Location | None, In.PREPARING, Is.OWN | Is.LOCAL] = None
    """Where prepared ids are kept; unset, under data/"""
    encoding: Annotated[
        str,
        In.ALL,
        Is.READING | Is.FOR_USE | Is.OWN | Is.LOCAL,
        FROM_FILES,
        when("export.check", modes=In.EXPORT),
    ] = "utf-8"
    """The text's encoding"""

    device: Annotated[
        Literal["auto", "gpu", "cpu"], In.ON_DEVICES, Is.HARDWARE | Is.FOR_CHECKPOINTS | Is.COMMON
    ] = "auto"
    """auto takes GPUs if there are any"""
    num_gpus: Annotated[
        Annotated[int, Field(ge=1, le=256)] | None,
        In.STEPS | In.EVAL,
        Is.HARDWARE | Is.COMMON,
        OneOf("gpus"),
        WITHOUT_HOROVOD,
    ] = None
    """Replicas in this process (logical CPUs with --device=cpu); unset, every GPU, else one CPU"""
    gpu_ids: Annotated[
        Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)] | None,
        In.ON_DEVICES,
        Is.HARDWARE | Is.FOR_CHECKPOINTS,
        OneOf("gpus"),
    ] = None
    """Which of the visible GPUs to use"""
    use_horovod: Annotated[bool, In.STEPS | In.EVAL, Is.HARDWARE | Is.COMMON] = False
    """One replica in each launched process, summed by Horovod"""
    use_cudnn: Annotated[
        bool, In.STEPS | In.EVAL | In.SCORING, Is.HARDWARE | Is.FOR_CHECKPOINTS, ON_GPUS
    ] = True
    """On a GPU, let cuDNN run the layers that it can; false runs them in the compiled loop"""
    use_cpp_kernels: Annotated[
        bool, Is.HARDWARE, when("device", "auto", "cpu"), when("dtype", "float32", "mixed_bfloat16")
    ] = True
    """On a CPU, train with the kernels that `lstm-lm-kernels` has built; false uses the compiled loop"""
    use_int8: Annotated[bool, In.IN_THE_RUNTIME, Is.HARDWARE] = False
    """With an export folder as logdir, run model-int8.onnx"""

    batch_size_per_gpu: Annotated[PositiveInt, Is.COMMON] = 32
    """Rows a replica; with global_batch_size, the most that it takes at once"""
    global_batch_size: PositiveInt | None = None
    """Rows a step, on any number of replicas; unset, replicas x batch_size_per_gpu x iter_size"""
    eval_batch_size_per_gpu: Annotated[
        PositiveInt, In.VALIDATING | In.SCORING, Is.FOR_USE | Is.LOCAL | Is.FOR_CHECKPOINTS
    ] = 64
    """The most rows a replica evaluates at once; it does not change the result"""
    bptt: Annotated[PositiveInt, In.STEPS | In.EVAL, Is.COMMON | Is.EXPORTED, IN_WINDOWS] = 64
    """Window length"""
    iter_size: Annotated[PositiveInt, when("global_batch_size", None)] = 1
    """Steps of gradient accumulation"""

    max_steps: Annotated[PositiveInt | None, OneOf("length"), Is.COMMON] = None
    """The run's length in steps"""
    num_epochs: Annotated[PositiveFloat | None, OneOf("length"), Is.COMMON] = None
    """The run's length in epochs; one epoch if no length is set"""
    train_minutes: Annotated[PositiveFloat | None, In.TRAINING, OneOf("length"), Is.COMMON] = None
    """The run's length in minutes: the speed is measured at the start, and fixes the number of steps"""
    max_minutes: Annotated[PositiveFloat | None, In.TRAINING, Is.OWN | Is.LOCAL] = None
    """Save and stop after this much wall-clock time; the run can be continued"""

    always_validate: Annotated[bool, In.TRAINING] = False
    """Validate, and keep the best model, in the mode train too"""
    eval_steps: Annotated[PositiveInt | None, In.TRAIN_EVAL, Is.COMMON] = None
    """Steps between validations in train_eval; unset, once an epoch"""
    eval_growth: Annotated[Fraction, In.TRAIN_EVAL] = 0.0
    """Validate ever less often: leave out those within this share of the run so far after the last"""
    print_loss_steps: Annotated[PositiveInt | None, In.TRAINING] = 100
    """Steps between training lines in the log and the metrics"""
    save_checkpoint_steps: Annotated[PositiveInt | None, In.TRAINING] = 1000
    """Steps between checkpoints; the last step is always saved"""
    num_checkpoints: Annotated[PositiveInt, In.TRAINING, Is.LOCAL] = 3
    """Checkpoints to keep, besides the best"""
    restore_best_checkpoint: Annotated[
        bool | Literal["always"], In.STEPS | In.USING, Is.FOR_USE | Is.FOR_CHECKPOINTS
    ] = True
    """Use the better of best.npz and a later checkpoint that training never validated. false takes the
    latest. always takes best.npz, and so does this flag in a command that uses a run"""

    dtype: Annotated[Literal["float32", "mixed", "mixed_bfloat16"], Is.COMMON] = "float32"
    """Precision of the products in training; mixed is float16"""
    loss_scaling: Annotated[Literal["Backoff", "LogMax"] | Scale, SCALED] = "Backoff"
    """Backoff, LogMax or a fixed scale; used with float16"""
    max_grad_norm: PositiveFloat | None = None
    """Clip the summed gradient to this global norm"""

    random_seed: Annotated[int, Field(ge=0, lt=2**63), In.STEPS | In.INFER] = 0
    """Seeds the weights, batches, dropout and generation"""
    load_model: Annotated[Location | None, In.PREPARING, Is.ADDRESS | Is.LOCAL | Is.COMMON] = None
    """A run or an export whose weights this one starts from; an export may be an archive or a URL"""
    keep_tokenizer: Annotated[bool, In.PREPARING, when("load_model")] = True
    """With load_model, keep that run's tokenizer; if false, known words keep their rows"""

    data: Data = Data()
    tokenizer: Annotated[
        Tokenization, In.PREPARING, Is.TRAINED_IN | Is.EXPORTED | Is.LOCAL, FROM_FILES
    ] = Tokenization()
    model: Annotated[
        Model, In.STEPS | In.USING, Is.FIXED | Is.TRAINED_IN | Is.EXPORTED | Is.FOR_CHECKPOINTS
    ] = Model()
    classifier: Annotated[Classification, Is.EXPORTED, FOR_CLASSES] = Classification()
    dropout: DropoutRates = DropoutRates()
    optimizer: OptimizerSettings = OptimizerSettings()
    schedule: ScheduleSettings = ScheduleSettings()
    averaging: Averaging = Averaging()
    loss_scale: LossScale = LossScale()
    cluster: Annotated[ClusterSettings, Is.FOR_USE] = ClusterSettings()
    eval: Annotated[Eval, In.EVAL, Is.FOR_USE, FOR_TOKENS] = Eval()
    generate: Annotated[Generate, In.INFER, Is.FOR_USE | Is.EXPORTED, FOR_TOKENS] = Generate()
    score: Annotated[Score, In.RESCORE, Is.FOR_USE | Is.EXPORTED | Is.OWN, FOR_TOKENS] = Score()
    complete: Annotated[Complete, In.COMPLETE, Is.FOR_USE, FOR_TOKENS] = Complete()
    export: Annotated[Export, In.EXPORT, Is.FOR_USE | Is.OWN] = Export()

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


_DECLARED = dict(walk(Config, Setting(FieldInfo())))
SETTINGS = {name: each for name, each in _DECLARED.items() if not name.endswith(".")}
"""Ours, by dotted name."""
SLOTS: dict[str, Slot[Any]] = {
    name: slot for name, each in SETTINGS.items() for slot in each.facts(Slot)
}


def settings_of(config: Config) -> dict[str, Setting]:
    """With those of users' parts. Nothing is imported, and what a part has not told has its group's facts."""
    found = dict(SETTINGS)
    for slot, name in config.users_parts.items():
        group = _DECLARED[f"{slot.group}."]
        kind = slot.if_imported(name)
        for key in getattr(config, slot.group).model_extra:
            if kind and key in kind.model_fields:
                found[f"{slot.group}.{key}"] = group.child(kind.model_fields[key])
            found.setdefault(f"{slot.group}.{key}", group.child(FieldInfo()))
    return found


def named(trait: Is, config: Config | None = None) -> list[str]:
    """The settings that have it."""
    settings = settings_of(config) if config else SETTINGS
    return [name for name, each in settings.items() if trait in each.traits]
