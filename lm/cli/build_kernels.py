"""Compile the C++ kernels for this CPU and the installed TensorFlow, check them, and cache them.

Training on a CPU uses them from then on. Run it as `make kernels` or `lstm-lm-kernels`.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from lm.kernels import native
from lm.kernels.check import IN_16_BITS, KernelCheck, difference_from_step
from lm.kernels.native import Library, NativeLSTM
from lm.model.cells import LSTM
from lm.storage import explain
from lm.util.console import say, warn
from lm.util.errors import EXIT_USER_ERROR, UserError
from lm.util.framework import cause_of, silence_onednn, tf


def _check(library: Library) -> None:
    name = library.variant.name
    silence_onednn(tf.bfloat16)
    for dtype in (tf.float32, tf.bfloat16):
        try:
            with tf.device("/CPU:0"):
                difference = difference_from_step(
                    NativeLSTM(library), LSTM(), KernelCheck(dtype, True)
                )
        except tf.errors.OpError as error:
            raise UserError(f"The {name} kernels do not run: {cause_of(error)}") from None
        if not difference < IN_16_BITS:
            raise UserError(f"The {name} kernels differ from the equations by {difference:.0%}.")


def _build(variant: native.Variant) -> Path:
    if not native.loads(path := native.path_of(variant)):
        say(f"Building the kernels for {variant.name}. This takes under a minute.")
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as work:
            native.compile_to(draft := Path(work, path.name), variant)
            _check(Library(variant, draft, 1))
            draft.rename(path)
    return path


def build() -> Path:
    """An older compiler, or the system, may not allow all that the CPU has."""
    native.compiler()
    *better, last = native.runnable()
    for variant in better:
        try:
            return _build(variant)
        except UserError as error:
            warn(f"{error}\nTrying fewer instructions.")
    return _build(last)


def main(argv: list[str] | None = None) -> int:
    argparse.ArgumentParser(prog="lstm-lm-kernels", description=__doc__).parse_args(argv)
    try:
        print(build())
    except (UserError, OSError) as error:
        print(f"Error: {explain(error) if isinstance(error, OSError) else error}", file=sys.stderr)
        return EXIT_USER_ERROR
    return 0
