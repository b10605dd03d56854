"""Completion where words are spelt in pieces or characters: a best-first search.

A word's probability is that of the tokens into which the tokenizer cuts it, times that of a next token
that ends it. No continuation is likelier than its beginning, so the search is exact: it stops when k
words are likelier than all that is left to try.
"""

import functools
import heapq
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lm.data.text.pieces import SPACE_MARK
from lm.data.text.tokenizer import EOS, Ids, Tokenizer
from lm.inference.completion.blocking import is_blocked
from lm.inference.completion.tree import Context, Node, Search, reading
from lm.inference.completion.vocabulary import Vocabulary, likeliest_first
from lm.inference.completion.words import (
    GOES_ON,
    LONGEST,
    UNFINISHED,
    WORD,
    Completion,
    with_apostrophe,
)

MOST_TRIES, MOST_KEPT_LOGITS = 200, 1 << 25
"""For each wanted word, and in all. They end the search among a garbled word's countless equal endings."""
WAYS_TO_A_PLACE = 4


class Way(NamedTuple):
    """Some tokens after the context."""

    chance: float
    node: Node
    ids: tuple[int, ...]
    text: bytes


def _text_of(token: str, is_a_piece: bool) -> bytes:
    if is_a_piece and re.fullmatch("<0x..>", token):
        return bytes.fromhex(token[3:5])
    return (
        "\n" if token == EOS else token.replace(SPACE_MARK, " ") if is_a_piece else token
    ).encode()


def _decoded(text: bytes) -> str:
    """A character of which only some bytes are there is taken for a letter."""
    return text.decode(errors="replace").replace("\ufffd", "a")


class Spelling:
    def __init__(self, tokenizer: Tokenizer, apostrophe: str) -> None:
        self._tokenizer = tokenizer
        self._apostrophe = apostrophe
        self._vocabulary = Vocabulary(
            [_text_of(x, bool(tokenizer.piece_model)) for x in tokenizer.tokens]
        )
        texts = list(map(_decoded, self._vocabulary.texts))
        goes_on = np.array([bool(GOES_ON.match(x)) for x in texts])
        self._ending, self._going_on = (~goes_on).astype(np.float32), np.flatnonzero(goes_on)
        self._beginning = np.flatnonzero([bool(WORD.match(x)) for x in texts])
        self._cut = functools.lru_cache(1 << 14)(self._ids_of)
        self._has_one_cut = bool(tokenizer.piece_model) and not tokenizer.spaces_follow

    def _ids_of(self, text: str) -> tuple[int, ...]:
        return tuple(self._tokenizer.lookup(self._tokenizer.cut(text)).tolist())

    def _is_its_cut(self, ids: tuple[int, ...], text: bytes, stem: str) -> bool:
        """The beginning of a word's own cut is that beginning's own cut, so no other need be tried."""
        try:
            written = text.decode()
        except UnicodeError:
            return True
        if not self._has_one_cut or not written.strip():
            return True
        return self._cut(stem + written)[-len(ids) :] == ids

    def _context_and_lead(self, before: str, start: str) -> tuple[list[int], str, bytes]:
        """The word may share a token with what stands before it, such as its space. So that *lead* is left
        out of the context, and is spelt again. Also gives the end of the context's text."""
        tokenizer, probe, texts = self._tokenizer, (start or "a").encode(), self._vocabulary.texts
        tokens, tail = tokenizer.cut(f"\n{before}{start or 'a'}"), b""
        while len(tail.rstrip(b" ")) <= len(probe) and tokens[-1] != EOS:
            if tail.startswith(probe) and tokens[-1] not in tokenizer.index:
                break
            tail = _text_of(tokens.pop(), bool(tokenizer.piece_model)) + tail
        ids = tokenizer.lookup(tokens).tolist()
        lead = tail.rstrip(b" ").removesuffix(probe)
        stem = b"".join(texts[x] for x in ids[-LONGEST:]).rpartition(b"\n")[2].rpartition(b" ")[2]
        return ids, stem.decode(errors="ignore"), lead

    def _ways_through(self, root: Node, typed: bytes, stem: str) -> Search[list[tuple[Way, Ids]]]:
        """Those that spell some of what is typed, each with the tokens that would spell all the rest."""
        ways, found = {0: [Way(1.0, root, (), b"")]}, []
        for place in range(max(1, len(typed))):
            here = sorted(ways.get(place, ()), key=lambda way: -way.chance)[:WAYS_TO_A_PLACE]
            yield from reading(way.node for way in here)
            for way in here:
                if len(tokens := self._vocabulary.beginning_with(typed[place:])):
                    found.append((way, tokens))
                for stop in range(place + 1, len(typed)):
                    for token in self._vocabulary.spelt(typed[place:stop]).tolist():
                        if self._is_its_cut(ids := (*way.ids, token), typed[:stop], stem):
                            chance = way.chance * float(way.node.chances[token])
                            ways.setdefault(stop, []).append(
                                Way(chance, way.node.child(token), ids, typed[:stop])
                            )
        return found

    def __call__(
        self, context: Context, before: str, start: str, k: int, blocked: frozenset[str]
    ) -> Search[list[Completion]]:
        ids, stem, lead = self._context_and_lead(before, start)
        root = yield from context.after(ids)
        entries = yield from self._ways_through(root, lead + start.encode(), stem)
        queue: list[tuple[float, int, int, Way, Iterator[tuple[float, int]]]] = []
        found, order = Counter[str](), itertools.count()

        def offer(way: Way, tokens: Iterator[tuple[float, int]]) -> None:
            for chance, token in itertools.islice(tokens, 1):
                heapq.heappush(queue, (-way.chance * chance, next(order), token, way, tokens))

        def note(text: bytes, chance: float, is_whole: bool) -> None:
            spelt = with_apostrophe(text[len(lead) :].decode(errors="replace"), self._apostrophe)
            word = (WORD.fullmatch if is_whole else WORD.match)(spelt)
            if word and word[0].startswith(start) and not is_blocked(word[0], blocked):
                found[word[0]] += chance  # type: ignore[assignment]

        for way, tokens in entries:
            offer(way, likeliest_first(way.node.chances, tokens))
        tries, to_beat = min(MOST_TRIES * k, max(8 * k, MOST_KEPT_LOGITS // len(self._ending))), 0.0
        while tries > 0 and queue and -queue[0][0] > to_beat:
            batch: list[Way] = []
            while len(batch) < k + (not to_beat) and tries > 0 and queue and -queue[0][0] > to_beat:
                negated, _, token, way, others = heapq.heappop(queue)
                offer(way, others)
                text, path = way.text + self._vocabulary.texts[token], (*way.ids, token)
                spelt, tries = _decoded(text[len(lead) :]), tries - 1
                if not UNFINISHED.fullmatch(spelt):
                    note(text, -negated, is_whole=False)
                elif len(spelt) <= LONGEST and self._is_its_cut(path, text, stem):
                    batch.append(Way(-negated, way.node.child(token), path, text))
            yield from reading(way.node for way in batch)
            endings = [way.chance * float(way.node.chances @ self._ending) for way in batch]
            for way, ending in zip(batch, endings, strict=True):
                note(way.text, ending, is_whole=True)
            to_beat = found.most_common(k)[-1][1] if len(found) >= k else 0.0
            for way, ending in zip(batch, endings, strict=True):
                if len(way.text) == len(lead):
                    offer(way, likeliest_first(way.node.chances, self._beginning))
                elif way.chance - ending > to_beat or not to_beat:
                    offer(way, likeliest_first(way.node.chances, self._going_on))
        total = sum(way.chance * float(way.node.chances[tokens].sum()) for way, tokens in entries)
        return [Completion(word, min(1.0, x / total)) for word, x in found.most_common(k) if x]
