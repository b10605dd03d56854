"""OpenSeq2Seq's parameters, by their paths, to our settings."""

import re
from collections.abc import Mapping
from typing import Any

from lm.openseq2seq import keys, variables
from lm.openseq2seq.processed import REPLACEMENTS
from lm.util.errors import UserError

Params = Mapping[str, Any]
Settings = dict[str, Any]

# What OpenSeq2Seq does unless told otherwise.
DEFAULTS: Settings = {
    "tokenizer.min_count": 3,
    "tokenizer.replacements": REPLACEMENTS,
    "data.carry_state": False,
    "data.random_offset": False,
    "eval.carry_state": False,
    "dropout.locked": False,
    "model.tied": False,
    "model.forget_bias": 1.0,
    "model.norm_epsilon": 1e-12,
    "loss_scaling": 1.0,
    "loss_scale.initial": 2.0**14,
    "num_checkpoints": 5,
    "restore_best_checkpoint": False,
    "generate.temperature": 0.0,
    "generate.max_tokens": 200,
    "generate.stop_at_eos": True,
    "generate.start_of_line": False,
}
WEIGHT_DROP_CELL = "WeightDropLayerNormBasicLSTMCell"
CELLS = dict.fromkeys([WEIGHT_DROP_CELL, "LSTMCell", "BasicLSTMCell"], "lstm")
CELLS |= dict.fromkeys(
    ["GRUCell", "GRUBlockCell", "GRUBlockCellV2", "CudnnCompatibleGRUCell"], "gru"
)
CUDNN_CELLS = {"CudnnLSTM": "lstm", "CudnnGRU": "gru"}
OPTIMIZERS = {
    "Adam": "adam",
    "AdamW": "adamw",
    "SGD": "sgd",
    "GradientDescent": "sgd",
    "Momentum": "sgd",
    "RMSProp": "rmsprop",
    "Adagrad": "adagrad",
}
POLICIES = {
    "fixed_lr": "constant",
    "piecewise_constant": "piecewise",
    "exp_decay": "exponential",
    "poly_decay": "polynomial",
    "cosine_decay": "cosine",
    "inv_poly_decay": "inverse_polynomial",
    "transformer_policy": "inverse_sqrt",
}
DTYPES = {"float32": "float32", "float16": "mixed", "mixed": "mixed"}
INTERVALS = ("eval_steps", "print_loss_steps", "save_checkpoint_steps")
SMALL = {"data.max_train_tokens": 9004, "data.max_valid_tokens": 200}


def _choice(key: str, value: Any, choices: Mapping[str, Any]) -> Any:
    if value not in choices:
        raise UserError(f"{key} {value} is not supported. Use one of: {', '.join(choices)}.")
    return choices[value]


def _within(params: Params, scope: str) -> Params:
    return {k.removeprefix(f"{scope}/"): v for k, v in params.items() if k.startswith(f"{scope}/")}


def _encoder(encoder: Params) -> Settings:
    def rate(*names: str) -> float:
        keep = 1.0
        for name in names:
            keep *= encoder.get(f"{name}_keep_prob", 1.0)
        return round(1 - keep, 12)

    layers = encoder["encoder_layers"]
    embedding = encoder["emb_size"]
    found: Settings = {"dropout.table": rate("encoder_emb")}
    found["model.softmax"] = "sampled" if encoder.get("num_sampled") else "full"
    if encoder.get("initializer"):
        _choice("initializer", encoder["initializer"], {"random_uniform_initializer": None})
        limits = _within(encoder, "initializer_params").values()
        found["model.init_scale"] = max(map(abs, limits), default=1)
    if encoder.get("use_cudnn_rnn"):
        kind = encoder.get("cudnn_rnn_type") or "CudnnLSTM"
        found["model.cell"] = _choice("cudnn_rnn_type", kind, CUDNN_CELLS)
        return found | {"model.layers": [embedding] * layers, "model.forget_bias": 0.0}

    units = encoder["core_cell_params/num_units"]
    found |= {
        "model.cell": _choice("core_cell", encoder["core_cell"], CELLS),
        "model.layers": [units] * (layers - 1)
        + [embedding if encoder.get("weight_tied") else units],
        "model.forget_bias": encoder.get("core_cell_params/forget_bias", 1.0),
        "model.residual": encoder.get("encoder_use_skip_connections", False),
        "dropout.input": rate("encoder_dp_input" if layers > 1 else "encoder_last_input"),
        "dropout.hidden": rate("encoder_dp_output", "encoder_dp_input"),
        "dropout.last_hidden": rate("encoder_dp_output", "encoder_last_input"),
        "dropout.output": rate("encoder_last_output"),
    }
    if encoder["core_cell"] == WEIGHT_DROP_CELL:
        found |= {
            "model.cell": "layer_norm"
            if encoder.get("core_cell_params/layer_norm", True)
            else "lstm",
            "dropout.candidate": rate("recurrent"),
            "dropout.input_weight": rate("input_weight"),
            "dropout.weight": rate("recurrent_weight"),
        }
    return found


def _optimizer(params: Params, bptt: int) -> Settings:
    name = str(params.get("optimizer", "Adam")).removesuffix("Optimizer")
    found: Settings = {"optimizer.kind": _choice("optimizer", name, OPTIMIZERS)}
    if name == "RMSProp":
        found |= {"optimizer.beta2": 0.9, "optimizer.epsilon": 1e-10}
    if (decay := params.get("optimizer_params/weight_decay")) is not None:
        # TensorFlow 1 did not multiply the decay by the learning rate; we do.
        found["optimizer.weight_decay"] = decay / params["lr_policy_params/learning_rate"]
    for scope in ("", "encoder_params/"):
        if regularizer := params.get(f"{scope}regularizer"):
            _choice("regularizer", regularizer, {"l2_regularizer": None})
            found["optimizer.l2"] = params[f"{scope}regularizer_params/scale"]
            found["optimizer.l2_variables"] = "output/table"
    if not params.get("loss_params/average_across_timestep", True):
        found["optimizer.gradient_scale"] = bptt
    return found


def _schedule(params: Params) -> Settings:
    policy = _within(params, "lr_policy_params")
    kind = _choice("lr_policy", params.get("lr_policy", "fixed_lr"), POLICIES)
    found: Settings = {"schedule.kind": kind}
    if kind == "piecewise" and (steps := policy.get("steps_per_epoch")):
        found["schedule.boundaries"] = [steps * epoch for epoch in policy["boundaries"]]
    elif kind == "piecewise" and params.get("num_epochs"):
        found["schedule.boundary_unit"] = "epoch"
    elif kind == "cosine":  # Here alone, min_lr is a share of the rate.
        found["schedule.min_lr"] = policy.get("min_lr", 0) * policy["learning_rate"]
    elif kind == "inverse_sqrt":
        peak = policy.get("coefficient", 1) * (policy["d_model"] * policy["warmup_steps"]) ** -0.5
        found["optimizer.learning_rate"] = policy["learning_rate"] * peak
    return found


def _frozen(pattern: str, found: Settings, tied: bool) -> str | None:
    """Our variables whose old names match. One of ours can hold several of theirs."""
    layers = len(found["model.layers"])
    cell = found["model.cell"]
    frozen = []
    for name, old_names in variables.old_names(layers, cell, tied).items():
        matches = [bool(re.match(pattern, old)) for old in old_names]
        if any(matches) and not all(matches):
            raise UserError(
                f"freeze_variables_regex matches only part of {name}. Freeze all of these, or none: "
                f"{', '.join(old_names)}."
            )
        frozen += [name] * all(matches)
    return f"({'|'.join(frozen)})$" if frozen else None


def settings(
    params: Params, train: Params, evaluation: Params, infer: Params, flags: Params
) -> Settings:
    """`params` are in force for this mode; the three others hold each mode's data settings."""
    data = {f"data_layer_params/{k}": v for k, v in _within(train, "data_layer_params").items()}
    given = {**evaluation, **params, **data}
    renamed = {v: given[k] for k, v in keys.RENAMED.items() if given.get(k) not in (None, "")}
    if renamed.get("gpu_ids"):
        renamed.pop("num_gpus", None)
    if not renamed.get("model.num_sampled"):
        renamed.pop("model.num_sampled", None)
    found = DEFAULTS | {name: None for name in INTERVALS}
    bptt = int(flags.get("bptt", renamed.get("bptt", 64)))
    found |= _encoder(_within(params, "encoder_params")) | _optimizer(params, bptt)
    found |= renamed | _schedule(params)
    found["restore_best_checkpoint"] = "always" if found["restore_best_checkpoint"] else False
    found["dtype"] = _choice("dtype", params.get("dtype", "float32"), DTYPES)
    if pattern := params.get("freeze_variables_regex"):
        shares_a_table = params.get("data_layer", "WKTDataLayer") == "WKTDataLayer"
        is_tied = bool(found["model.tied"]) and shares_a_table
        found["optimizer.freeze"] = _frozen(pattern, found, is_tied)
    for (name, tokens), mode in zip(SMALL.items(), (train, evaluation), strict=True):
        if mode.get("data_layer_params/small"):
            found[name] = tokens
    if "bptt" not in flags and (window := evaluation.get("data_layer_params/bptt", bptt)) != bptt:
        found["eval.bptt"] = window
    if words := infer.get("data_layer_params/seed_tokens"):
        found["generate.prompts"] = str(words).split()
    return found
