"""Run an OpenSeq2Seq config file without OpenSeq2Seq or TensorFlow 1."""

import ast
import builtins
import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lm.config import Config, files
from lm.config.overrides import override
from lm.config.settings import FIELDS, flatten
from lm.openseq2seq import keys, processed, transfer, translate
from lm.util.console import say
from lm.util.errors import UserError


@dataclass(frozen=True)
class Name:
    """Stands for anything imported from `open_seq2seq` or `tensorflow`: configs only pass them on."""

    _path: str

    def __getattr__(self, name: str) -> "Name":
        if name.startswith("__"):
            raise AttributeError(name)
        return Name(f"{self._path}.{name}")

    def __call__(self, *_args: Any, **_kwargs: Any) -> "Name":
        return self

    def __str__(self) -> str:
        return self._path.rpartition(".")[2]


def is_openseq2seq(path: Path) -> bool:
    return bool(re.search(rb"(?m)^\W*base_params\s*=|import .*\bbase_params\b", path.read_bytes()))


def _refuse(path: Path, what: Any) -> UserError:
    return UserError(
        f"{path} is for {what}. Of OpenSeq2Seq, only LSTMLM is here, as a language model or a "
        "classifier, and no speech or translation."
    )


def _execute(path: Path) -> dict[str, Any]:
    """The file gets an `__import__` of its own, so nothing outside it is patched."""

    def import_names(
        name: str, scope: Any = None, local: Any = None, wanted: Any = (), level: int = 0
    ) -> Any:
        if name.partition(".")[0] not in ("open_seq2seq", "tensorflow"):
            return builtins.__import__(name, scope, local, wanted, level)
        if name.startswith("open_seq2seq.models") and wanted and "LSTMLM" not in wanted:
            raise _refuse(path, wanted[0])
        return Name(name)

    own_builtins = {**vars(builtins), "__import__": import_names}
    return files.execute(path, {"__builtins__": own_builtins, "tf": Name("tensorflow")})


def _by_path(params: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: str(value) if isinstance(value, Name) else value
        for key, value in flatten(params, "/").items()
        if value is not None or key in keys.KNOWN
    }


def _literal(text: Any) -> Any:
    try:
        return ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError, TypeError):
        return text


def _check_keys(path: Path, used: Mapping[str, Any]) -> None:
    for key, expected in [
        ("encoder", ["LMEncoder"]),
        ("decoder", ["FakeDecoder"]),
        ("data_layer", ["WKTDataLayer", *transfer.DATA_LAYERS]),
    ]:
        if key in used and used[key] not in expected:
            raise _refuse(path, used[key])
    if unknown := [key for key in used if key not in (*keys.KNOWN, *transfer.KEYS)]:
        close = difflib.get_close_matches(unknown[0], keys.KNOWN, n=1)
        hint = f" Did you mean {close[0]}?" if close else ""
        raise UserError(f"{path}: unknown key '{unknown[0]}'.{hint}")


def read(path: Path, changes: Mapping[str, Any], mode: str) -> tuple[Config, set[str]]:
    """The config, and the settings that the file gives. `changes` may be ours or `a/b` paths."""
    scope = _execute(path)
    if str(scope.get("base_model", "LSTMLM")) != "LSTMLM":
        raise _refuse(path, scope["base_model"])
    ours = {key: value for key, value in changes.items() if key in FIELDS}
    theirs = {key: _literal(value) for key, value in changes.items() if key not in FIELDS}
    try:
        base = _by_path(scope["base_params"])
        train, evaluation, infer = (
            base | _by_path(scope.get(f"{name}_params", {})) | theirs
            for name in ("train", "eval", "infer")
        )
        _check_keys(path, used := infer | evaluation | train)
        in_force = train | {"eval": evaluation, "infer": infer}.get(mode, {})
        settings = translate.settings(in_force, train, evaluation, infer, ours)
        settings, unused, hint = transfer.adapted(used, train, settings)
    except (KeyError, TypeError, AttributeError, ValueError, ZeroDivisionError) as error:
        problem = (
            f"{error} is missing" if isinstance(error, KeyError) else f"a value is wrong: {error}"
        )
        raise UserError(f"{path}: {problem}.") from None
    if ignored := [key for key in used if key in keys.NO_EFFECT + unused]:
        say(f"No effect here: {', '.join(ignored)}")
    placeholders = {
        name: settings.pop(name)
        for name in ("data_root", "load_model", "tokenizer.vocabulary")
        if re.match(r"\[.*\](/|$)", str(settings.get(name))) and name not in ours
    }
    config = override(override(Config(), settings), ours)
    if mode in ("prepare", "train", "train_eval"):
        _check_filled_in(path, placeholders, config, hint)
    return config, set(settings)


def _check_filled_in(
    path: Path, placeholders: Mapping[str, str], config: Config, hint: str
) -> None:
    has_text = config.names_text or processed.is_openseq2seq(config.processed_data_folder)
    if "data_root" in placeholders and not has_text:
        raise UserError(
            f"{path} leaves data_root as the placeholder {placeholders['data_root']}. Give "
            f"--data_root=FOLDER{hint}."
        )
    if "load_model" in placeholders:
        raise UserError(
            f"{path} leaves load_model as the placeholder {placeholders['load_model']}. Give "
            "--load_model=RUN."
        )
    has_vocabulary = config.load_model or config.tokenizer.vocabulary
    if "tokenizer.vocabulary" in placeholders and not has_vocabulary:
        say("lm_vocab_file is a placeholder, so the vocabulary comes from the training texts.")
