"""`auto`: a recipe that follows from the text, the budget and the devices.

All depends on two numbers: the tokens that training will read, and the epochs that those make. The first
sizes the model and its batch. The second sets the dropout, and widens the word vectors.

The constants were fitted with `benchmarks.sweep` on two CPU cores, on up to 30 MB and for up to two
minutes. All that lies beyond, and all for GPUs, is extrapolated.

Speeds here are nominal, so that a command always gives the same recipe on one kind of machine. With
`train_minutes`, the speed that is measured at the start then sets only the number of steps.
"""

import math
from typing import Any, NamedTuple

from lm.config import Config, effects, merge
from lm.config.overrides import override
from lm.config.roles import LENGTHS
from lm.data import subword_dropout
from lm.data.corpus.store import Corpus
from lm.parallel import devices
from lm.parallel.devices import Hardware
from lm.util.console import say
from lm.util.errors import UserError
from lm.util.machine import has_fast_bfloat16

Settings = dict[str, Any]
WIDTHS = (128, 192, 256, 320, 384, 448, 512, 640, 768, 1024, 1280, 1536, 2048)
MIN_TOKENS = 64
MIN_STEPS = 2000
"""No batch is made larger to keep GPUs busy if that would leave fewer."""
MAX_EPOCHS = 100
"""Past these, more minutes gain nothing."""
USUAL_EPOCHS = 20
"""A run without a budget is sized as if for so many."""
FINE_TUNING_WINDOW = 48
"""At the least: a trained model can use a long context from the first step."""
SUBWORD_DROPOUT = 1.5
RATE_FACTORS = {"sgd": 2000, "adagrad": 20, "rmsprop": 0.5}
"""On Adam's rate, for another optimizer. They are not fitted."""


def clamp(value: float, least: float, most: float) -> float:
    return max(least, min(value, most))


def on_grid(value: float) -> int:
    """The nearest of 2, 3, 4, 6, 8, 12 and so on, so that like budgets share a prepared corpus."""
    power = 2 ** math.floor(math.log2(max(value, 1)))
    return int(min(power, 1.5 * power, 2 * power, key=lambda x: abs(math.log(x / max(value, 1)))))


def two_digits(value: float) -> float:
    return float(f"{value:.2g}")


class NominalSpeed(NamedTuple):
    dtype: str
    flops: float
    """A second, on all replicas together."""
    overhead: float
    """Seconds a token, besides the matrix products."""
    min_rows: int
    """That keep all replicas busy."""


def speed_of(hardware: Hardware) -> NominalSpeed:
    replicas = hardware.replicas
    if capability := hardware.compute_capability:
        dtype = "mixed" if capability >= (7, 0) else "float32"
        flops = {7: 3e13, 8: 7e13, 9: 2e14, 12: 1e14}.get(capability[0], 4e12)
        min_rows = devices.MIN_GPU_ROWS * replicas
        return NominalSpeed(dtype, flops * replicas, 5e-7 / replicas, min_rows)
    scale = (hardware.cores / 2) ** 0.6
    if has_fast_bfloat16():
        return NominalSpeed("mixed_bfloat16", 4.3e11 * scale, 4e-6 / scale, replicas)
    return NominalSpeed("float32", 2.5e11 * scale, 4e-6 / scale, replicas)


# The rules. `tokens_read` is the number of tokens that training reads, and `tokens` that of the text.


def vocabulary_size(text_bytes: float) -> int:
    """Longer pieces read a text faster. Subword dropout keeps the rare ones from being learnt by heart."""
    return on_grid(clamp(16_000 * (text_bytes / 2e6) ** 0.55, 384, 32_768))


def can_train(width: int, tokens_read: float, tokens: float) -> bool:
    """A wider model needs more reading and more text. Time for over 40 epochs is better spent on width."""
    is_read_enough = width <= 340 * (tokens_read / 8e6) ** 0.3 or tokens_read >= 40 * tokens
    return is_read_enough and width <= 400 * (tokens / 40_000) ** 0.3


def network(layers: tuple[int, ...], vocabulary: int, epochs: float) -> Settings:
    """A sampled softmax costs the same at any vocabulary, and spelling vectors help the rare pieces."""
    negatives = on_grid(clamp(layers[-1] ** 1.5 / 10, 512, 8192))
    embedding = layers[-1] * clamp(0.4 * epochs**0.15, 0.4, 0.6)
    return {
        "model.layers": layers,
        "model.residual": len(layers) > 1,
        "model.embedding_size": int(clamp(32 * round(embedding / 32), 64, 512)),
        "model.softmax": "sampled" if vocabulary > 2 * negatives else "full",
        "model.num_sampled": negatives,
        "model.batch_negatives": True,
        "model.spelling_vectors": on_grid(min(vocabulary / 3, 8192)),
        "model.spelling_features": "subword",
        "model.input_scale": 4,
        "model.longest_memory": 100,
    }


def layers_of(width: int) -> tuple[int, ...]:
    return (width,) * (1 if width <= 640 else 2 if width <= 1536 else 3)


def window_for(tokens_read: float, epochs: float) -> int:
    """A short run gains more from many rows than from a long context."""
    return on_grid(clamp(16 * (tokens_read * clamp(epochs, 1, 20) / 8e6) ** 0.25, 16, 128))


def tokens_per_step(tokens_read: float, tokens: float) -> float:
    return min(1024 * max(1, tokens_read / 5e6) ** 0.4, tokens / 32)


def dropout_for(parameters: float, tokens: float, epochs: float) -> float:
    """Its odds grow with the weights for each token, and with the logarithm of the epochs."""
    odds = 0.07 * math.sqrt(parameters / tokens) * math.log(max(epochs / 2, 1))
    return min(odds / (1 + odds), 0.65)


def rate_for(width: int, batch_tokens: float, steps: float) -> float:
    scale = (256 / width) ** 0.6 * (batch_tokens / 1024) ** 0.15 * (3000 / max(steps, 300)) ** 0.15
    return 0.0055 * scale


def decay_steps(steps_per_epoch: float, steps: float) -> float:
    """The time in which weight decay makes a weight forget: 1 / (rate x decay)."""
    return max(70 * math.sqrt(steps_per_epoch), steps / 8, clamp(0.4 * steps, 300, 900))


def fine_tuning_rate(rate: float, epochs: float) -> float:
    """The more often a text is read, the less it takes to fit it, and to forget all else."""
    return rate * 0.5 * max(epochs, 1) ** -0.4


def fine_tuning_dropout(tokens: float, epochs: float) -> float:
    """Trained weights hardly fit themselves to a small text, so their number does not count."""
    return dropout_for(8e4, tokens, epochs)


def parameter_counts(model: Settings, vocabulary: int) -> tuple[int, int]:
    """An LSTM's weights, and those of them that a token meets in a matrix product."""
    embedding = model["model.embedding_size"]
    layers = model["model.layers"]
    inputs = (embedding, *layers)
    inner = sum(4 * units * (below + units) for below, units in zip(inputs, layers, strict=False))
    inner += layers[-1] * embedding
    is_full = model["model.softmax"] == "full"
    classes = vocabulary if is_full else min(vocabulary, model["model.num_sampled"])
    return inner + vocabulary * embedding, inner + classes * embedding


class RunSize(NamedTuple):
    model: Settings
    rows: int
    window: int
    tokens_read: float
    budget_tokens: float
    """The tokens that the budget would allow, if the text were worth reading so often."""

    @property
    def steps(self) -> float:
        return max(1, self.tokens_read / self.rows / self.window)


class Recipe:
    """The rules, applied to a config. What that gives stands, and the later rules build on it."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.given = merge.given_in(config)
        self.hardware = devices.survey(config)
        self.speed = speed_of(self.hardware)
        self.has_budget = any(getattr(config, name) for name in LENGTHS)
        batch = {"batch_size_per_gpu", "iter_size", "global_batch_size"} & self.given.keys()
        self.has_own_batch = bool(batch) and not config.global_batch_size
        self._pieces = Settings()

    def _not_given(self, settings: Settings) -> Settings:
        return {name: value for name, value in settings.items() if name not in self.given}

    def _under_given(self, settings: Settings) -> Settings:
        return {name: self.given.get(name, value) for name, value in settings.items()}

    def _batch(self, tokens_read: float, tokens: float) -> tuple[int, int]:
        """Its rows and its window."""
        config = self.config
        window = window_for(tokens_read, tokens_read / tokens)
        if config.load_model:
            window = max(window, FINE_TUNING_WINDOW)
        window = self.given.get("bptt", min(window, int(tokens / 4)))
        if config.global_batch_size:
            return config.global_batch_size, window
        if self.has_own_batch:
            return config.batch_size_per_gpu * config.iter_size * self.hardware.replicas, window
        busy: float = self.speed.min_rows
        if not config.max_steps:
            busy = min(busy, tokens_read / window / MIN_STEPS)
        rows = min(max(tokens_per_step(tokens_read, tokens) / window, busy), tokens / window / 4)
        return 16 * round(rows / 16) if rows > 12 else max(1, int(rows)), window

    def _budget_tokens(self, model: Settings, tokens: float, vocabulary: int) -> float:
        config = self.config
        limits = [] if self.has_budget else [USUAL_EPOCHS * tokens]
        if config.num_epochs:
            limits.append(config.num_epochs * tokens)
        if config.max_steps:
            tokens_read = float(config.max_steps)
            for _ in range(8):  # The batch and the tokens that are read depend on each other.
                tokens_read = config.max_steps * math.prod(self._batch(tokens_read, tokens))
            limits.append(tokens_read)
        if config.train_minutes:
            _, multiplied = parameter_counts(model, vocabulary)
            seconds_per_token = 6 * multiplied / self.speed.flops + self.speed.overhead
            limits.append(0.9 * 60 * config.train_minutes / seconds_per_token)
        return max(1, min(limits))

    def _run_size(self, width: int, tokens: float, vocabulary: int) -> RunSize:
        layers = self.given.get("model.layers", layers_of(width))
        budget_tokens = tokens
        for _ in range(2):  # The model and the epochs depend on each other.
            model = self._under_given(network(layers, vocabulary, budget_tokens / tokens))
            budget_tokens = self._budget_tokens(model, tokens, vocabulary)
        tokens_read = min(budget_tokens, MAX_EPOCHS * tokens if self._only_minutes else math.inf)
        return RunSize(model, *self._batch(tokens_read, tokens), tokens_read, budget_tokens)

    @property
    def _only_minutes(self) -> bool:
        return self.has_budget and not (self.config.max_steps or self.config.num_epochs)

    def _best_run_size(self, tokens: float, vocabulary: int) -> RunSize:
        run_sizes = {width: self._run_size(width, tokens, vocabulary) for width in WIDTHS}
        fitting = [x for x in WIDTHS if can_train(x, run_sizes[x].tokens_read, tokens)]
        return run_sizes[max(fitting, default=WIDTHS[0])]

    def for_preparing(self, has_tokenizer: bool) -> Settings:
        """The settings that need not wait for the text."""
        chosen: Settings = {"data.max_held_out_bytes": 400_000}
        asks_for_words = {"tokenizer.vocabulary", "tokenizer.min_count"} & self.given.keys()
        if not (has_tokenizer or asks_for_words):
            chosen["tokenizer.kind"] = "sentencepiece"
        return self._not_given(chosen)

    @staticmethod
    def needs_a_vocabulary(config: Config) -> bool:
        tokenizer = config.tokenizer
        return tokenizer.kind == "sentencepiece" and not (tokenizer.model or tokenizer.vocab_size)

    def vocabulary(self, text_bytes: int) -> Settings:
        """For SentencePiece, once the text has been measured."""
        size = vocabulary_size(text_bytes)
        self._pieces = {"tokenizer.vocab_size": size, "tokenizer.hard_vocab_limit": False}
        self._pieces = self._not_given(self._pieces)
        return self._pieces

    def _regularisation(self, run_size: RunSize, tokens: int, vocabulary: int) -> Settings:
        config = self.config
        epochs = run_size.tokens_read / tokens
        dropout = dropout_for(parameter_counts(run_size.model, vocabulary)[0], tokens, epochs)
        if config.load_model:
            dropout = fine_tuning_dropout(tokens, epochs)
        dropout = self.given.get("dropout.output", dropout)
        shares = {"input": 0.5, "hidden": 0.5, "output": 1, "weight": 0.5, "word": 0.12}
        rates = {f"dropout.{name}": round(share * dropout, 2) for name, share in shares.items()}
        # A lesser one gains less than its mask costs.
        chosen: Settings = {name: x for name, x in rates.items() if x >= 0.03}
        # It stands in for words that got no piece, so the pieces must have been learnt from this text.
        is_inherited = config.tokenizer.model or (config.load_model and config.keep_tokenizer)
        if not is_inherited and tokens <= subword_dropout.MAX_TOKENS:
            chosen["data.subword_dropout"] = SUBWORD_DROPOUT
        return chosen | {"dropout.locked": False}

    def _update(self, run_size: RunSize, tokens: int) -> Settings:
        """The rate ends high, as the average takes out its noise."""
        steps = run_size.steps
        rate = rate_for(run_size.model["model.layers"][-1], run_size.rows * run_size.window, steps)
        rate *= RATE_FACTORS.get(self.given.get("optimizer.kind", ""), 1)
        if self.config.load_model:
            rate = fine_tuning_rate(rate, run_size.tokens_read / tokens)
        rate = self.given.get("optimizer.learning_rate", two_digits(rate))
        decay = 0.0  # It would wear away what load_model knows.
        if rate and not self.config.load_model:
            decay = 1 / rate / decay_steps(tokens / run_size.rows / run_size.window, steps)
        chosen = {
            "max_grad_norm": 0.5,
            "optimizer.kind": "adamw",
            "optimizer.learning_rate": rate,
            "optimizer.weight_decay": two_digits(decay),
            "optimizer.beta1": 0.9,
            "optimizer.beta2": 0.99,
            "schedule.warmup_steps": int(min(steps / 10, max(30, steps / 100), 500)),
            "averaging.kind": "moving",
            "averaging.decay": round(1 - 1 / clamp(steps / 10, 2, 2000), 4),
        }
        if self.has_budget:
            falling = {"kind": "polynomial", "hold_fraction": 0.4, "min_lr": two_digits(0.4 * rate)}
            return chosen | {f"schedule.{name}": value for name, value in falling.items()}
        patient = {
            "plateau_patience": 1,
            "plateau_factor": 0.5,
            "stop_patience": 3,
            "min_gain": 0.003,
        }
        return chosen | {f"schedule.{name}": value for name, value in patient.items()}

    def _length(self, run_size: RunSize, tokens: int, validation_cost: float) -> Settings:
        """`validation_cost` is in training tokens. Validations take a fortieth of a budget at the most."""
        chosen: Settings = {"always_validate": True}
        if self.has_budget:
            count = int(clamp(run_size.tokens_read / validation_cost / 40, 1, 10))
            # A single one is the last step's, which every run has.
            chosen["eval_steps"] = math.ceil(run_size.steps / count * (1 if count > 1 else 10))
            return chosen
        epoch = tokens / run_size.rows / run_size.window
        interval = max(min(epoch, 2000), 10 * validation_cost / run_size.rows / run_size.window, 10)
        # A random offset can start an epoch on text just read, which looks like a plateau.
        return chosen | {
            "eval_steps": math.ceil(interval),
            "eval_growth": 0.15,
            "data.random_offset": False,
        }

    def completed(self, config: Config, corpus: Corpus) -> Config:
        """`config`, under which `corpus` was prepared, with all the rest."""
        tokens = min(int(corpus.counts.sum()), config.data.max_train_tokens or math.inf)
        if tokens < MIN_TOKENS:
            raise UserError(
                f"The training text has {tokens} tokens, and a model needs {MIN_TOKENS} at the very "
                "least. Give more text."
            )
        tokens = int(tokens)
        vocabulary = len(corpus.counts)
        run_size = self._best_run_size(tokens, vocabulary)
        weights, multiplied = parameter_counts(run_size.model, vocabulary)
        valid = min(corpus.sizes["valid"].tokens, config.data.max_valid_tokens or math.inf)
        chosen = run_size.model | {"bptt": run_size.window, "dtype": self.speed.dtype}
        if not self.has_own_batch:
            chosen["global_batch_size"] = run_size.rows
            chosen["batch_size_per_gpu"] = min(run_size.rows, 128)
        chosen |= self._regularisation(run_size, tokens, vocabulary)
        chosen |= self._update(run_size, tokens)
        chosen |= self._length(run_size, tokens, valid * (1 + weights / multiplied / 2) / 2)
        chosen = self._not_given(chosen) | self._pieces | {"derive": False}
        if not self.has_budget:
            chosen["num_epochs"] = 10 * MAX_EPOCHS
        elif self._only_minutes and run_size.budget_tokens > MAX_EPOCHS * tokens / 2:
            chosen |= {"num_epochs": MAX_EPOCHS, "train_minutes": config.train_minutes}
        whole = override(config, chosen)
        config = override(config, {k: v for k, v in chosen.items() if not effects.lacks(k, whole)})
        say(self._explained(config, run_size, tokens, vocabulary))
        return config

    def _explained(self, config: Config, run_size: RunSize, tokens: int, vocabulary: int) -> str:
        model = config.model
        hardware = self.hardware
        machine = f"CPU cores ({hardware.cores})"
        if hardware.compute_capability:
            machine = f"GPUs ({hardware.replicas}), for which the rules are extrapolated"
        epochs = two_digits(run_size.tokens_read / tokens)
        budget = f"about {two_digits(run_size.tokens_read):,.0f} tokens, or {epochs:g} epochs"
        if not self.has_budget:
            budget = f"none, so until validation stops gaining; sized for {budget}"
        elif run_size.tokens_read < run_size.budget_tokens:
            budget += "; it ends early, as more would gain nothing on so little text"
        why_so_many = ", which grows with the text" if self._pieces else ""
        why_so_wide = "sized by the tokens to read"
        why_this_rate = "by the width and the steps"
        if config.load_model:
            why_so_wide = "load_model's"
            why_this_rate = "the lower, the more often the text is read"
        shape = f"embedding {model.embedding_size}, layers {'-'.join(map(str, model.layers))}"
        lines = {
            "Devices": f"{machine}; {config.dtype}",
            "Budget": budget,
            "Text": f"{tokens:,} tokens, in a vocabulary of {vocabulary:,}{why_so_many}",
            "Model": f"{shape}, {model.softmax} softmax: {why_so_wide}",
            "Batch": f"{run_size.rows} rows x {run_size.window} tokens; a longer run bears more of both",
            "Dropout": f"{config.dropout.output:g}, by the epochs and the size of the text",
            "Rate": f"{config.optimizer.learning_rate:g}, {why_this_rate}",
        }
        rows = (f"  {name + ':':<10}{text}" for name, text in lines.items())
        title = "The recipe (any flag wins over it, and --print_config shows it all):"
        return "\n".join([title, *rows])
