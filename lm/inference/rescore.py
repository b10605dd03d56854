"""Rescoring n-best lists."""

import functools
import itertools
import math
import operator
import sys
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm.config import Config
from lm.data.text.tokenizer import SPECIAL_TOKEN, WARNING_SHARE, WORD, Ids, Tokenizer
from lm.evaluation.segments import Segments
from lm.inference import nbest
from lm.inference.engines import Engine, Scores
from lm.inference.nbest import (
    Groups,
    Lists,
    Record,
    Values,
    comparable_characters,
    error_summary,
    errors_of,
    has_no_spaces,
    read_references,
)
from lm.inference.score import LineScorer
from lm.runs.exported import ModelFolder
from lm.runs.folder import TUNED_WEIGHTS, StoredModel
from lm.storage import checksum_matches, explain, read_json, with_checksum, write_json
from lm.util import machine
from lm.util.console import note, say, warn
from lm.util.errors import Damaged, UserError

# A recogniser's hypotheses in the letter case of the text that a model learnt from.


def _outside_tags(fold: Callable[[str], str]) -> Callable[[str], str]:
    return lambda text: "".join(
        x if i % 2 else fold(x) for i, x in enumerate(SPECIAL_TOKEN.split(text))
    )


def _log_prob(form: str, engine: Engine, counts: NDArray[np.int64] | None) -> float:
    """Pieces are long enough for their counts to tell. Of characters, the model has to be asked."""
    tokenizer = engine.tokenizer
    if tokenizer.kind == "char":
        return sum(engine.token_log_probs(tokenizer.lookup(f" {form} ")))
    ids = tokenizer.lookup(tokenizer.tokenize(form))
    probs = 0.1 / (ids + 1) if counts is None else (counts[ids] + 0.5) / counts.sum()
    return float(np.log(probs).sum())


def _commonest_form(engine: Engine, counts: NDArray[np.int64] | None) -> Callable[[str], str]:
    """Of a word in lower case, among the forms that training saw."""
    tokenizer = engine.tokenizer
    if tokenizer.kind == "word":  # Ids are in order of frequency.
        forms = {token.lower(): token for token in reversed(tokenizer.tokens)}
        return lambda word: forms.get(word, word)

    @functools.lru_cache(1 << 17)
    def commonest(word: str) -> str:
        # An export cannot list its words, only answer for each.
        candidates = dict.fromkeys([word, word.capitalize(), word.title(), word.upper()])
        seen = list(filter(tokenizer.has_seen, candidates)) or [word]
        if len(seen) == 1:
            return seen[0]
        return max(seen, key=lambda form: _log_prob(form, engine, counts))

    return commonest


def _has_one_case(text: str) -> bool:
    return text.isupper() or text.islower()


def truecaser(
    engine: Engine, counts: NDArray[np.int64] | None, texts: Collection[str]
) -> Callable[[str], str]:
    """For each of `texts`. `counts` say how often training saw each token."""
    if engine.tokenizer.spoken.case != "keep":
        return str
    case = engine.tokenizer.letter_case(counts)
    if case == "none":
        return str
    if case != "both":
        return _outside_tags(str.lower if case == "lower" else str.upper)
    if not _has_one_case(SPECIAL_TOKEN.sub("", "".join(texts))):
        return str
    commonest = _commonest_form(engine, counts)
    return functools.partial(
        WORD.sub, lambda x: commonest(x[0].lower()) if _has_one_case(x[0]) else x[0]
    )


UNKNOWN_FLOOR = -10.0
"""In log10. To a model without an <unk> entry KenLM gives -100, which would outweigh all else."""


class Ngram:
    """An n-gram model's score for each hypothesis, through KenLM."""

    def __init__(self, path: Path) -> None:
        if sys.version_info >= (3, 13) and not machine.installed("kenlm"):
            raise UserError(
                "score.ngram needs KenLM, which does not compile on Python 3.13 or later."
            )
        machine.require("score.ngram", "ngram", "kenlm")
        import kenlm

        if not path.is_file():
            raise UserError(
                f"The n-gram model {path} is not a file. Name it with --score.ngram, or leave it out "
                "with --score.ngram_weight=0."
            )
        settings = kenlm.Config()
        settings.show_progress = False
        settings.arpa_complain = kenlm.ARPALoadComplain.NONE
        try:
            self.path = path
            self._model = kenlm.Model(str(path), settings)
        except (OSError, UnicodeError) as error:
            cause = " ".join(str(error).rpartition("threw ")[2].split())[:300]
            raise UserError(f"KenLM cannot read {path} as an n-gram model: {cause}") from None

    def log_probs(self, texts: Collection[str]) -> dict[str, float]:
        """Natural, with the sentence's start and end. The texts are put in the model's letter case."""
        distinct = {word for text in texts for word in text.split()}
        folds: list[Callable[[str], str]] = [str, str.lower, str.upper]
        fold = max(folds, key=lambda each: sum(each(word) in self._model for word in distinct))
        found = {}
        words = 0
        unknown = 0
        for text in texts:
            scores = list(self._model.full_scores(fold(text)))
            total = sum(max(x, UNKNOWN_FLOOR) if is_unknown else x for x, _, is_unknown in scores)
            found[text] = total * math.log(10)
            words += len(scores) - 1
            unknown += sum(each[2] for each in scores)
        if unknown > WARNING_SHARE * words:
            warn(
                f"{self.path} lacks {unknown / words:.0%} of the hypotheses' words. Check its language."
            )
        return found


# Choosing among hypotheses by a weighted sum of scores.


class RescoringWeights(NamedTuple):
    lm_weight: float
    length_bonus: float
    unknown_penalty: float
    graph_weight: float
    ngram_weight: float = 0
    frequency_discount: float = 0
    bigram_discount: float = 0

    def total(self, terms: "RescoringWeights") -> float:
        return float(sum(map(operator.mul, self, terms)))


DEFAULT_WEIGHTS = RescoringWeights(0.2, 0, 1, 1, frequency_discount=0.2)
"""With the discount equal to the weight, the model counts only for what the context tells it. So a
word costs nothing as such, and no bonus has to make up for it."""
DEFAULT_NGRAM_WEIGHT = 0.05


class Features(NamedTuple):
    acoustic: Values
    weighted: Values
    """[H, weights]: what each of the `RescoringWeights` multiplies."""
    groups: Groups

    def totals(self, weights: RescoringWeights) -> Values:
        return self.acoustic + np.einsum("hw,w->h", self.weighted, weights)

    def choices(self, weights: RescoringWeights) -> NDArray[np.int64]:
        """[U] indices of hypotheses. A tie goes to the one that the recogniser ranked higher."""
        return self.groups.best(self.totals(weights))

    def informative(self) -> list[str]:
        """The weights that can change a choice."""
        differs = map(np.any, self.groups.gaps(self.weighted).T)
        return list(itertools.compress(RescoringWeights._fields, differs))


def unigram_nlls(tokenizer: Tokenizer, counts: NDArray[np.int64] | None) -> NDArray[np.float64]:
    """Minus each token's log-probability by its count in training alone."""
    return np.zeros(len(tokenizer)) if counts is None else -np.log((counts + 0.5) / counts.sum())


def bigram_nll_per_line(lines: Sequence[Ids], engine: Engine) -> Values:
    """Minus each line's log-probability, if the model is shown only the one token before each.

    A recogniser has learnt such short context itself. Zheng et al. (2022) take it off by a bigram of its
    transcripts, which users seldom have.
    """
    ids = np.concatenate(lines)
    # Each line ends with an end of line, which is the input for the next line's first token.
    inputs, row_of = np.unique(np.roll(ids, 1), return_inverse=True)
    costs = np.empty(len(ids))
    for _, rows, log_probs in engine.unroll(inputs[:, None]):
        places = np.flatnonzero((row_of >= rows[0]) & (row_of <= rows[-1]))
        costs[places] = -log_probs[row_of[places] - rows[0], ids[places]]
    return np.add.reduceat(costs, np.cumsum([0, *map(len, lines[:-1])]))


def features_of(
    lists: Lists,
    scorer: LineScorer,
    counts: NDArray[np.int64] | None,
    ngram: Ngram | None,
    with_bigrams: bool,
) -> Features:
    """`counts` say how often training saw each token."""
    hypotheses = [each for group in lists.values() for each in group]
    texts = dict.fromkeys(each.text for each in hypotheses)
    second = ngram.log_probs(texts) if ngram else {}
    unigram_nll = unigram_nlls(scorer.tokenizer, counts)
    lines = scorer(map(truecaser(scorer.engine, counts, texts), texts))
    pairs = zip(texts, lines, strict=True)
    scored = {text: (line.log_prob, line.unseen_words, line.ids) for text, line in pairs}
    bigram_nlls = dict.fromkeys(texts, 0.0)
    if with_bigrams:
        costs = bigram_nll_per_line([ids for _, _, ids in scored.values()], scorer.engine)
        bigram_nlls.update(zip(texts, costs.tolist(), strict=True))
    unspaced = has_no_spaces(group[0].text for group in lists.values())
    rows = [
        RescoringWeights(
            lm_weight=scored[text][0],
            length_bonus=len(comparable_characters(text) if unspaced else text.split()),
            unknown_penalty=-scored[text][1],
            graph_weight=graph_score,
            ngram_weight=second.get(text, 0),
            frequency_discount=unigram_nll[scored[text][2]].sum(),
            bigram_discount=bigram_nlls[text],
        )
        for text, _, graph_score, _ in hypotheses
    ]
    acoustic = np.array([each.acoustic_score for each in hypotheses], np.float64)
    return Features(acoustic, np.array(rows, np.float64), Groups(list(map(len, lists.values()))))


# With `score.beam`, the model reads only the hypotheses that a bigram estimate puts within the beam.


LOG_PROB, BIGRAM_NLL = map(RescoringWeights._fields.index, ("lm_weight", "bigram_discount"))


class NullScorer(LineScorer):
    """It cuts lines into tokens, and leaves their scores at 0."""

    def _scores(self, ids: Ids, segments: Segments, detailed: bool) -> Scores:
        return Scores(np.zeros(len(ids), np.float32), None)


def features_within(
    beam: float,
    weights: RescoringWeights,
    lists: Lists,
    scorer: LineScorer,
    counts: NDArray[np.int64] | None,
    ngram: Ngram | None,
) -> Features:
    """Those that would lose even if their estimate were `beam` nats too low are pruned."""
    null_scorer = NullScorer(scorer.engine)
    features = features_of(lists, null_scorer, counts, ngram, with_bigrams=True)
    terms = features.weighted
    groups = features.groups
    terms[:, LOG_PROB] = -terms[:, BIGRAM_NLL]
    totals = features.totals(weights)
    kept = totals + beam * abs(weights.lm_weight) >= totals[groups.best(totals)][groups.owners]

    texts = [each.text for group in lists.values() for each in group]
    fold = truecaser(scorer.engine, counts, dict.fromkeys(texts))
    terms[kept, LOG_PROB] = [x.log_prob for x in scorer(map(fold, itertools.compress(texts, kept)))]
    return features._replace(acoustic=np.where(kept, features.acoustic, -np.inf))


# Find the weights that give the fewest errors.
#
# The count of errors is a staircase in the weights, and its best region is a narrow valley that a
# search along one weight at a time misses. So the choice is softened to a softmax, the errors to be
# expected under it are lowered by gradient descent, and the softmax is sharpened by stages (Smith and
# Eisner 2006). That also passes over accidental dips, which would not carry over to other lists.


INVERSE_TEMPERATURES = (1, 2, 4, 8, 16)
"""For each stage, relative to the spread of the totals within an utterance."""
MIN_SHARE = 0.01
"""Of that spread, which the recogniser's own score keeps even where it does not help."""
STEP_FRACTIONS = 2.0 ** np.arange(-12, 1)
"""From the start to the best weights. The least that does as well is taken: on a few utterances, the
descent can find the recogniser needless, and make every other weight huge."""
RATE, STEPS = 0.03, 200
BETA1, BETA2 = 0.9, 0.99
"""Adam's."""
Vector = NDArray[np.float64]


def _spread(values: Values, groups: Groups) -> float:
    """The typical distance of a hypothesis from its utterance's first, where there is any."""
    gaps = abs(groups.gaps(values))
    return float(np.median(gaps[gaps > 0])) if gaps.any() else 1.0


def _directions(scores: Values, groups: Groups) -> NDArray[np.float64]:
    """Columns of changes to the weights, whose effects are uncorrelated and have a spread of one."""
    gaps = groups.gaps(scores)
    sizes = np.linalg.norm(gaps, axis=0) + 1e-30
    variances, axes = np.linalg.eigh((gaps / sizes).T @ (gaps / sizes))
    axes = axes[:, variances > 1e-9] / sizes[:, None]
    return axes / [_spread(scores @ axis, groups) for axis in axes.T]


def _descended(
    point: Vector, scores: Values, errors: Values, groups: Groups, inverse_temperature: float
) -> Vector:
    """The totals are `scores` `[H, directions]` times `point`. That keeps a length of one, or the
    descent would sharpen the softmax by making every weight larger."""
    mean = np.zeros_like(point)
    square = 0.0
    for step in range(1, STEPS + 1):
        probs = groups.softmax(inverse_temperature * np.einsum("hd,d->h", scores, point))
        weighed = probs * errors
        gradient = np.einsum("h,hd->d", weighed - probs * groups.sums(weighed), scores)
        gradient -= (gradient @ point) * point
        mean += (1 - BETA1) * (gradient - mean)
        square += (1 - BETA2) * (gradient @ gradient - square)
        root = np.sqrt(square / (1 - BETA2**step)) + 1e-9
        point = point - RATE * (1 - step / STEPS) * mean / root
        point /= np.linalg.norm(point)
    return point


def tune_weights(
    features: Features, errors: Values, start: RescoringWeights, fixed: Collection[str]
) -> RescoringWeights:
    """It moves from `start` only for a gain. The `fixed` weights stay as they are there, and so do
    those that could change no choice."""
    free = [name for name in features.informative() if name not in fixed]
    if not free:
        return start
    groups = features.groups
    settled = features.totals(start._replace(**dict.fromkeys(free, 0)))
    indices = list(map(RescoringWeights._fields.index, free))
    columns = np.column_stack([settled, features.weighted[..., indices]])
    directions = _directions(columns, groups)
    scores = columns @ directions
    origin = np.array([getattr(start, x) for x in free])
    found = []
    point = np.linalg.lstsq(directions, [1, *origin])[0] + 1e-9
    point /= np.linalg.norm(point)
    for inverse_temperature in INVERSE_TEMPERATURES:
        scale = inverse_temperature / _spread(scores @ point, groups)
        point = _descended(point, scores, errors, groups, scale)
        own, *weights = directions @ point
        own = max(own, MIN_SHARE * _spread(scores @ point, groups) / _spread(settled, groups))
        found.append(np.array(weights) / own)

    def at(values: Vector) -> RescoringWeights:
        rounded = (float(f"{x:.4g}") for x in values)
        return start._replace(**dict(zip(free, rounded, strict=True)))

    def errors_with(weights: RescoringWeights) -> float:
        return float(errors[features.choices(weights)].sum())

    direction = min(found, key=lambda each: errors_with(at(each))) - origin
    return min([start, *(at(origin + x * direction) for x in STEP_FRACTIONS)], key=errors_with)


# The weights that --tune found, in rescoring.json.


TUNED_FORMAT = 4
"""Format 2 adds the n-gram model and frequency_discount, 3 bigram_discount, and 4 the checksum."""


class Tuned(NamedTuple):
    weights: RescoringWeights
    ngram: str | None
    """The n-gram model that they were tuned with. An export has its name alone."""
    step: int | None
    """Of the model that they were tuned for; None if that was another run's."""
    time: float
    checksum: str | None
    """Of that model's weights. Earlier formats have only its step."""

    def fits(self, model: StoredModel) -> bool:
        if self.checksum and model.checksum:
            return self.checksum == model.checksum
        return self.step == model.step


def tuned_now(weights: RescoringWeights, ngram: Path | None, model: StoredModel) -> Tuned:
    return Tuned(weights, str(ngram) if ngram else None, model.step, time.time(), model.checksum)


def save_tuned(folder: Path, tuned: Tuned, is_export: bool) -> None:
    content = tuned._asdict() | {"weights": tuned.weights._asdict()}
    if is_export and tuned.ngram:
        content["ngram"] = Path(tuned.ngram).name
    write_json(folder / TUNED_WEIGHTS, TUNED_FORMAT, with_checksum(content))


def read_tuned(folder: Path) -> Tuned | None:
    if not (path := folder / TUNED_WEIGHTS).exists():
        return None
    try:
        content = read_json(path, TUNED_FORMAT)
        if "seal" not in content or not checksum_matches(content):
            raise Damaged(f"{path} is damaged.")
    except Damaged as error:
        warn(f"{error} It is passed over; --tune writes it again.")
        return None
    when = content.get("time") or path.stat().st_mtime
    weights = RescoringWeights(**content["weights"])
    return Tuned(weights, content.get("ngram"), content["step"], when, content.get("checksum"))


def tuned_for_model(folder: Path, model: StoredModel) -> Tuned | None:
    """None if the folder's were tuned for another."""
    if (tuned := read_tuned(folder)) and not tuned.fits(model):
        warn(
            f"The rescoring weights in {folder} were tuned for another model, and are not used. "
            "Tune them again."
        )
        return None
    return tuned


def tuned_for_export(
    run: Path, earlier: Path, model: StoredModel, is_same_text: bool
) -> Tuned | None:
    """The later of the run's and of those in the `earlier` export, which may have been tuned there."""
    ours = tuned_for_model(run, model)
    theirs = tuned_for_model(earlier, model) if is_same_text else None
    if not theirs or (ours and ours.time >= theirs.time):
        return ours
    say(f"Keeping the rescoring weights in {earlier}, which were tuned last.")
    return theirs


# Rescoring from start to end: read the lists, settle the weights, choose, and measure.


class Rescored(NamedTuple):
    best: list[dict[str, Any]]
    """For each utterance: its best hypothesis's `id`, `text`, `acoustic_score` and other fields, with
    the model's `log_prob` and the `total_score`."""
    weights: dict[str, float]
    error_rates: dict[str, Any] | None
    """If there were references."""


def _given(config: Config) -> dict[str, float]:
    return config.score.model_dump(include=set(RescoringWeights._fields), exclude_none=True)


def weights_for(
    config: Config, kept: Tuned | None, home: Path
) -> tuple[RescoringWeights, Path | None]:
    """The user's weights over the kept ones, or over the defaults; and the n-gram model, if it counts."""
    named = Path(config.score.ngram).expanduser().resolve() if config.score.ngram else None
    known = home / kept.ngram if kept and kept.ngram else None
    weights = kept.weights if kept else DEFAULT_WEIGHTS
    if named and not known:
        weights = weights._replace(ngram_weight=DEFAULT_NGRAM_WEIGHT)
    if named and kept and kept.ngram not in (str(named), named.name):
        warn(f"The weights were not tuned with {config.score.ngram}. --tune finds them anew.")
    weights = weights._replace(**_given(config))
    ngram = named or known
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
        self.config = config
        self.tune = tune
        self.errors = None
        self.lists = nbest.read_lists(source, config.encoding, config.score.graph_weight != 0)
        if references:
            spoken = read_references(Path(references).expanduser(), config.encoding, self.lists)
            self.errors = errors_of(self.lists, spoken)
        if tune and self.errors:
            self.errors.check_references(str(references))

    def __call__(self, folder: ModelFolder, scorer: LineScorer, model: StoredModel) -> Rescored:
        tokenizer = scorer.tokenizer
        tune = self.tune
        errors = self.errors
        given = _given(self.config)
        kept = None if tune else tuned_for_model(folder.path, model)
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
            features = features_within(beam, weights, *inputs)
        else:
            features = features_of(*inputs, tune or bool(weights.bigram_discount))
        if tune and errors:
            weights = tune_weights(features, errors.counts, weights, fixed=given)
        elif not kept and "lm_weight" not in given:
            say(
                "The weights are not tuned, so the defaults are used. Tune them with --references and --tune."
            )
        say(", ".join(f"score.{name}={value:g}" for name, value in weights._asdict().items()))
        if tune:
            try:
                save_tuned(folder.path, tuned_now(weights, ngram, model), folder.is_export)
            except OSError as error:
                raise UserError(
                    f"The tuned weights could not be kept: {explain(error)} They are above, to give as flags."
                ) from None

        chosen = features.choices(weights)
        totals = features.totals(weights)
        best = []
        starts = features.groups.starts
        for (key, group), index, start in zip(self.lists.items(), chosen, starts, strict=True):
            text, score, _, record = group[index - start]
            log_prob = float(features.weighted[index, LOG_PROB])
            scores = {"log_prob": log_prob, "total_score": float(totals[index])}
            best.append((record or {"id": key, "text": text, "acoustic_score": score}) | scores)
        return Rescored(best, weights._asdict(), errors and error_summary(errors, chosen))
