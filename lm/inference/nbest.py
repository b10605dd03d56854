"""A recogniser's n-best lists, their references, and their error rates."""

import functools
import math
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm.data.corpus import reading
from lm.data.corpus.files import STDIN, File
from lm.data.corpus.splits import natural
from lm.data.corpus.transcripts import TRN_LINE, Alternation, Marked, Words, marked, spoken_text
from lm.data.text.tokenizer import fold_case
from lm.util.console import say, warn
from lm.util.errors import UserError

KALDI_ACOUSTIC_SCALE = 0.1
"""Its recipes' usual one. Tuning the weight of the graph's score makes up for another."""
KALDI_WORDS = ("words_text", "text")
KALDI_ACOUSTIC = ("ac_cost", "acwt")
KALDI_GRAPH = (["lm_cost"], ["lmwt"], ["lmwt.withlm"], ["lmwt.nolm", "lmwt.lmonly"])
"""The files whose sum is the graph's cost."""

Record = dict[str, Any]
ID_FIELDS = ("id", "utterance_id", "utt_id")
SCORE_FIELDS = ("acoustic_score", "am_score", "score")


class Hypothesis(NamedTuple):
    text: str
    acoustic_score: float
    graph_score: float = 0.0
    """From the language model and lexicon that the recogniser itself used."""
    record: Record | None = None
    """All its fields, if it came as JSON."""


Lists = dict[str, list[Hypothesis]]
"""By utterance. Each begins with the recogniser's own choice."""


class ListEntry(NamedTuple):
    utterance: str
    rank: int | None
    place: Path | str
    hypothesis: Hypothesis


def text_of(path: Path, encoding: str) -> Iterator[str]:
    return reading.read_raw_text(File.on_disk(path, str(path)), encoding)


def by_id(lines: Iterable[str], path: Path) -> dict[str, str]:
    """Lines of an id and then anything, as in Kaldi's `text`."""
    found: dict[str, str] = {}
    for number, line in enumerate(lines, 1):
        if words := line.split():
            if words[0] in found:
                raise UserError(
                    f"{path}, line {number}: {words[0]} is there twice. A line is an id and its words."
                )
            found[words[0]] = " ".join(words[1:])
    return found


def _table(path: Path, encoding: str) -> dict[str, str]:
    return by_id(reading.in_lines(text_of(path, encoding)), path)


def _numbers(path: Path, keys: dict[str, str], encoding: str) -> Iterator[float]:
    values = _table(path, encoding)
    for key in keys:
        text = values.get(key, "nothing")
        try:
            value = float(re.sub(r"^tensor\(([^,)]*).*", r"\1", text))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise UserError(f"{path} has {text[:40]} for {key}, and not a finite number.")
        yield value


def _in_order(folder: Path, pattern: str) -> list[Path]:
    return sorted(folder.rglob(pattern), key=lambda path: natural(str(path)))


def _espnet(folder: Path, encoding: str) -> Iterator[ListEntry]:
    for home in _in_order(folder, "[0-9]*best_recog"):
        texts = _table(home / "text", encoding)
        rank = natural(home.name)[1]
        scores = _numbers(home / "score", texts, encoding)
        for (key, text), score in zip(texts.items(), scores, strict=True):
            yield ListEntry(key, rank, home, Hypothesis(text, score))


def _one_of(home: Path, names: Iterable[str]) -> Path | None:
    return next((home / name for name in names if (home / name).exists()), None)


def _kaldi_job(home: Path, encoding: str, needs_graph: bool) -> Iterator[ListEntry]:
    """`nbest-to-linear` writes costs, under the utterance's id with `-RANK` added."""
    words = _one_of(home, KALDI_WORDS)
    acoustic = _one_of(home, KALDI_ACOUSTIC)
    if not (words and acoustic):
        raise UserError(f"{home} has no {' or '.join(KALDI_WORDS)}. Make it with int2sym.pl.")
    texts = _table(words, encoding)
    if "".join(texts.values()).replace(" ", "").isdigit():
        raise UserError(
            f"{words} holds numbers, and not words. Turn them into words with int2sym.pl."
        )
    if bad := next((key for key in texts if not re.fullmatch(r".+-\d+", key)), None):
        raise UserError(f"{words}: {bad} does not end in a rank, as in utterance-1.")
    graph = next((x for x in KALDI_GRAPH if all((home / name).exists() for name in x)), [])
    if needs_graph and not graph:
        raise UserError(
            f"{home} lacks the graph's cost, the third output of nbest-to-linear. Name that file "
            "lm_cost, or do without it by --score.graph_weight=0."
        )
    costs = [_numbers(home / name, texts, encoding) for name in (acoustic.name, *graph)]
    for (key, text), cost, *graph_costs in zip(texts.items(), *costs, strict=True):
        utterance, _, rank = key.rpartition("-")
        hypothesis = Hypothesis(text, -KALDI_ACOUSTIC_SCALE * cost, -sum(graph_costs))
        yield ListEntry(utterance, int(rank), home, hypothesis)


def _kaldi(folder: Path, encoding: str, needs_graph: bool) -> Iterator[ListEntry]:
    costs = (path for name in KALDI_ACOUSTIC for path in _in_order(folder, name))
    for home in dict.fromkeys(path.parent for path in costs):
        yield from _kaldi_job(home, encoding, needs_graph)


def _field(record: Record, names: tuple[str, ...], place: str) -> Any:
    for name in names:
        if name in record:
            return record[name]
    raise UserError(f"{place} has no '{names[0]}'. A hypothesis needs id, text and acoustic_score.")


def _from_records(records: Iterable[tuple[str, Record]]) -> Iterator[ListEntry]:
    for place, record in records:
        utterance = _field(record, ID_FIELDS, place)
        score = _field(record, SCORE_FIELDS, place)
        if not isinstance(utterance, str | int):
            raise UserError(f"{place}: the id must be text or a whole number.")
        is_number = isinstance(score, int | float | np.floating) and not isinstance(score, bool)
        if not (is_number and -1e300 < score < 1e300):
            raise UserError(
                f"{place}: the acoustic score must be a finite number, not {score!r:.40}."
            )
        text = reading.text_value(_field(record, ("text",), place), "text", place)
        whole = record | {"id": utterance, "acoustic_score": score}
        hypothesis = Hypothesis(" ".join(text.split()), float(score), record=whole)
        rank = record["rank"] if type(record.get("rank")) is int else None
        key = reading.text_value(str(utterance), "id", place).strip()
        yield ListEntry(key, rank, place, hypothesis)


def _ranked(found: list[ListEntry]) -> list[Hypothesis]:
    """A recogniser need not rank by the score that it writes: ESPnet's transducers do not."""
    if any(each.rank is None for each in found):
        return sorted((each.hypothesis for each in found), key=lambda x: -x.acoustic_score)
    by_rank: dict[int, ListEntry] = {}
    for each in found:
        if (other := by_rank.setdefault(each.rank or 0, each)) is not each:
            raise UserError(
                f"{other.place} and {each.place} both hold hypothesis {each.rank} of {each.utterance}, "
                "so they are of two decodings. Give --input the lists of one."
            )
    return [by_rank[rank].hypothesis for rank in sorted(by_rank)]


def read_lists(
    source: str | Path | Iterable[Record], encoding: str, needs_graph: bool = True
) -> Lists:
    """From a folder, a file of JSON Lines (- is stdin), or such records themselves."""
    if not isinstance(source, str | Path):
        found = [*_from_records((f"Hypothesis {n}", dict(x)) for n, x in enumerate(source, 1))]
        source = "The list"
    elif (path := Path(source).expanduser()).is_dir():
        found = [*_espnet(path, encoding), *_kaldi(path, encoding, needs_graph)]
    elif source == "-" or path.exists():
        file = STDIN if source == "-" else File.on_disk(path, str(path))
        records = reading.json_records(reading.read_raw_text(file, encoding), file.name)
        found = [*_from_records(records)]
    else:
        raise UserError(f"--input {path} does not exist.")
    if not found:
        raise UserError(
            f"{source} holds no hypotheses. Give ESPnet's logdir (with folders such as 1best_recog), a "
            "folder of Kaldi's words_text, ac_cost and lm_cost, or a JSON Lines file."
        )
    groups: dict[str, list[ListEntry]] = {}
    for each in found:
        groups.setdefault(each.utterance, []).append(each)
    return {key: _ranked(group) for key, group in groups.items()}


Values = NDArray[np.float64]
"""[H], or [H, ...]"""


class Groups:
    """Hypotheses lie in one flat array, utterance after utterance, so that a long list pads no other.

    H is the number of hypotheses, and U of utterances."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self.starts: NDArray[np.int64] = np.cumsum(sizes) - sizes
        """[U] each utterance's first hypothesis."""
        self.owners = np.repeat(np.arange(len(sizes)), sizes)
        """[H] each hypothesis's utterance."""

    def gaps(self, values: Values) -> Values:
        """Each hypothesis's, less those of its utterance's first."""
        return values - values[self.starts][self.owners]

    def sums(self, values: Values) -> Values:
        """For each hypothesis, over its utterance."""
        return np.add.reduceat(values, self.starts)[self.owners]

    def softmax(self, values: Values) -> Values:
        powers = np.exp(values - np.maximum.reduceat(values, self.starts)[self.owners])
        return powers / self.sums(powers)

    def best(self, values: Values) -> NDArray[np.int64]:
        """[U] indices of the highest. A tie goes to the first."""
        return np.lexsort((-values, self.owners))[self.starts]


# The one form in which hypotheses and references are compared.


TAGS = re.compile(r"</?s>|<unk>")
"""Recognisers write these, and nobody says them."""
LONE_APOSTROPHE = re.compile(r"(?<!\w)'|'(?!\w)")
UNSPACED_SCRIPTS = ("CJK", "HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")
UNSPACED_SHARE = 0.25
"""Of the letters. A character of these scripts stands for several of a loan word's."""


@functools.cache
def _without_punctuation(character: str) -> str:
    return " " if character != "'" and unicodedata.category(character)[0] == "P" else character


def comparable_words(text: str) -> list[str]:
    """Folded, and without punctuation but for apostrophes within words."""
    characters = map(_without_punctuation, TAGS.sub(" ", fold_case(text)))
    return LONE_APOSTROPHE.sub(" ", "".join(characters)).split()


def comparable_characters(text: str) -> list[str]:
    return list("".join(comparable_words(text)))


@functools.cache
def _is_unspaced(letter: str) -> bool:
    return unicodedata.name(letter, "").startswith(UNSPACED_SCRIPTS)


def has_no_spaces(texts: Iterable[str]) -> bool:
    """By its script: where a segmenter has put spaces in, two segmenters would not agree on them."""
    letters = [_is_unspaced(x) for text in texts for x in text if x.isalpha()]
    return sum(letters) > UNSPACED_SHARE * len(letters)


# What was really said: lines of `ID words`, sclite's `words (ID)`, or JSON Lines.


TEXT_FIELDS = ("text", "reference", "ref", "transcript")


def _from_json(lines: list[str], path: Path) -> Iterator[tuple[str, str]]:
    for place, record in reading.json_records((f"{line}\n" for line in lines), str(path)):
        key = next((x for x in ID_FIELDS if x in record), None)
        field = next((x for x in TEXT_FIELDS if x in record), None)
        if not (key and field):
            raise UserError(f"{place} needs the fields id and text, and has: {', '.join(record)}.")
        yield str(record[key]).strip(), reading.text_value(record[field], field, place)


def read_references(
    path: Path, encoding: str, utterances: Collection[str]
) -> Mapping[str, str | Marked]:
    lines = list(reading.in_lines(text_of(path, encoding)))
    written = [line for line in lines if line.strip() and not line.startswith(";;")]
    matches = list(map(TRN_LINE.fullmatch, written))
    pairs: list[tuple[str, str | Marked]]
    # A line of sclite's may begin with a brace too, and one of JSON never ends in a bracket.
    if written and written[0].lstrip().startswith("{") and not matches[0]:
        pairs = list(_from_json(lines, path))
    elif ".trn" in path.name.lower() or any(x and x[2] in utterances for x in matches):
        if None in matches:
            number = lines.index(written[matches.index(None)]) + 1
            raise UserError(
                f"{path}, line {number} does not end in an id in brackets, as .trn's do."
            )
        pairs = [(x[2], marked(x[1], f"{path}, utterance {x[2]}")) for x in matches if x]
    else:
        return by_id(lines, path)
    found: dict[str, str | Marked] = {}
    for key, text in pairs:
        if key in found:
            raise UserError(f"{path} has the id {key} twice.")
        found[key] = text
    return found


# Error rates against references, in percent: of words, or of characters in text without spaces.


RESAMPLES = 2000
MAX_ORACLE_RATE = 80
"""Where even the best hypotheses have so many errors, the references are of something else."""
Units = Callable[[str], list[str]]
AN_ERROR = 1 << 32
"""An alignment's cost is this for each error, and 1 for each unit of the reference."""


def _rate(counts: Values, lengths: NDArray[np.int64]) -> float:
    return float(100 * counts.sum() / max(1, lengths.sum()))


class Errors(NamedTuple):
    """An utterance without a reference has no length and no errors."""

    counts: Values
    """Of each hypothesis: units replaced, dropped and added."""
    lengths: NDArray[np.int64]
    """For each hypothesis, of its reference. As in sclite, that is with the choices that fit it best."""
    has_reference: NDArray[np.bool_]
    unit: str
    """words or characters"""
    groups: Groups
    undecoded: NDArray[np.int64]
    """[references, 2]: the errors and lengths of those that have no hypothesis. No choice changes
    their errors, so only `summary` counts them."""

    def rate(self, choices: NDArray[np.int64]) -> float:
        return _rate(self.counts[choices], self.lengths[choices])

    @property
    def oracle_rate(self) -> float:
        return self.rate(self.groups.best(-self.counts))

    def check_references(self, references: str) -> None:
        if self.oracle_rate >= MAX_ORACLE_RATE:
            raise UserError(
                f"Even the best hypotheses have {self.oracle_rate:.0f}% errors, so {references} cannot "
                "be what was said, and nothing was tuned. Check its ids, script and spelling."
            )


def _named(ids: Collection[str]) -> str:
    return ", ".join(list(ids)[:10]) + (", ..." if len(ids) > 10 else "")


def _advanced(
    costs: NDArray[np.int64], reference: Marked, hypothesis: NDArray[np.str_], units: Units
) -> NDArray[np.int64]:
    """Levenshtein's recurrence. `costs` [len(hypothesis) + 1] are of aligning each prefix of `hypothesis` with
    what precedes `reference`, and the result is the same for its end."""
    insertions = AN_ERROR * np.arange(len(costs))
    for part in reference:
        if isinstance(part, Alternation):
            options = [_advanced(costs, x, hypothesis, units) for x in part.alternatives]
            costs = np.min(options, axis=0)
            continue
        for unit in units(part.text):
            replaced = costs[:-1] + AN_ERROR * (hypothesis != unit)
            costs = costs + AN_ERROR * (not part.is_optional)
            costs[1:] = np.minimum(costs[1:], replaced)
            costs = np.minimum.accumulate(costs - insertions) + insertions + 1
    return costs


def _aligned(reference: Marked, texts: list[str], units: Units) -> list[tuple[int, int]]:
    """For each text, its fewest errors and the reference's length with those."""
    from rapidfuzz.distance import Levenshtein

    if all(isinstance(part, Words) and not part.is_optional for part in reference):
        words = units(spoken_text(reference))
        return [(Levenshtein.distance(words, units(text)), len(words)) for text in texts]
    found = []
    for text in texts:
        hypothesis = np.array(units(text), np.str_)
        costs = _advanced(AN_ERROR * np.arange(len(hypothesis) + 1), reference, hypothesis, units)
        found.append(divmod(int(costs[-1]), AN_ERROR))
    return found


def errors_of(lists: Lists, references: Mapping[str, str | Marked]) -> Errors:
    marked_references: dict[str, Marked]
    marked_references = {k: [Words(x)] if isinstance(x, str) else x for k, x in references.items()}
    spoken = [spoken_text(marked_references[key]) for key in lists if key in marked_references]
    unspaced = has_no_spaces(spoken)
    units = comparable_characters if unspaced else comparable_words
    if not any(map(units, spoken)):
        raise UserError(
            f"The references have no words for any utterance, such as {next(iter(lists))}. A line of "
            "--references is an id and its words."
        )
    if lacking := [key for key in lists if key not in references]:
        warn(
            f"{len(lacking):,} utterances have no reference, and count in no error rate: {_named(lacking)}"
        )
    if undecoded := [key for key in references if key not in lists]:
        warn(
            f"{len(undecoded):,} references have no hypothesis, and count as deleted: {_named(undecoded)}"
        )
    aligned = []
    for key, group in lists.items():
        texts = [each.text for each in group]
        reference = marked_references.get(key)
        aligned += [(0, 0)] * len(texts) if reference is None else _aligned(reference, texts, units)
    deleted = [_aligned(marked_references[x], [""], units)[0] for x in undecoded]
    counts, lengths = np.array(aligned, np.int64).T
    return Errors(
        counts.astype(np.float64),
        lengths,
        np.array([key in marked_references for key in lists]),
        "characters" if unspaced else "words",
        Groups(list(map(len, lists.values()))),
        np.array(deleted, np.int64).reshape(-1, 2),
    )


def error_summary(errors: Errors, chosen: NDArray[np.int64]) -> dict[str, Any]:
    """Against the recogniser's own choices. Also says the gain's bootstrap interval."""
    kept = errors.has_reference
    oracle = errors.groups.best(-errors.counts)
    choices = {"before": errors.groups.starts, "after": chosen, "oracle": oracle}
    deleted, undecoded = errors.undecoded.T
    counts = {k: np.append(errors.counts[x][kept], deleted) for k, x in choices.items()}
    lengths = {k: np.append(errors.lengths[x][kept], undecoded) for k, x in choices.items()}
    utterances = len(lengths["after"])

    def rate(name: str, among: NDArray[np.int64] | slice) -> float:
        return _rate(counts[name][among], lengths[name][among])

    random = np.random.default_rng(0)
    draws = (random.integers(utterances, size=utterances) for _ in range(RESAMPLES))
    low, high = np.percentile([rate("before", x) - rate("after", x) for x in draws], [2.5, 97.5])
    rates = {name: rate(name, slice(None)) for name in choices}
    gain = rates["before"] - rates["after"]
    say(f"Gain: {gain:.2f} points; 95% bootstrap interval over utterances: {low:.2f} to {high:.2f}")
    named = {f"{errors.unit[0]}er_{name}": each for name, each in rates.items()}
    return {"utterances": utterances, errors.unit: int(lengths["after"].sum()), **named}
