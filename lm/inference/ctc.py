"""Decoding a CTC model's output with the language model."""

import functools
import itertools
import math
import operator
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Generator, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm.data.text.pieces import SPACE_MARK
from lm.data.text.tokenizer import UNK, Tokenizer, fold_case
from lm.inference.engines import run_batched
from lm.inference.fusion import History, Request, WordScorer, unrolled
from lm.inference.nbest import Hypothesis, errors_of, has_no_spaces
from lm.inference.rescore import Features, RescoringWeights, tune_weights
from lm.util.errors import UserError

# A CTC model's labels, as each toolkit writes them, in the one form that the search reads.


Labels = Sequence[str] | Mapping[str, int] | Mapping[int, str]

BLANK = re.compile(r"|<(pad|blank|blk|eps)>|\[(pad|blank)\]", re.IGNORECASE)
SILENT = re.compile(
    rf"{BLANK.pattern}|<(unk|/?s|[bes]os|sos/eos|mask)>|\[(unk|cls|sep|mask|unused\d+)\]"
    r"|\u2581?\u2047\u2581?|#\d+",
    re.IGNORECASE,
)
"""The labels that stand for no text. `#0` is one of icefall's disambiguation symbols."""
SPACE = re.compile(r"[\s|\u2581]|<space>|<0x(0[9A-D]|20)>", re.IGNORECASE)
BYTE = re.compile(r"<0x([0-9A-F]{2})>")
CONTINUATION = re.compile(r"##.*[^#].*")
"""WordPiece marks the pieces that do not begin a word."""
OTHER_MARK = re.compile(r"<.+>|\[.+\]|[^@]@@$|^##.*\w|[\s\u2581\ud800-\udfff]")


class Alphabet:
    """In the search, 0 is the blank and 1 the end of a word, however many labels there are for each."""

    def __init__(self, labels: Labels, columns: int | None, blank: int | str | None = None) -> None:
        """`columns` is the width of the model's output, if there is any output."""
        names = _listed(labels)
        names = [""] if columns is None else _of_each_column(names, columns, blank)
        self._silent = [i for i, x in enumerate(names) if SILENT.fullmatch(x)]
        self._spaces = [i for i, x in enumerate(names) if SPACE.fullmatch(x)]
        self._others = sorted(set(range(len(names))) - {*self._silent, *self._spaces})
        others = [names[i] for i in self._others]
        _refuse_byte_level(others)
        begins, texts = _without_marks(others)
        self.letters = [text for text, x in zip(texts, others, strict=True) if not BYTE.match(x)]
        self.gap = " "
        if not self._spaces and not any(begins):
            if has_no_spaces(self.letters):
                self.gap = ""
                begins = [not "\udc80" <= x <= "\udcbf" for x in texts]  # Not within a character.
            elif doubtful := [x for x in self.letters if len(x) > 1 or x == "_"]:
                raise UserError(
                    f"No label shows where a word ends, so {doubtful[0]!r} is not understood. Write "
                    f'" " for the label between words, or {SPACE_MARK} before each piece that begins one.'
                )
        self.texts = ["", "", *texts]
        self.ends_word = [False, True, *begins]

    def merged(self, probabilities: NDArray[np.float64]) -> NDArray[np.float64]:
        """From `[frames, columns]` to `[frames, texts]`."""
        sums = [probabilities[:, group].sum(1) for group in (self._silent, self._spaces)]
        return np.column_stack([*sums, probabilities[:, self._others]])


def spelt(texts: str) -> str:
    """Some of `Alphabet.texts` in a row, with their bytes made into characters."""
    return texts.encode(errors="surrogateescape").decode(errors="replace")


def _listed(labels: object) -> list[str]:
    if isinstance(labels, Mapping):
        by_id = {i: x for x, i in labels.items() if isinstance(i, int | np.integer)} or labels
        labels = [by_id.get(i) for i in range(len(labels))]
    if isinstance(labels, np.ndarray):
        labels = labels.tolist()
    if not (isinstance(labels, Sequence) and labels and all(isinstance(x, str) for x in labels)):
        raise UserError(
            "labels must be a list of strings, one for each column of log_probs, or a dict of "
            "them and their ids, which run from 0 without a gap."
        )
    return list(labels)


def _of_each_column(labels: list[str], columns: int, blank: object) -> list[str]:
    """With "" for the blank."""
    if all(map(SILENT.fullmatch, labels[columns:])):  # A tokenizer adds these to the model's own.
        labels = labels[:columns]
    if columns - len(labels) not in (0, 1):
        raise UserError(
            f"An utterance's log_probs must be [frames, {len(labels)}], with one more column if the "
            f"labels lack the blank, and have {columns} columns."
        )
    is_listed = columns == len(labels)
    if blank is None:
        column = _usual_blank(labels, is_listed)
    elif isinstance(blank, str) and is_listed and blank in labels:
        column = labels.index(blank)
    elif isinstance(blank, int | np.integer) and -columns <= int(blank) < columns:
        column = int(blank) % columns
    else:
        raise UserError(
            f"blank must be a column from 0 to {columns - 1}, or its label if every column has one, "
            f"and is {blank!r}."
        )
    return [*labels[:column], "", *labels[column + is_listed :]]


def _usual_blank(labels: list[str], is_listed: bool) -> int:
    named = [i for i, x in enumerate(labels) if BLANK.fullmatch(x)]
    if not is_listed and named:
        raise UserError(
            f"log_probs has one column more than the labels, though {labels[named[0]]!r} would be "
            "the blank. Add the missing label, or give the blank's column as blank=, -1 for the last."
        )
    if not is_listed:
        return len(labels)  # As in NeMo.
    if named:
        return named[0]
    if "_" in labels:
        return labels.index("_")  # As in pyctcdecode.
    raise UserError("No label is known as the blank. Give its column or its label as blank=.")


def _without_marks(labels: list[str]) -> tuple[list[bool], list[str]]:
    """Whether each label begins a word, and its text. A byte beyond ASCII is a lone surrogate."""
    marks_starts = any(x.startswith((SPACE_MARK, " ")) for x in labels)
    is_wordpiece = not marks_starts and any(map(CONTINUATION.fullmatch, labels))
    begins, texts = [], []
    for label in labels:
        if byte := BYTE.fullmatch(label):
            begins.append(False)
            texts.append(bytes.fromhex(byte[1]).decode(errors="surrogateescape"))
            continue
        text = re.sub("^##(?=.)" if is_wordpiece else f"^[ {SPACE_MARK}]", "", label)
        if OTHER_MARK.search(text):
            raise UserError(
                f'The label {label!r} has a mark that is not understood. In labels, write "<unk>" '
                f'for one that stands for no text, " " for one between words, and {SPACE_MARK} before '
                "each piece that begins a word."
            )
        begins.append(text == label if is_wordpiece else text != label)
        texts.append(text)
    return begins, texts


def _refuse_byte_level(labels: list[str]) -> None:
    """Byte-level BPE writes bytes as Latin letters from U+0100 on: GPT-2's space is U+0120, and
    icefall uses more of them than any language, with no other letter beyond ASCII."""
    letters = {x for label in labels for x in label if x.isalpha() and not x.isascii()}
    like_icefall = len(letters) > 64 and all("\u0100" <= x <= "\u01a6" for x in letters)
    like_gpt2 = {"\u0100", "\u0120", "\u00c3"} <= letters and max(letters) <= "\u0143"
    if like_icefall or like_gpt2:
        example = next(x for x in labels if letters.intersection(x))
        raise UserError(
            f"Labels such as {example!r} are byte-level BPE's, which is not understood. Rescore "
            "this recogniser's lists instead."
        )


# A CTC model's output, however it is scaled, rounded or padded, as probabilities.


Frames = NDArray[Any]
"""`[frames, columns]`, in the precision that it came in."""
SLACK = 0.01
"""How far outside 0 to 1 low precision may leave a probability."""
FORM = "log_probs must be an array of [frames, labels] numbers, or a list of such arrays"


def utterances_of(log_probs: Any, lengths: Any) -> tuple[list[Frames], bool]:
    """Each utterance, cut to its length, and whether `log_probs` was a single one."""
    dimensions = getattr(log_probs, "ndim", 0)
    if not (dimensions or isinstance(log_probs, Sequence)):
        raise UserError(f"{FORM}, and is of type {type(log_probs).__name__}.")
    is_one = dimensions == 2 or (
        len(log_probs) > 0 and _numbers(next(iter(log_probs)), FORM).ndim < 2
    )
    utterances = [_numbers(x, FORM) for x in ([log_probs] if is_one else log_probs)]
    for each in utterances:
        if each.ndim != 2 or each.shape[1] != utterances[0].shape[1]:
            raise UserError(f"{FORM} with the same labels. One has the shape {list(each.shape)}.")
    if lengths is None:
        return utterances, is_one
    form = f"lengths must be a whole number of frames for each of the {len(utterances)} utterances"
    counts = np.atleast_1d(_numbers(lengths, form))
    # Some toolkits' lengths are shares of the longest, so 1.0 cannot be taken for one frame.
    if counts.shape != (len(utterances),) or (counts.size and counts.dtype.kind not in "iu"):
        raise UserError(f"{form}, and is {list(counts.shape)} of {counts.dtype}.")
    for each, count in zip(utterances, counts, strict=True):
        if not 0 <= count <= len(each):
            raise UserError(
                f"lengths has {count} for an utterance of {len(each)} frames. Count the frames of "
                "the recogniser's output, and not those of its input."
            )
    return [each[:count] for each, count in zip(utterances, counts, strict=True)], is_one


def _numbers(values: Any, form: str) -> NDArray[Any]:
    if hasattr(values, "detach"):  # NumPy cannot read PyTorch's bfloat16, gradients or GPU memory.
        values = (values.double() if values.is_floating_point() else values).detach().cpu()
    try:
        array = np.asarray(values)
    except (TypeError, ValueError) as error:
        raise UserError(f"{form}: {error}") from error
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise UserError(f"{form}, and holds values of type {array.dtype}.")
    return array


def probabilities(frames: Frames) -> NDArray[np.float64]:
    """Without padding: the frames that have one value in every column."""
    x = np.asarray(frames, np.float64)
    peaks = x.max(1)
    if not (peaks < np.inf).all():
        raise UserError(
            "log_probs has a frame with NaN or infinity. If that is padding, give lengths=."
        )
    x = x[peaks > x.min(1)]
    if x.min(initial=0) < -SLACK or x.max(initial=0) > 1 + SLACK:
        x -= x.max(1, keepdims=True)
        np.exp(x, out=x)
    else:
        np.maximum(x, 0, out=x)
        # Rounding at most doubles a value.
        if not ((sums := x.sum(1)) <= 2).all() or not sums.all():
            raise UserError(
                "log_probs lie between 0 and 1, as probabilities do, but a frame's sum is far from "
                "1. Give the recogniser's logits, or their softmax over the labels."
            )
    x /= x.sum(1, keepdims=True)
    return x


# The unigram look-ahead score of a partial word, from the tokens that could spell it.
#
# A search that scored a word only at its end would keep the beams that put off ending one.


MAX_WORD_LENGTH = 30
MAX_LETTERS = 4 * MAX_WORD_LENGTH
"""Those of a word after these change no look-ahead score."""


class PartialWord(NamedTuple):
    unigram_nll: float
    """Minus the log-probability of all its tokens but the last, by frequency."""
    last: str
    """What there is of the last."""
    breaks: int


class LookAhead:
    def __init__(self, tokenizer: Tokenizer, counts: NDArray[np.int64] | None) -> None:
        self._kind = tokenizer.kind
        sums = Counter[str]()
        seen = [1] * len(tokenizer) if counts is None else counts.tolist()
        for token, count in zip(tokenizer.tokens, seen, strict=True):
            for start in itertools.accumulate(fold_case(token)[:MAX_WORD_LENGTH]) if count else ():
                sums[start] += count
        total = math.log(sum(seen))
        self._unigram_nlls = {start: total - math.log(count) for start, count in sums.items()}
        self._of_unknown = self._unigram_nlls.get(UNK, total) if self._kind == "word" else total
        self._start = PartialWord(0.0, SPACE_MARK * bool(tokenizer.begins_word.any()), 0)
        self._look_ahead_score = functools.lru_cache(1 << 17)(self._with_last_letter)

    def _with_last_letter(self, letters: str) -> PartialWord:
        """Each token is taken to be as long as it can."""
        if not letters:
            return self._start
        unigram_nll, last, breaks = self._look_ahead_score(letters[:-1])
        if last + letters[-1] in self._unigram_nlls:
            return PartialWord(unigram_nll, last + letters[-1], breaks)
        if self._kind == "word":
            return PartialWord(0.0, UNK + UNK, 2)
        unigram_nll += self._unigram_nlls.get(last, self._of_unknown)
        return PartialWord(unigram_nll, letters[-1], breaks + 1)

    def __call__(self, letters: str) -> tuple[float, float]:
        """The word's unigram negative log-probability, and how likely it is to be an unseen one."""
        unigram_nll, last, breaks = self._look_ahead_score(fold_case(letters)[:MAX_LETTERS])
        unseen_prob = 0 if self._kind == "char" else min(1, breaks / 2)
        return unigram_nll + self._unigram_nlls.get(last, self._of_unknown), unseen_prob


# Prefix beam search over a CTC model's output (Hannun et al. 2014), with the language model at each
# word's end. Several utterances are searched in one batch, and each step of the model serves all their beams.


MARGIN = 5.0
"""Once a search has outgrown its beam, it also drops what is this many nats behind the best. On
the benchmark's tuning utterances, 8 took twice as long for the same errors, and 4 added some."""
UTTERANCES_PER_BATCH = 64
MAX_BEAM = 100_000
WORD_END, TUNING_ROUNDS = 1, 5
UNIGRAM_SCALE = 0.6
"""The share of a word's unigram negative log-probability that the model is expected to give it."""


@dataclass(eq=False, slots=True)
class WordPrefix:
    """Finished words. It refers to longer ones only, so it is freed once no beam can come to it."""

    history: History
    total: float
    longer: dict[str, "WordPrefix"] = field(default_factory=dict)


Prefix = tuple[WordPrefix, str, str, int]
"""The finished words; one more, if the model has not yet been asked about it; the unfinished one; and
the last label."""
Beams = dict[Prefix, tuple[float, float, float]]
"""The probabilities of its frames so far with a final blank and without, and its share of the best total."""


class FinalScores(NamedTuple):
    acoustic_score: float
    terms: RescoringWeights


NBest = dict[str, FinalScores]
"""An utterance's texts, the best first."""


@dataclass(frozen=True)
class Decoder:
    alphabet: Alphabet
    words: WordScorer
    look_ahead: LookAhead
    weights: RescoringWeights
    beam: int

    def __call__(self, utterances: Iterable[Frames]) -> list[NBest]:
        if not (isinstance(self.beam, int | np.integer) and 0 < self.beam <= MAX_BEAM):
            raise UserError(f"beam must be a whole number from 1 to {MAX_BEAM:,}.")
        look_ahead_score = functools.lru_cache(1 << 17)(self._look_ahead_score)
        merged = (self.alphabet.merged(probabilities(x)) for x in utterances)
        searches = (self._search(frames, look_ahead_score) for frames in merged)
        results = dict(run_batched(searches, self.words.extended, UTTERANCES_PER_BATCH))
        return [results[number] for number in sorted(results)]

    def _look_ahead_score(self, letters: str) -> float:
        """An estimate of what a word with this prefix will add to the total. It steers only the pruning."""
        if not letters:
            return 0.0
        unigram_nll, unseen_prob = self.look_ahead(spelt(letters))
        terms = RescoringWeights(-UNIGRAM_SCALE * unigram_nll, 1, -unseen_prob, 0, 0, unigram_nll)
        return self.weights.total(terms)

    def _following(
        self, beams: Beams, labels: list[tuple[int, float]], floor: float
    ) -> dict[Prefix, list[float]]:
        """After one more frame, whose `labels` come with their probabilities, the likeliest first."""
        texts = self.alphabet.texts
        ends_word = self.alphabet.ends_word
        following: defaultdict[Prefix, list[float]] = defaultdict(lambda: [0.0, 0.0])
        for prefix, (in_blank, in_label, share) in beams.items():
            context, _, partial, last = prefix
            for label, p in labels:
                if share * p < floor:
                    break
                prob = (in_blank + in_label) * p
                if not label:
                    following[prefix][0] += prob
                    continue
                if label == last:  # Without a blank between them, the two are one.
                    following[prefix][1] += in_label * p
                    if not (prob := in_blank * p):
                        continue
                if not (partial and ends_word[label]):
                    following[context, "", partial + texts[label], label][1] += prob
                elif known := context.longer.get(partial):
                    following[known, "", texts[label], label][1] += prob
                else:
                    following[context, partial, texts[label], label][1] += prob
        return following

    def _search(
        self, frames: NDArray[np.float64], look_ahead_score: Callable[[str], float]
    ) -> Generator[list[Request], list[History], NBest]:
        """It yields whenever it needs words scored, which is only once they are in the beam."""
        beams: Beams = {(WordPrefix(self.words.start, 0.0), "", "", WORD_END): (1.0, 0.0, 1.0)}
        scale = floor = 0.0
        is_silent = False

        def ranked(probs: dict[Prefix, list[float]]) -> list[tuple[float, Prefix]]:
            scores = []
            for prefix, (in_blank, in_label) in probs.items():
                if in_blank or in_label:
                    context, word, partial, _ = prefix
                    score = math.log(in_blank + in_label) + context.total + look_ahead_score(word)
                    scores.append((score + look_ahead_score(partial[:MAX_LETTERS]), prefix))
            return sorted(scores, key=operator.itemgetter(0), reverse=True)

        for frame, peak in zip(frames, frames.max(1).tolist(), strict=True):
            likely = (frame > floor * peak).nonzero()[0]
            was_silent = is_silent
            is_silent = likely.tolist() == [0]
            scale += math.log(peak)
            if is_silent and was_silent:
                continue
            labels = zip(likely.tolist(), (frame[likely] / peak).tolist(), strict=True)
            following = self._following(beams, sorted(labels, key=lambda x: -x[1]), floor)
            if len(scores := ranked(following)) > self.beam or floor:
                floor = math.exp(-MARGIN)
                least = scores[0][0] - MARGIN
                scores = [each for each in scores[: self.beam] if each[0] > least]
            if new := list(dict.fromkeys(x[:2] for _, x in scores if x[1])):
                histories = yield [(context.history, spelt(word), False) for context, word in new]
                for (context, word), history in zip(new, histories, strict=True):
                    context.longer[word] = WordPrefix(history, self.weights.total(history.terms))
                following = {
                    (x[0].longer.get(x[1], x[0]), "", *x[2:]): following[x] for _, x in scores
                }
                scores = ranked(following)
            top = scores[0][0]
            unit = sum(following[scores[0][1]])
            beams = {}
            for score, x in scores:
                if (share := math.exp(score - top)) >= floor:
                    beams[x] = following[x][0] / unit, following[x][1] / unit, share
            scale += math.log(unit)

        probs: defaultdict[str, float] = defaultdict(float)
        lasts: dict[str, Request] = {}
        for (context, _, partial, _), (in_blank, in_label, _) in beams.items():
            word = spelt(partial)
            text = self.alphabet.gap.join(filter(None, (*unrolled(context.history.words), word)))
            probs[text] += in_blank + in_label
            lasts[text] = context.history, word, True
        histories = yield list(lasts.values())
        found = {
            text: FinalScores(scale + math.log(probs[text]), x.terms)
            for text, x in zip(lasts, histories, strict=True)
        }
        totals = {text: x.acoustic_score + self.weights.total(x.terms) for text, x in found.items()}
        return dict(sorted(found.items(), key=lambda item: -totals[item[0]]))

    def tuned(
        self, utterances: Sequence[Frames], references: Sequence[str], fixed: Collection[str]
    ) -> RescoringWeights:
        """Decode, tune on all the texts found so far, and decode again: other weights find other texts.
        Gives those whose own search made the fewest errors."""
        is_ordered = not isinstance(references, str | Mapping | Set)
        is_a_list = isinstance(references, Collection) and is_ordered
        if not (is_a_list and all(isinstance(x, str) for x in references)):
            raise UserError(
                "references must be a list of strings: what was said in each utterance."
            )
        if not utterances or len(references) != len(utterances):
            raise UserError(
                "Give one or more utterances, and a reference for each. There are "
                f"{len(utterances)} utterances and {len(references)} references."
            )
        weights = self.weights
        found = [NBest() for _ in utterances]
        tried = dict[RescoringWeights, float]()
        while True:
            results = replace(self, weights=weights)(utterances)
            for so_far, new in zip(found, results, strict=True):
                so_far.update(new)
            lists = {str(n): [Hypothesis(text, 0) for text in each] for n, each in enumerate(found)}
            errors = errors_of(lists, dict(zip(lists, references, strict=True)))
            errors.check_references("the references")
            pairs = zip(found, results, strict=True)
            chosen = [list(so_far).index(next(iter(new))) for so_far, new in pairs]
            tried[weights] = errors.rate(errors.groups.starts + chosen)
            acoustic, terms = zip(*(x for each in found for x in each.values()), strict=True)
            features = Features(np.array(acoustic), np.array(terms, np.float64), errors.groups)
            best = min(tried, key=tried.__getitem__)
            weights = tune_weights(features, errors.counts, best, fixed)
            if weights in tried or len(tried) == TUNING_ROUNDS:
                return best
