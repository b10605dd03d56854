"""Completing words, as a keyboard does."""

import bisect
import functools
import heapq
import itertools
import math
import operator
import re
import threading
import unicodedata
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from lm.config.settings import MAX_SUGGESTIONS
from lm.data.corpus import reading
from lm.data.corpus.files import File
from lm.data.text.numbers import SPACES, UNSPACED
from lm.data.text.pieces import SPACE_MARK
from lm.data.text.spoken import Spoken
from lm.data.text.tokenizer import EOS, UNK, Ids, Tokenizer, fold_case, nfc
from lm.inference.engines import CACHED_LOGITS, Engine, Node, run_batched
from lm.util import console
from lm.util.console import warn
from lm.util.errors import UserError

# What a word is to a keyboard: letters and digits, with single apostrophes and hyphens between them.
# In a script without spaces, each token is a word.


MAX_WORD_LENGTH = 40
"""Characters. A longer word gets no suggestion."""
INVISIBLE = "\u034f\u115f\u1160\u17b4\u17b5\u3164\uffa0"
"""The letters and marks among Unicode's default ignorable code points."""
ZERO_WIDTH = "\u200c\u200d"
"""They shape the letters of Arabic and Indic scripts: between two of them, or after a virama."""
MARKS = "".join(
    x
    for x in map(chr, range(0x300, 0xE00))
    if unicodedata.category(x)[0] == "M" and x not in INVISIBLE
)
VIRAMAS = "".join(x for x in MARKS if unicodedata.combining(x) == 9)
BASE = rf"[^\W_{UNSPACED}{INVISIBLE}]"
LETTER = rf"(?>{BASE}|[{VIRAMAS}][{ZERO_WIDTH}]|[{MARKS}])"
JOINER = rf"(?:['’-]|(?<![^\u0600-\u0dff])[{ZERO_WIDTH}])"
SPACED = rf"{BASE}{LETTER}*(?:{JOINER}{LETTER}+)*"
WORD = re.compile(rf"{SPACED}|(?:(?![{INVISIBLE}])[{UNSPACED}])+")
UNFINISHED = re.compile(rf"(?:{SPACED}{JOINER}?)?")
GOES_ON = re.compile(rf"{JOINER}?{LETTER}|{JOINER}\Z")
"""What follows a word that has not ended."""
GAP = re.compile(rf"(?<=\S)[{SPACES}]+")
APOSTROPHE = re.compile("['’]")


@dataclass(frozen=True, slots=True)
class Completion:
    word: str
    probability: float
    """Given the text, with the letters of the word that it has already."""


def unfinished(text: str) -> str:
    """The word at the text's end, or as much of it as shows that it is too long."""
    end = text[-MAX_WORD_LENGTH - 3 :]
    return next((x[0] for x in UNFINISHED.finditer(end) if x.end() == len(end)), "")


def first_apostrophe(texts: Iterable[str]) -> str:
    """Among a vocabulary's tokens, which are in order of frequency, it is the model's usual one."""
    return next((found[0] for text in texts if (found := APOSTROPHE.search(text))), "'")


def with_apostrophe(text: str, apostrophe: str = "'") -> str:
    return APOSTROPHE.sub(apostrophe, text)


# The words that are never suggested, and the phrases that are never completed.


PUNCTUATION = "\"'“”„‘«»,;.:?!()"
"""Around a word, it is no part of the word. Signs that stand for letters, as in a$$, are."""


def _folded(text: str) -> str:
    """Stricter than `fold_case`: a block list must also catch Turkish's dotless i, and invisible letters."""
    visible = "".join(x for x in text if x not in INVISIBLE)
    return fold_case(fold_case(visible).upper()).replace("\u2010", "-")


def _words(text: str) -> tuple[str, ...]:
    return tuple(filter(None, (x.strip(PUNCTUATION) for x in _folded(text).split())))


class BlockList:
    def __init__(self, entries: Iterable[str]) -> None:
        self._last_words: dict[tuple[str, ...], set[str]] = {}
        """By the words before them, of which a single word has none."""
        for words in filter(None, map(_words, entries)):
            self._last_words.setdefault(words[:-1], set()).add(words[-1])
        self._most_before = max(map(len, self._last_words), default=0)

    def after(self, text: str) -> frozenset[str]:
        """The words that may not come next."""
        end = text[max(0, len(text) - (MAX_WORD_LENGTH + 1) * self._most_before) :]
        before = _words(end)
        endings = (before[start:] for start in range(len(before) + 1))
        return frozenset().union(*(self._last_words.get(x, ()) for x in endings))


block_list = functools.lru_cache(8)(BlockList)
"""A keyboard gives the same entries at each keystroke."""


def is_blocked(word: str, blocked: frozenset[str]) -> bool:
    """Whole, or in any stretch between its hyphens and apostrophes."""
    if not blocked:
        return False
    word = _folded(word)
    cuts = [-1, *(x.start() for x in re.finditer("['-]", word)), len(word)]
    return any(word[start + 1 : end] in blocked for start, end in itertools.combinations(cuts, 2))


def read_block_list(path: str | None, encoding: str) -> tuple[str, ...]:
    """The lines of the file that `complete.block` names, if it names one."""
    if not path:
        return ()
    file = File.on_disk(Path(path).expanduser(), path)
    lines = tuple(reading.in_lines(reading.read_raw_text(file, encoding)))
    phrases = {number: " ".join(_words(line)) for number, line in enumerate(lines, 1)}
    if not any(phrases.values()):
        warn(f"complete.block {path} is empty, so nothing is blocked.")
    others = [number for number, x in phrases.items() if x and not WORD.fullmatch(x)]
    if others:
        number = others[0]
        line = lines[number - 1]
        more = f" (and {len(others) - 1:,} more)" if len(others) > 1 else ""
        warn(
            f"{path}, line {number}{more}: {line[:40]!r} is not a single word, and is blocked only "
            "as a whole. To block its words wherever they are, give each a line of its own."
        )
    return lines


FEW = 12


class Vocabulary:
    def __init__(self, texts: Sequence[bytes]) -> None:
        """Each token's text, in UTF-8, of which a piece may be a single byte."""
        self.texts = texts
        order = sorted(range(len(texts)), key=texts.__getitem__)
        self._sorted = [texts[x] for x in order]
        self._order = np.array(order)

    def _between(self, low: bytes, high: bytes) -> Ids:
        first, last = (bisect.bisect_left(self._sorted, x) for x in (low, high))
        return self._order[first:last]

    def with_prefix(self, start: bytes) -> Ids:
        return self._between(start, start + b"\xff\xff")

    def spelt(self, text: bytes) -> Ids:
        return self._between(text, text + b"\0")


def likeliest_first(probs: NDArray[np.number], ids: Ids) -> Iterator[tuple[float, int]]:
    """Mostly only a few are wanted, so the others are not sorted until they are."""
    least = np.partition(probs, -FEW)[-FEW] if len(probs) > FEW else 0
    for test in (np.greater, np.less_equal):
        places = test(probs, least).nonzero()[0]
        places = places[np.argsort(-probs[places], kind="stable")]
        pairs = zip(probs[places].tolist(), ids[places].tolist(), strict=True)
        yield from ((prob, x) for prob, x in pairs if prob)


# The token tree of a text and its continuations, which is cached between keystrokes.


T = TypeVar("T")
KEPT_TOKENS = 16
"""So far back can the text be changed, without its being read again."""


Search = Generator[list[Node], list[Node], T]
"""As `run_batched` runs them, with `Engine.forward` to answer."""


def forward_nodes(nodes: Iterable[Node]) -> Search[None]:
    if pending := [node for node in dict.fromkeys(nodes) if not node.output]:
        yield pending


class PromptCache:
    """One text that is being typed."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._ids: list[int] = []
        self._path: list[Node] = []
        """The nodes of the last of those."""

    def after(self, ids: list[int]) -> Search[Node]:
        same = [*map(operator.eq, self._ids, ids), False]
        known = same.index(False)
        path_nodes = self._path[: max(0, known - len(self._ids) + len(self._path))]
        if not path_nodes or len(ids) - known > KEPT_TOKENS:
            start = known if path_nodes else 0
            state = path_nodes[-1].state[None] if path_nodes else self._engine.zero_state()
            known = max(start, len(ids) - KEPT_TOKENS) + 1
            if known - 1 > start:
                state = self._engine.prefill(np.array(ids[start : known - 1]), state)
            path_nodes = [Node(ids[known - 1], state[0])]
            yield path_nodes[:]
        for token in ids[known:]:
            path_nodes.append(path_nodes[-1].child(token))
            path_nodes[-2].children = {}
            yield from forward_nodes(path_nodes[-1:])
        self._ids = ids
        self._path = path_nodes[-KEPT_TOKENS:]
        return path_nodes[-1]


class WordSearch:
    """Completion where each token is a word, perhaps with punctuation on it."""

    def __init__(self, tokenizer: Tokenizer, apostrophe: str) -> None:
        self._tokenizer = tokenizer
        self._texts = [with_apostrophe(x, apostrophe) for x in tokenizer.tokens]
        pairs = zip(self._texts, tokenizer.tokens, strict=True)
        self._respelt = {text: token for text, token in pairs if text not in tokenizer.index}
        """The tokens that the vocabulary has only with the other apostrophe."""
        self._vocabulary = Vocabulary([b"" if x in (EOS, UNK) else x.encode() for x in self._texts])
        self._words = functools.lru_cache(1024)(self._words_that_begin)

    def _words_that_begin(self, lead: str, start: str) -> tuple[Ids, Ids, list[str]]:
        """The tokens that fit; the number of each one's word, from 1; and the words."""
        ids = self._vocabulary.with_prefix((lead + start).encode())
        numbers = {"": 0}
        matches = (WORD.match(self._texts[x], len(lead)) for x in ids.tolist())
        words = (x[0] if x and x[0].startswith(start) else "" for x in matches)
        word_numbers = np.array([numbers.setdefault(x, len(numbers)) for x in words], int)
        return ids, word_numbers, list(numbers)

    def __call__(
        self, context: PromptCache, before: str, start: str, k: int, blocked: frozenset[str]
    ) -> Search[list[Completion]]:
        tokens = self._tokenizer.tokenize(f"\n{before}a")
        ids, numbers, words = self._words(tokens.pop()[:-1], start)
        tokens = [self._respelt.get(x, x) for x in tokens]
        node = yield from context.after(self._tokenizer.lookup(tokens).tolist())
        probs = np.bincount(numbers, np.exp(node.log_probs[ids]), 1)
        found = list[Completion]()
        for prob, number in likeliest_first(probs[1:], np.arange(1, len(words))):
            if len(found) == k:
                break
            if not is_blocked(words[number], blocked):
                found.append(Completion(words[number], prob / float(probs.sum())))
        return found


# Completion where words are spelt in pieces or characters: a best-first search.
#
# A word's probability is that of its canonical tokens, times that of a next token
# that ends it. No continuation is likelier than its prefix, so the search is exact: it stops when k
# words are likelier than all that is left to try.


MAX_TRIES = 200
"""For each wanted word. This ends the search among a garbled word's countless equal endings."""
CANDIDATES_PER_POSITION = 4


class Candidate(NamedTuple):
    """Some tokens after the context."""

    prob: float
    node: Node
    ids: tuple[int, ...]
    text: bytes

    def next_tokens(self, ids: Ids) -> Iterator[tuple[float, int]]:
        return likeliest_first(np.exp(self.node.log_probs[ids]), ids)


def _text_of(token: str, is_a_piece: bool) -> bytes:
    if is_a_piece and re.fullmatch("<0x..>", token):
        return bytes.fromhex(token[3:5])
    text = token.replace(SPACE_MARK, " ") if is_a_piece else token
    return b"\n" if token == EOS else text.encode()


def _decoded(text: bytes) -> str:
    """A character of which only some bytes are there is taken for a letter."""
    return text.decode(errors="replace").replace("\ufffd", "a")


class SubwordSearch:
    def __init__(self, tokenizer: Tokenizer, apostrophe: str) -> None:
        self._tokenizer = tokenizer
        self._apostrophe = apostrophe
        has_pieces = bool(tokenizer.piece_model)
        self._vocabulary = Vocabulary([_text_of(x, has_pieces) for x in tokenizer.tokens])
        texts = list(map(_decoded, self._vocabulary.texts))
        goes_on = np.array([bool(GOES_ON.match(x)) for x in texts])
        self._ending = (~goes_on).astype(np.float32)
        self._going_on = np.flatnonzero(goes_on)
        self._word_starts = np.flatnonzero([bool(WORD.match(x)) for x in texts])
        self._encode = functools.lru_cache(1 << 14)(self._ids_of)
        self._has_one_tokenization = has_pieces and not tokenizer.whitespace_as_suffix

    def _ids_of(self, text: str) -> tuple[int, ...]:
        return tuple(self._tokenizer.lookup(self._tokenizer.tokenize(text)).tolist())

    def _is_canonical(self, ids: tuple[int, ...], text: bytes, stem: str) -> bool:
        """A prefix of a word's tokenization is that prefix's own tokenization, so no other need be tried."""
        try:
            written = text.decode()
        except UnicodeError:
            return True
        if not self._has_one_tokenization or not written.strip():
            return True
        return self._encode(stem + written)[-len(ids) :] == ids

    def _context_and_lead(self, before: str, start: str) -> tuple[list[int], str, bytes]:
        """The word may share a token with what stands before it, such as its space. So that *lead* is left
        out of the context, and is spelt again. Also gives the end of the context's text."""
        tokenizer = self._tokenizer
        probe = (start or "a").encode()
        texts = self._vocabulary.texts
        tokens = tokenizer.tokenize(f"\n{before}{start or 'a'}")
        tail = b""
        while len(tail.rstrip(b" ")) <= len(probe) and tokens[-1] != EOS:
            if tail.startswith(probe) and tokens[-1] not in tokenizer.index:
                break
            tail = _text_of(tokens.pop(), bool(tokenizer.piece_model)) + tail
        ids = tokenizer.lookup(tokens).tolist()
        lead = tail.rstrip(b" ").removesuffix(probe)
        end = b"".join(texts[x] for x in ids[-MAX_WORD_LENGTH:])
        stem = end.rpartition(b"\n")[2].rpartition(b" ")[2]
        return ids, stem.decode(errors="ignore"), lead

    def _prefix_candidates(
        self, root: Node, typed: bytes, stem: str
    ) -> Search[list[tuple[Candidate, Ids]]]:
        """Those that spell some of what is typed, each with the tokens that would spell all the rest."""
        candidates = {0: [Candidate(1.0, root, (), b"")]}
        found = []
        for place in range(max(1, len(typed))):
            here = sorted(candidates.get(place, ()), key=lambda x: -x.prob)
            here = here[:CANDIDATES_PER_POSITION]
            yield from forward_nodes(candidate.node for candidate in here)
            for candidate in here:
                if len(tokens := self._vocabulary.with_prefix(typed[place:])):
                    found.append((candidate, tokens))
                for stop in range(place + 1, len(typed)):
                    for token in self._vocabulary.spelt(typed[place:stop]).tolist():
                        if self._is_canonical(ids := (*candidate.ids, token), typed[:stop], stem):
                            prob = candidate.prob * math.exp(candidate.node.log_probs[token])
                            longer = Candidate(prob, candidate.node.child(token), ids, typed[:stop])
                            candidates.setdefault(stop, []).append(longer)
        return found

    def __call__(
        self, context: PromptCache, before: str, start: str, k: int, blocked: frozenset[str]
    ) -> Search[list[Completion]]:
        ids, stem, lead = self._context_and_lead(before, start)
        root = yield from context.after(ids)
        entries = yield from self._prefix_candidates(root, lead + start.encode(), stem)
        queue: list[tuple[float, int, int, Candidate, Iterator[tuple[float, int]]]] = []
        found = Counter[str]()
        order = itertools.count()

        def offer(candidate: Candidate, tokens: Iterator[tuple[float, int]]) -> None:
            for prob, token in itertools.islice(tokens, 1):
                entry = -candidate.prob * prob, next(order), token, candidate, tokens
                heapq.heappush(queue, entry)

        def note(text: bytes, prob: float, is_whole: bool) -> None:
            spelt = with_apostrophe(text[len(lead) :].decode(errors="replace"), self._apostrophe)
            word = (WORD.fullmatch if is_whole else WORD.match)(spelt)
            if word and word[0].startswith(start) and not is_blocked(word[0], blocked):
                found[word[0]] += prob  # type: ignore[assignment]

        for candidate, tokens in entries:
            offer(candidate, candidate.next_tokens(tokens))
        tries = min(MAX_TRIES * k, max(8 * k, CACHED_LOGITS // len(self._ending)))
        to_beat = 0.0
        while tries > 0 and queue and -queue[0][0] > to_beat:
            batch: list[Candidate] = []
            while len(batch) < k + (not to_beat) and tries > 0 and queue and -queue[0][0] > to_beat:
                negated, _, token, candidate, others = heapq.heappop(queue)
                offer(candidate, others)
                text = candidate.text + self._vocabulary.texts[token]
                path = (*candidate.ids, token)
                spelt = _decoded(text[len(lead) :])
                tries -= 1
                if not UNFINISHED.fullmatch(spelt):
                    note(text, -negated, is_whole=False)
                elif len(spelt) <= MAX_WORD_LENGTH and self._is_canonical(path, text, stem):
                    batch.append(Candidate(-negated, candidate.node.child(token), path, text))
            yield from forward_nodes(candidate.node for candidate in batch)
            endings = [x.prob * float(np.exp(x.node.log_probs) @ self._ending) for x in batch]
            for candidate, ending in zip(batch, endings, strict=True):
                note(candidate.text, ending, is_whole=True)
            to_beat = found.most_common(k)[-1][1] if len(found) >= k else 0.0
            for candidate, ending in zip(batch, endings, strict=True):
                if len(candidate.text) == len(lead):
                    offer(candidate, candidate.next_tokens(self._word_starts))
                elif candidate.prob - ending > to_beat or not to_beat:
                    offer(candidate, candidate.next_tokens(self._going_on))
        total = sum(x.prob * float(np.exp(x.node.log_probs[ids]).sum()) for x, ids in entries)
        return [Completion(word, min(1.0, x / total)) for word, x in found.most_common(k) if x]


CONTEXT = 1024
"""The model is shown the last one to two times so many characters, so a keystroke's time has a bound."""


class Completer:
    def __init__(self, tokenizer: Tokenizer, engine: Engine, resets_at_eos: bool) -> None:
        self.engine = engine
        self._tokenizer = tokenizer
        self._resets_at_eos = resets_at_eos
        self._apostrophe = first_apostrophe(tokenizer.tokens)
        search = WordSearch if tokenizer.kind == "word" else SubwordSearch
        self._search = search(tokenizer, self._apostrophe)
        # An unfinished word is not yet what it seems: mr may become mrs.
        self._for_letters = Tokenizer("word", spoken=replace(tokenizer.spoken, spell_out=False))
        self._rewritten = functools.lru_cache(64)(self._rewrite)
        self._context = PromptCache(engine)
        self._lock = threading.Lock()

    def _rewrite(self, before: str) -> str:
        """It keeps the gap before the word, which the rules take for a space at a line's end."""
        text = self._tokenizer.rewrite(before)
        ends_in_a_gap = not before.endswith(text[-1:]) and not before[-1:].isalnum()
        lacks_gap = text[-1:].strip() and ends_in_a_gap
        return text + (" " if lacks_gap else "")

    def search(
        self, context: PromptCache, text: str, end: int, k: int, blocked: frozenset[str]
    ) -> Search[list[Completion]]:
        """For `text[:end]`."""
        first = max(0, end // CONTEXT - 1) * CONTEXT
        if self._resets_at_eos:
            first = max(first, text.rfind("\n", first, end) + 1)
        text = with_apostrophe(text[first:end], self._apostrophe)
        text = GAP.sub(" ", text)
        start = unfinished(text)
        if len(start) > MAX_WORD_LENGTH:
            return []
        before = self._rewritten(text.removesuffix(start))
        if self._tokenizer.spoken.rules and start:
            *more, start = self._for_letters.rewrite(f"{start}x")[:-1].split(" ")
            before += "".join(f"{word} " for word in more)
        return (yield from self._search(context, before, nfc(start), k, blocked))

    def __call__(self, text: str, k: int, block: Iterable[str]) -> list[Completion]:
        if not (isinstance(k, int) and 0 < k <= MAX_SUGGESTIONS):
            raise UserError(f"k must be a whole number from 1 to {MAX_SUGGESTIONS}.")
        entries = (block,) if isinstance(block, str) else tuple(block)
        text = text.replace("\r\n", "\n")
        start = unfinished(text)
        blocked = block_list(entries).after(text.removesuffix(start))
        with self._lock:
            search = self.search(self._context, text, len(text), k, blocked)
            ((_, found),) = run_batched([search], self.engine.forward, 1)
        if typed := APOSTROPHE.search(start):
            return [replace(x, word=with_apostrophe(x.word, typed[0])) for x in found]
        return found


# How many keystrokes the suggestions save a typist who makes no mistake and overlooks none.
#
# A character costs a keystroke. So does taking a suggestion, which gives the space after it too, and
# punctuation goes in before that space.


SPACE_AFTER = re.compile(r"[^\w\s]* ")
MAX_LINES = 48
KEYSTROKE_MEASURES = "keystroke_saving", "top_k_accuracy"


def simulate_typing(completer: Completer, line: str, k: int) -> Search[tuple[int, int, int]]:
    """The keystrokes saved, the words, and how many of those were offered before their first letter."""
    context = PromptCache(completer.engine)
    saved = 0
    count = 0
    predicted = 0
    line = with_apostrophe(line)
    place = 0
    while match := WORD.search(line, place):
        start, place = match.span()
        is_spaced = re.fullmatch(SPACED, match[0])
        count += 1
        if line.startswith(UNK, start - 1):
            continue
        for end in range(start, place if is_spaced else start + 1):
            found = yield from completer.search(context, line, end, k, frozenset())
            offered = (with_apostrophe(x.word) for x in found)
            fit = [x for x in offered if (x == match[0] if is_spaced else match[0].startswith(x))]
            if fit or not is_spaced:
                place = start + max(map(len, fit), default=1)
                saved += bool(fit) * (place - end - 1 + bool(SPACE_AFTER.match(line, place)))
                predicted += bool(fit) and end == start
                break
    return saved, count, predicted


def keystroke_savings(
    completer: Completer, lines: Sequence[str], k: int, width: int
) -> dict[str, float]:
    searches = (simulate_typing(completer, line, k) for line in lines)
    totals = np.zeros(3)
    done = 0
    with console.progress("Typing", characters := sum(map(len, lines))) as show:
        for number, counts in run_batched(searches, completer.engine.forward, width):
            totals += counts
            show(done := done + len(lines[number]))
    saved, words, predicted = totals.tolist()
    shares = saved / max(1, characters), predicted / max(1, words)
    return dict(zip(KEYSTROKE_MEASURES, shares, strict=True))


def measure_keystrokes(
    tokenizer: Tokenizer, engine: Engine, text: str, k: int, is_rewritten: bool
) -> dict[str, float]:
    """Each line is typed on its own. A model with a spoken form answers in it, so that is typed."""
    if tokenizer.spoken and not is_rewritten:
        text = tokenizer.rewrite(text)
        is_rewritten = True
    if is_rewritten:
        tokenizer = replace(tokenizer, replacements=(), spoken=Spoken())
    width = min(MAX_LINES, max(1, CACHED_LOGITS // KEPT_TOKENS // len(tokenizer)))
    completer = Completer(tokenizer, engine, resets_at_eos=True)
    return keystroke_savings(completer, nfc(text).split("\n"), k, width)
