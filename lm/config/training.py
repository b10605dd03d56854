"""The settings of the update, and of the processes that share it. Each optimizer and schedule adds its own."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from lm.optim.optimizers import OPTIMIZER
from lm.optim.schedules import SCHEDULE
from lm.util.setting import Group, In, Is, Needs, Rate, Regex, when
from lm.util.slots import GroupWithParts, with_parts

MAX_LOSS_SCALE = 2.0**24
Scale = Annotated[float, Field(gt=0, le=MAX_LOSS_SCALE)]
SCALED = Needs("dtype=mixed or cluster.wire_dtype=float16", lambda c: c.scales_loss)
MOVING = when("loss_scaling", "Backoff", "LogMax")
BY_LOG_MAX = when("loss_scaling", "LogMax")
BY_ASGD = when("averaging.kind", "asgd")
ON_GPUS = when("device", "auto", "gpu")
WITHOUT_HOROVOD = when("use_horovod", False)
PATIENT = Needs(
    "schedule.plateau_patience or schedule.stop_patience",
    lambda c: c.schedule.plateau_patience or c.schedule.stop_patience,
)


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

    kind: Annotated[str, OPTIMIZER, Is.FIXED | Is.COMMON] = "adam"
    """The optimizer; muon takes the recurrent layers' matrices and leaves the rest to Adam"""
    learning_rate: Annotated[NonNegativeFloat, Is.COMMON] = 1e-3
    """The rate at the schedule's peak"""
    weight_decay: NonNegativeFloat | None = None
    """Decoupled decay of matrices and tables, times the rate; unset: 0.01 for adamw, else 0"""
    gradient_scale: PositiveFloat = 1.0
    """Multiply the mean loss's gradient by this"""
    l2: NonNegativeFloat = 0.0
    """Add this times a matrix or table to its gradient"""
    l2_variables: Annotated[Regex, when("optimizer.l2")] = ""
    """Which variables l2 reaches, by the start of the name"""
    freeze: Annotated[Regex | None, Is.FIXED | Is.OWN] = None
    """Variables to leave as they are, by the start of the name, as in 'layer_0|output'"""
    larc: Annotated[Larc, when("optimizer.larc.eta")] = Larc()

    @property
    def decay(self) -> float:
        return (
            OPTIMIZER.of(self).default_weight_decay
            if self.weight_decay is None
            else self.weight_decay
        )


@with_parts
class ScheduleSettings(GroupWithParts):
    slots = (SCHEDULE,)

    kind: Annotated[str, SCHEDULE, Is.COMMON] = "constant"
    """How the learning rate falls"""
    warmup_steps: NonNegativeInt = 0
    """The rate rises linearly over these steps"""
    max_lr: PositiveFloat | None = None
    """A cap on the rate"""
    plateau_patience: Annotated[PositiveInt | None, In.TRAIN_EVAL] = None
    """Lower the rate after this many validations without a new best"""
    plateau_factor: Annotated[Rate, In.TRAIN_EVAL, when("schedule.plateau_patience")] = 0.25
    """The factor on the rate at each plateau"""
    stop_patience: Annotated[PositiveInt | None, In.TRAIN_EVAL] = None
    """Stop after this many validations without a new best"""
    min_gain: Annotated[NonNegativeFloat, In.TRAIN_EVAL, PATIENT] = 0.0
    """For plateaus and early stopping, a new best must lower the loss by more than this"""


class Averaging(Group):
    kind: Annotated[Literal["none", "moving", "asgd"], Is.FIXED] = "none"
    """Evaluate and export an exponential moving average (EMA) of the weights, or averaged SGD's plain mean"""
    decay: Annotated[Rate, when("averaging.kind", "moving")] = 0.999
    """Decay of the EMA"""
    patience: Annotated[PositiveInt, In.TRAIN_EVAL, BY_ASGD] = 5
    """asgd starts once validation is worse than the best of more than this many checks ago"""
    start_step: Annotated[NonNegativeInt | None, BY_ASGD] = None
    """asgd starts at this step, if it has not begun"""


class LossScale(Group):
    initial: Annotated[Scale, SCALED, MOVING] = 2.0**16
    """The first scale of Backoff and LogMax"""
    minimum: Annotated[Scale, SCALED, MOVING] = 1.0
    """The least scale"""
    maximum: Annotated[Scale, SCALED, MOVING] = MAX_LOSS_SCALE
    """The greatest scale"""
    factor: Annotated[float, Field(gt=1), SCALED, MOVING] = 2.0
    """The scale falls by this on overflow, and Backoff grows by it"""
    window: Annotated[PositiveInt, SCALED, MOVING] = 2000
    """Clean steps before Backoff grows"""
    log_max: Annotated[PositiveFloat, SCALED, BY_LOG_MAX] = 16.0
    """LogMax aims the largest gradient at 2 to this power"""
    beta1: Annotated[Rate, SCALED, BY_LOG_MAX] = 0.99
    """LogMax's decay for the mean"""
    beta2: Annotated[Rate, SCALED, BY_LOG_MAX] = 0.999
    """LogMax's decay for the variance"""
    deviations: Annotated[NonNegativeFloat, SCALED, BY_LOG_MAX] = 3.09
    """LogMax's margin"""
    max_skips: Annotated[PositiveInt, In.TRAINING] = 50
    """Stop after this many skipped steps in a row"""


class ClusterSettings(Group):
    timeout: Annotated[PositiveFloat, In.STEPS | In.EVAL, Is.LOCAL] = 600.0
    """Seconds that a process waits for the others before it exits"""
    commit_steps: Annotated[PositiveInt, In.TRAINING, when("use_horovod")] = 100
    """An elastic job keeps its state in memory this often: the most steps that a lost rank costs"""
    wire_dtype: Literal["float32", "float16"] = "float32"
    """How gradients travel; float16 turns loss scaling on"""
    reduction: Annotated[Literal["nccl", "copy"], In.STEPS | In.EVAL, ON_GPUS, WITHOUT_HOROVOD] = (
        "nccl"
    )
    """How the two Mirrored strategies sum between GPUs"""
