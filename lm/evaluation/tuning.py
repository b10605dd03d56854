"""Test-time memory: the cache, dynamic evaluation or both, tuned on the validation split.

Tuned values are kept in the run folder's tuning.json, under the weights, text and settings they fit.
"""

import functools
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lm.config import Config
from lm.data.text.tokenizer import Ids
from lm.evaluation import cache
from lm.evaluation.dynamic import DynamicEvaluation, DynamicSettings
from lm.evaluation.perplexity import Evaluator, Observer, split_text
from lm.evaluation.segments import Segments, segments_of
from lm.runs.folder import RunFolder, StoredModel
from lm.storage import digest, explain, read_json, write_json
from lm.util.console import say, warn
from lm.util.errors import Damaged
from lm.util.framework import tf
from lm.util.tensors import Params

FORMAT = 2
"""Format 1's keys name the model by its step, and not the text."""
CACHE_TUNING_TOKENS, DYNAMIC_TUNING_TOKENS = 60_000, 12_000
RELATIVE_THETAS = 2 ** np.arange(0, 6, 0.5)
"""To try, as multiples of one over the states' mean square length."""
INITIAL_SETTINGS = DynamicSettings(rate=0.064, decay=0.002, limit=0.016)
SEARCH = {"limit": 2, "rate": 2, "decay": 3}
"""Dynamic evaluation's values in the order that they are tuned, each with the factor that it moves by."""
MIN_RATE = 1e-9
MIN_GAIN = 1e-3
"""In nats. For less, a search would spend minutes on noise, and take the decay to zero."""
SHARES = np.arange(0, 0.6, 0.01)


def _descend(loss_at: Callable[[float], float], start: float, factor: float) -> float:
    """Move by `factor`, up or else down, for as long as the loss falls. Too high a rate gives a loss
    that is not finite, so from one of those it goes down first."""
    best = start
    best_loss = loss_at(start)
    while not np.isfinite(best_loss) and best > MIN_RATE:
        start = best = best / 10
        best_loss = loss_at(best)
    for step in (factor, 1 / factor):
        for _ in range(8):
            if not (loss := loss_at(best * step)) < best_loss - MIN_GAIN:
                break
            best = best * step
            best_loss = loss
        if best != start:
            break
    return best


def _read_tuning(path: Path) -> dict[str, dict[str, float]]:
    try:
        kept = read_json(path, FORMAT) if path.exists() else {}
    except Damaged as error:
        warn(f"{error} Its values are tuned again.")
        return {}
    return {key: values for key, values in kept.items() if isinstance(values, dict)}


class Adaptation:
    def __init__(
        self, run: RunFolder, model: StoredModel, evaluator: Evaluator, params: Params
    ) -> None:
        self.run = run
        self.model = model
        self.evaluator = evaluator
        self.params = params
        self.config: Config = evaluator.config
        self.values: dict[str, float] = {}
        settings = self.config.eval
        if settings.dynamic:
            device = evaluator.replicas.devices[0]
            self.dynamic = DynamicEvaluation(self.config, run.corpus, params, device)
            names = ["dynamic_rate", "dynamic_decay", "dynamic_limit"]
            self._choose(names, self._tune_dynamic, settings.dynamic_window)
        if settings.cache_size:
            self._choose(("cache_theta", "cache_lambda"), self._tune_cache, settings.cache_size)

    def _choose(
        self, names: Sequence[str], tune: Callable[..., Sequence[float]], size: int
    ) -> None:
        """Take the values from the config, else from the run folder, else from `tune`."""
        given = [getattr(self.config.eval, name) for name in names]
        path = self.run.tuning
        kept = _read_tuning(self.run.tuning)
        method = f"{names[0].split('_')[0]} {size}, given {given}, after {self.values}"
        conditions = self._conditions(self.config)
        key = f"model {self.model.checksum}, conditions {conditions}, {method}"
        former = f"step {self.model.step}, {method}"
        if key not in kept and former in kept and conditions == self._conditions(self.run.config):
            key = former
        if None in given and set(kept.get(key, ())) != set(names):
            unset = [name for name, x in zip(names, given, strict=True) if x is None]
            say(f"Tuning {', '.join(unset)} on the validation split")
            kept[key] = dict(zip(names, tune(*given), strict=True))
            try:
                if self.evaluator.replicas.is_chief:
                    write_json(path, FORMAT, kept)
            except OSError as error:
                warn(f"The tuned values could not be kept in {path}: {explain(error)}")
        self.values |= kept[key] if None in given else dict(zip(names, given, strict=True))
        say(", ".join(f"eval.{name}={self.values[name]:.4g}" for name in names))

    def _conditions(self, config: Config) -> str:
        """The validation text, how it is cut, and the settings of the model that reads it."""
        ids = split_text(self.run.corpus, "valid", config).ids
        dynamic = self.config.eval.dynamic
        segments = segments_of(ids, config, self.evaluator.scorer.eos, dynamic)
        sums = [zlib.crc32(x.astype("<i8").tobytes()) for x in (ids, segments)]
        return digest([sums, dynamic and config.eval.dynamic_window, config.model.model_dump()])

    def _validation(self, tokens: int) -> tuple[Ids, Segments]:
        ids = split_text(self.run.corpus, "valid", self.config).ids
        eos = self.evaluator.scorer.eos
        segments = segments_of(ids, self.config, eos, self.config.eval.dynamic)
        return ids[:tokens], np.minimum(segments[segments[:, 0] < tokens], tokens)

    def _heartbeat(self, _window: Any) -> None:
        self.evaluator.replicas.watchdog.heartbeat()

    def _tune_dynamic(self, *given: float | None) -> list[float]:
        """`given` are the rate, the decay and the limit."""
        ids, segments = self._validation(DYNAMIC_TUNING_TOKENS)
        fixed = dict(zip(DynamicSettings._fields, given, strict=True))
        values = INITIAL_SETTINGS._asdict() | {k: v for k, v in fixed.items() if v is not None}

        @functools.cache
        def loss(dynamic: DynamicSettings) -> float:
            return -float(self.dynamic.log_probs(ids, segments, [self._heartbeat], dynamic).mean())

        def loss_with(name: str, value: float) -> float:
            return loss(DynamicSettings(**values | {name: value}))

        for name, factor in SEARCH.items():
            if fixed[name] is None:
                values[name] = _descend(functools.partial(loss_with, name), values[name], factor)
        return list(values.values())

    def _tune_cache(self, theta: float | None, share: float | None) -> tuple[float, float]:
        ids, segments = self._validation(CACHE_TUNING_TOKENS)
        features = self.evaluator.scorer.first_features(self.params, ids, segments)
        square = float(tf.reduce_mean(tf.reduce_sum(features[:, 0] ** 2, -1)))
        thetas = (RELATIVE_THETAS / max(square, 1e-12)).tolist() if theta is None else [theta]
        votes = cache.Cache(ids, self.config.eval.cache_size, thetas)
        log_probs = self._without_cache(self.params, ids, segments, [votes, self._heartbeat])
        shares = SHARES.tolist() if share is None else [share]
        gains = {
            (theta, share): cache.mixed(log_probs, probs, share).sum()
            for theta, probs in zip(thetas, votes.probs, strict=True)
            for share in shares
        }
        return max(gains, key=gains.__getitem__)

    def _without_cache(
        self, params: Params, ids: Ids, segments: Segments, observers: Sequence[Observer]
    ) -> NDArray[np.floating]:
        if not self.config.eval.dynamic:
            return self.evaluator.scorer.log_probs(params, ids, segments, observers)
        if not len(segments):  # The work of another replica.
            return np.full(len(ids), np.nan)
        rate = self.values["dynamic_rate"]
        decay = self.values["dynamic_decay"]
        dynamic = DynamicSettings(rate, decay, self.values["dynamic_limit"])
        log_probs = self.dynamic.log_probs(ids, segments, observers, dynamic)
        if not np.isfinite(log_probs[segments[-1, 1] - 1]):
            warn(f"Dynamic evaluation diverged. Give an --eval.dynamic_rate below {rate:g}.")
        return log_probs

    def log_probs(
        self, params: Params, ids: Ids, segments: Segments, observers: Sequence[Observer] = ()
    ) -> NDArray[np.floating]:
        if not self.config.eval.cache_size:
            return self._without_cache(params, ids, segments, observers)
        votes = cache.Cache(ids, self.config.eval.cache_size, [self.values["cache_theta"]])
        log_probs = self._without_cache(params, ids, segments, [votes, *observers])
        return cache.mixed(log_probs, votes.probs[0], self.values["cache_lambda"])
