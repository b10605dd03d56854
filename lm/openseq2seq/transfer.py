"""OpenSeq2Seq's sentiment configs: what they add to a language model's, and what they leave unused."""

from collections.abc import Mapping
from typing import Any

from lm.config import effects
from lm.tasks.classifier.pooling import KERNEL
from lm.util.console import say

DATA_LAYERS: dict[str, dict[str, Any]] = {
    "SSTDataLayer": {"data.text_field": "sentence"},
    "IMDBDataLayer": {"data.valid_share": 0.04},  # 1,000 of 25,000.
}
KEYS = (
    "lm_vocab_file",
    "encoder_params/use_cell_state",
    "encoder_params/fc_dim",
    *(f"data_layer_params/{name}" for name in (
        "lm_vocab_file", "max_length", "binary", "get_stats", "num_classes",
    )),
)  # fmt: skip
NO_EFFECT = (
    "encoder_params/fc_dim",
    "encoder_params/fc_use_bias",
    "encoder_params/num_sampled",
    "encoder_params/num_tokens_gen",
    "loss_params/average_across_timestep",
    *(f"data_layer_params/{name}" for name in (
        "get_stats", "num_classes", "small", "seed_tokens", "rand_start", "shuffle",
    )),
)  # fmt: skip
RATING = r"_(\d+)\.txt$"


def adapted(
    used: Mapping[str, Any], train: Mapping[str, Any], settings: dict[str, Any]
) -> tuple[dict[str, Any], tuple[str, ...], str]:
    """The settings, further keys that have no effect, and where else a corpus can be had."""
    if used.get("data_layer") in DATA_LAYERS:
        return _for_sentiment(train, settings), NO_EFFECT, ""
    return settings, KEYS, ", or --data_root=wikitext-103-raw (or wikitext-2-raw) to download it"


def _for_sentiment(
    params: Mapping[str, Any], of_a_language_model: Mapping[str, Any]
) -> dict[str, Any]:
    """From the training parameters, and the settings that they would give a language model."""
    found = {k: v for k, v in of_a_language_model.items() if effects.is_of_task(k, "classifier")}
    found |= DATA_LAYERS[params["data_layer"]]
    found |= {"task": "classifier", "classifier.pooling": ["last"]}
    found.pop("optimizer.gradient_scale", None)
    if params.get("encoder_params/use_cell_state"):
        say(
            "use_cell_state: the mean and the max of the outputs are read in place of the cell state."
        )
        del found["classifier.pooling"]
    if length := params.get("data_layer_params/max_length"):
        found["classifier.max_tokens"] = length
    if params["data_layer"] == "IMDBDataLayer" and not params.get("data_layer_params/binary", True):
        found["data.label_pattern"] = RATING
    if words := params.get("lm_vocab_file") or params.get("data_layer_params/lm_vocab_file"):
        found["tokenizer.vocabulary"] = words
        del found["tokenizer.min_count"]
    for name in ("optimizer.l2_variables", "optimizer.freeze"):
        if pattern := found.get(name):
            found[name] = pattern.replace("output/table", KERNEL).replace("output/", "classifier/")
    return found
