"""Rescoring from start to end: read the lists, settle the weights, choose, and measure."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from lm.config import Config
from lm.console import note, say, warn
from lm.errors import UserError
from lm.inference.rescoring import choice, error_rates, lists, shortlist, stored, tuning
from lm.inference.rescoring.choice import Weights
from lm.inference.rescoring.lists import Record
from lm.inference.rescoring.ngram import Ngram
from lm.inference.rescoring.references import read_references
from lm.inference.scoring import LineScorer
from lm.runs.exported import ModelFolder
from lm.runs.folder import Stored
from lm.storage import explain


class Rescored(NamedTuple):
    best: list[dict[str, Any]]
    """For each utterance: its best hypothesis's `id`, `text`, `acoustic_score` and other fields, with
    the model's `log_prob` and the `total_score`."""
    weights: dict[str, float]
    error_rates: dict[str, Any] | None
    """If there were references."""


def _given(config: Config) -> dict[str, float]:
    return config.score.model_dump(include=set(Weights._fields), exclude_none=True)


def weights_for(
    config: Config, kept: stored.Tuned | None, home: Path
) -> tuple[Weights, Path | None]:
    """The user's weights over the kept ones, or over mild ones; and the n-gram model, if it counts."""
    named = Path(config.score.ngram).expanduser().resolve() if config.score.ngram else None
    known = home / kept.ngram if kept and kept.ngram else None
    weights = kept.weights if kept else choice.MILD
    if named and not known:
        weights = weights._replace(ngram_weight=choice.MILD_NGRAM_WEIGHT)
    if named and kept and kept.ngram not in (str(named), named.name):
        warn(f"The weights were not tuned with {config.score.ngram}. --tune finds them anew.")
    weights, ngram = weights._replace(**_given(config)), named or known
    if weights.ngram_weight and not ngram:
        note("score.ngram_weight: no effect without score.ngram.")
    return weights, ngram if weights.ngram_weight else None


class Rescorer:
    """It checks its input before it is given a model, which takes seconds to load."""

    def __init__(
        self,
        config: Config,
        source: str | Path | Iterable[Record],
        references: str | Path | None,
        tune: bool,
    ) -> None:
        if tune and not references:
            raise UserError(
                "--tune needs --references: a file with a line `ID words` for each utterance."
            )
        self.config, self.tune, self.errors = config, tune, None
        self.lists = lists.read_lists(source, config.encoding, config.score.graph_weight != 0)
        if references:
            said = read_references(Path(references).expanduser(), config.encoding, self.lists)
            self.errors = error_rates.errors_of(self.lists, said)
        if tune and self.errors:
            self.errors.check_hope(str(references))

    def __call__(self, folder: ModelFolder, scorer: LineScorer, model: Stored) -> Rescored:
        tokenizer, tune, errors, given = (
            scorer.tokenizer,
            self.tune,
            self.errors,
            _given(self.config),
        )
        kept = None if tune else stored.for_model(folder.path, model)
        weights, ngram = weights_for(self.config, kept, folder.path)
        knows_words = tokenizer.kind == "word" or tokenizer.word_list or tokenizer.word_filter
        if not knows_words and (tune or weights.unknown_penalty):
            note(
                "This model has no list of its training words, so unknown_penalty counts unknown tokens."
            )
        if folder.counts is None and (tune or weights.frequency_discount):
            note(
                "score.frequency_discount: no effect, as this export has no token counts. Export again."
            )
        inputs = self.lists, scorer, folder.counts, Ngram(ngram) if ngram else None
        if (beam := self.config.score.beam) and tune:
            note("score.beam: no effect with --tune, which needs every score.")
        if beam and not tune:
            features = shortlist.features_within(beam, weights, *inputs)
        else:
            features = choice.features_of(*inputs, tune or bool(weights.bigram_discount))
        if tune and errors:
            weights = tuning.tuned(features, errors.counts, weights, fixed=given)
        elif not kept and "lm_weight" not in given:
            say(
                "The weights are not tuned, so mild ones are used. Tune them with --references and --tune."
            )
        say(", ".join(f"score.{name}={value:g}" for name, value in weights._asdict().items()))
        if tune:
            try:
                stored.save(folder.path, stored.tuned_now(weights, ngram, model), folder.is_export)
            except OSError as error:
                raise UserError(
                    f"The tuned weights could not be kept: {explain(error)} They are above, to give as flags."
                ) from None

        chosen, totals, best = features.choices(weights), features.totals(weights), []
        for (key, group), index, start in zip(
            self.lists.items(), chosen, features.groups.starts, strict=True
        ):
            text, score, _, record = group[index - start]
            scores = {
                "log_prob": float(features.weighted[index, 0]),
                "total_score": float(totals[index]),
            }
            best.append((record or {"id": key, "text": text, "acoustic_score": score}) | scores)
        return Rescored(best, weights._asdict(), errors and error_rates.summary(errors, chosen))
