"""The export formats: for each, how to write it, and how to check it in the format's own runtime.

Those that need an extra import it when they are called.
"""

import functools
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from lm.export import litert, saved_model, stock_keras
from lm.export.source import Agreement, Source, needs_a_language_model
from lm.inference.checkpoint_engine import CheckpointEngine
from lm.util.framework import quiet


class Format(NamedTuple):
    write: Callable[[Source, Path], None]
    check: Callable[[Source, Path], Agreement]
    modules: tuple[str, ...] = ()
    extra: str = ""
    is_exact: bool = True
    needs_tokens: bool = False
    is_one_buffer: bool = True
    obstacle: Callable[[CheckpointEngine], str] = lambda _: ""
    """Why it cannot hold this model, in words that follow its name."""


def _write_onnx(source: Source, path: Path, int8: bool = False) -> None:
    from lm.export.int8 import quantised

    path.write_bytes((quantised(source.onnx) if int8 else source.onnx).SerializeToString())


def _check_onnx(source: Source, path: Path) -> Agreement:
    with quiet():
        from lm.inference.onnx_engine import session

        run = functools.partial(session(path).run, ["log_probs", "new_state"])
    return source.compare(lambda ids, state: run({"ids": ids, "state": state}))


def _sherpa(kind: str) -> Format:
    def call(verb: str, source: Source, path: Path) -> Any:
        return getattr(importlib.import_module("lm.export.sherpa"), f"{verb}_{kind}")(source, path)

    write, check = functools.partial(call, "write"), functools.partial(call, "check")
    return Format(
        write, check, ONNX_MODULES, "onnx", needs_tokens=True, obstacle=needs_a_language_model
    )


def _in_int8(exact: Format, write: Callable[..., None]) -> Format:
    return exact._replace(write=functools.partial(write, int8=True), is_exact=False)


ONNX_MODULES = ("tf2onnx", "onnxruntime")
_LITERT = Format(litert.write, litert.check, ("ai_edge_litert",), "litert")
_ONNX = Format(_write_onnx, _check_onnx, ONNX_MODULES, "onnx")
FORMATS = {
    "savedmodel": Format(saved_model.write, saved_model.check, is_one_buffer=False),
    "keras": Format(
        stock_keras.write, stock_keras.check, obstacle=stock_keras.obstacle, is_one_buffer=False
    ),
    "litert": _LITERT,
    "litert_int8": _in_int8(_LITERT, litert.write),
    "onnx": _ONNX,
    "onnx_int8": _in_int8(_ONNX, _write_onnx),
    "sherpa_offline": _sherpa("offline"),
    "sherpa_online": _sherpa("online"),
}
