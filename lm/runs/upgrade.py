"""A run folder or an export lists every setting, so an older one's pass through here as they are read."""

from typing import Any

from lm.config.text import FORMER_SPLITS
from lm.data.text.replacements import OPENSEQ2SEQS

FORMER_WEIGHTS = {
    **dict.fromkeys(["lm_weight", "graph_weight"], 1.0),
    **dict.fromkeys(["length_bonus", "unknown_penalty", "ngram_weight", "frequency_discount"], 0.0),
}


def upgraded(settings: dict[str, Any]) -> dict[str, Any]:
    """From run.json's format 1 and export.json's 1 and 2, which stored these defaults as if chosen."""
    score = {k: v for k, v in settings.get("score", {}).items() if v != FORMER_WEIGHTS.get(k)}
    score["format"] = "table" if score.get("format") == "table" else None
    best: bool | str = True
    if settings.get("tokenizer", {}).get("replacements") == list(map(list, OPENSEQ2SEQS)):
        best = "always" if settings.get("restore_best_checkpoint") else False
    return settings | {"score": score, "restore_best_checkpoint": best}


def with_former_splits(settings: dict[str, Any]) -> dict[str, Any]:
    """From run.json's formats 1 and 2, so that the corpus can be prepared again as it was."""
    return settings | {"data": settings.get("data", {}) | FORMER_SPLITS}
