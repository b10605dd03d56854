"""Which kernels run a model on a device. Nothing above this knows a CPU from a GPU.

A fast kernel is taken only if it gives what the part's own equations give. Otherwise the equations
themselves are compiled.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from lm.config import Config
from lm.kernels import check, cudnn, native
from lm.kernels.check import check_normalised
from lm.kernels.cpu import FusedLSTM, SplitBatch
from lm.kernels.cudnn import packing_for
from lm.kernels.native import Library, NativeLSTM, NativeSoftmax, cpu_threads
from lm.kernels.scan import Scan, check_step
from lm.kernels.softmax import (
    AutodiffHead,
    ExactLogProbs,
    HeadResult,
    PlainLogProbs,
    RunningSoftmax,
    SoftmaxIndices,
    SoftmaxKernel,
    TensorFlowSoftmax,
    Tokens,
    loss_and_grads,
)
from lm.model.cells import LSTM, Cell
from lm.model.heads import FullSoftmax
from lm.model.network import Recurrence
from lm.model.spec import ModelSpec
from lm.util.console import note
from lm.util.errors import UserError
from lm.util.framework import cause_of, silence_onednn, tf
from lm.util.machine import has_fast_bfloat16
from lm.util.tensors import Params, Tensor, barrier

Purpose = Literal["train", "adapt", "score"]
"""To adapt is to take gradients in float32 without dropout, as dynamic evaluation does."""
DTYPES = {"float32": tf.float32, "mixed": tf.float16, "mixed_bfloat16": tf.bfloat16}
GPU_BLOCK_WORDS = 32768
CPU_TILE = 16
"""A CPU's product kernels take this many rows of the batch at once."""
CPU_CACHED_WEIGHTS = 1 << 21
"""A layer with no more weights than this stays in a CPU's cache."""
CPU_ONEDNN_LOGITS = 1 << 22
"""From this many logits on, oneDNN's float32 products are faster than XLA's."""
LACKS_BFLOAT16 = (
    "This CPU has neither avx512_bf16 nor amx_bf16, so mixed_bfloat16 is no faster than float32."
)
CUDNN_IN_FLOAT32 = 2e-3
"""Its difference from the equations. This leaves room for products in TF32."""
HeadPass = Callable[[Params, Tokens, SoftmaxIndices], HeadResult]


@dataclass(frozen=True)
class Plan:
    dtype: tf.DType
    """Of the matrix products."""
    recurrence: Recurrence
    head_pass: HeadPass
    exact: ExactLogProbs
    summary: str
    note: str = ""
    """What would make it faster."""
    computed_once: Callable[[Tensor], Tensor] = tf.identity
    """For each result of the update. On a CPU, XLA would compute it again for each reader, and keep a
    copy of the old value for them. On a GPU it makes one kernel of them all, which a barrier would split."""


def plan_for(device: str, config: Config, spec: ModelSpec, purpose: Purpose) -> Plan:
    dtype = DTYPES[config.dtype] if purpose == "train" else tf.float32
    if dtype != tf.float32:
        silence_onednn(dtype)
    with_mask = _drops_candidates(config, purpose)
    kernel_check = check.KernelCheck(tf.float32, purpose != "score", with_mask)
    check_step(spec, kernel_check.with_mask)
    if tf.DeviceSpec.from_string(device).device_type == "GPU":
        return _on_a_gpu(device, config, spec, kernel_check, dtype)
    return _on_a_cpu(config, spec, purpose, kernel_check, dtype)


def _drops_candidates(config: Config, purpose: Purpose) -> bool:
    return purpose == "train" and bool(config.dropout.candidate)


def _cudnn_blocker(config: Config, cell: Cell, drops_candidates: bool) -> str | None:
    if not config.use_cudnn:
        return "use_cudnn=false"
    if not packing_for(cell):
        return f"model.cell={config.model.cell}"
    return "dropout.candidate" if drops_candidates else None


def runs_in_cudnn(config: Config, spec: ModelSpec) -> bool:
    """In training on a GPU."""
    return not _cudnn_blocker(config, spec.cell, _drops_candidates(config, "train"))


def _note_fallback(kernel: str, cell: Cell, difference: float, advice: str = "") -> None:
    note(
        f"{kernel} differs from {type(cell).__name__}.step by {difference:.1e}, so that step is "
        f"compiled in its place, which is slower.{advice}"
    )


def _head(
    spec: ModelSpec, kernel: SoftmaxKernel, words: int, splits: int
) -> tuple[HeadPass, ExactLogProbs]:
    name = type(spec.head).__name__
    if isinstance(spec.head, FullSoftmax) and spec.softmaxes:
        if check.is_plain_softmax(spec):
            fast = functools.partial(loss_and_grads, kernel, spec.layout)
            return fast, RunningSoftmax(spec.layout, words, splits)
        if spec.layout.num_sampled:
            raise UserError(
                f"{name}.log_probs is no plain softmax, which is all that sampling can train. "
                "Derive the head from lm.parts.Head."
            )
        note(f"{name}.log_probs is no plain softmax, so it is compiled as it is, which is slower.")
    if spec.softmaxes:
        check_normalised(spec)
    return AutodiffHead(spec), PlainLogProbs(spec)


def _on_a_gpu(
    device: str, config: Config, spec: ModelSpec, kernel_check: check.KernelCheck, dtype: tf.DType
) -> Plan:
    recurrence: Recurrence = Scan(spec.cell, matrix_on_left=False)
    summary = "compiled loop"
    if setting := _cudnn_blocker(config, spec.cell, kernel_check.with_mask):
        summary += f"; {setting} keeps cuDNN off"
    elif packing := packing_for(spec.cell):
        fast = cudnn.Cudnn(packing, kernel_check.with_gradients)
        precision = cudnn.precision(dtype)
        limits = {precision: check.IN_16_BITS} | {tf.float32: CUDNN_IN_FLOAT32}
        checks = {x: kernel_check._replace(dtype=x) for x in limits}
        found = {x: _cudnn_difference(fast, spec.cell, device, checks[x]) for x in limits}
        if all(found[x] < limits[x] for x in limits):
            recurrence = fast
            summary = f"cuDNN in {precision.name} (within {found[precision]:.1e} of the equations)"
        else:
            advice = f" If the step is unchanged: {cudnn.ADVICE}"
            _note_fallback(f"cuDNN on {device}", spec.cell, max(found.values()), advice)
    return Plan(dtype, recurrence, *_head(spec, TensorFlowSoftmax(), GPU_BLOCK_WORDS, 1), summary)


def _cudnn_difference(
    fast: Recurrence, cell: Cell, device: str, kernel_check: check.KernelCheck
) -> float:
    try:
        with tf.device(device):
            return check.difference_from_step(fast, cell, kernel_check)
    except tf.errors.OpError as error:
        raise UserError(
            f"cuDNN does not run on {device} ({cause_of(error)}). {cudnn.ADVICE} Or add "
            "--use_cudnn=false to run without it, more slowly."
        ) from None


def _on_a_cpu(
    config: Config,
    spec: ModelSpec,
    purpose: Purpose,
    kernel_check: check.KernelCheck,
    dtype: tf.DType,
) -> Plan:
    cell = spec.cell
    notes = []
    library = None
    if dtype == tf.bfloat16 and not has_fast_bfloat16():
        notes.append(LACKS_BFLOAT16)
    if purpose == "train" and dtype != tf.float16 and config.use_cpp_kernels:
        if variant := native.built():
            replicas = 1 if config.use_horovod else config.num_gpus or len(config.gpu_ids or [0])
            library = Library(variant, native.path_of(variant), cpu_threads() // replicas)
        else:
            notes.append("For faster training on a CPU, run `lstm-lm-kernels` once.")

    recurrence: Recurrence = SplitBatch(Scan(cell, matrix_on_left=True), CPU_TILE)
    summary = "compiled loop"
    summary += f"; the softmax in C++ for {library.variant.name}" if library else ""
    if check.shaped_like(cell, LSTM) and not getattr(cell, "recurrent_projection", None):
        checked = NativeLSTM(library) if library else FusedLSTM(_is_small, compiles=False)
        with tf.device("/CPU:0"):
            difference = check.difference_from_step(checked, cell, kernel_check)
        if not difference < check.IN_FLOAT32:
            _note_fallback("The LSTM's fast kernel", cell, difference)
        elif library:
            recurrence = checked
            summary = f"C++ for {library.variant.name}"
        else:
            recurrence = SplitBatch(FusedLSTM(_is_small), CPU_TILE)
    setting = _cudnn_blocker(config, cell, kernel_check.with_mask)
    summary += f"; {setting} keeps cuDNN off" if setting else " (cuDNN on a GPU)"

    window_tokens = config.batch_size_per_gpu * config.bptt
    tokens = window_tokens if purpose == "train" else config.eval.dynamic_window
    logits = tokens * (spec.layout.num_sampled or spec.layout.clusters[0].size)
    in_onednn = dtype == tf.float32 and logits >= CPU_ONEDNN_LOGITS
    softmax = NativeSoftmax(library) if library else TensorFlowSoftmax(whole_in_xla=not in_onednn)
    return Plan(dtype, recurrence, *_head(spec, softmax, 512, 2), summary, " ".join(notes), barrier)


def _is_small(weights: int, rows: int) -> bool:
    return rows >= CPU_TILE and weights <= CPU_CACHED_WEIGHTS
