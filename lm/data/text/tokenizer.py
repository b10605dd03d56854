"""Text to ids and back. A tokenizer is a way of splitting text, and a list of tokens in id order."""

import re
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import compress, repeat
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from lm.data.text import pieces
from lm.data.text.numbers import Substitution
from lm.data.text.spoken import EDITION, Spoken
from lm.data.text.unknown import SpellingModel, WordFilter, packed, unpacked
from lm.storage import digest, read_json, write_json
from lm.util.console import warn

Floats = NDArray[np.float32]


FORMAT = 4
"""Format 2 adds `spoken`, 3 its edition, and 4 the third edition and pieces of composed text."""
WORD_LIST, WORD_FILTER, INHERITED_FILTERS = "words.txt", "words.filter", "inherited.filter"
PIECE_MODEL = "sentencepiece.model"
EOS = "<eos>"
UNK = "<unk>"

SPECIAL_TOKEN = re.compile(r"(<unk>|<eos>|<0x..>)")
RARE_CASE = 0.003
"""Text with so few letters of a case has none. Ordinary text has ten times as many capitals."""
Ids = NDArray[np.integer]


def nfc(text: str) -> str:
    """Some systems save an accent apart from its letter. It is the same word either way."""
    if text.isascii():
        return text
    # One doubtful character takes the whole of a string down the slow path.
    lines = text.split("\n")
    normal = [unicodedata.normalize("NFC", line) for line in lines]
    return text if normal == lines else "\n".join(normal)


def fold_case(text: str) -> str:
    """For comparing texts whatever their letter case, Unicode form, apostrophes and format characters."""
    if text.isascii():
        return text.lower()
    text = "".join(x for x in text if unicodedata.category(x) != "Cf")
    text = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
    return re.sub("[’ʼ]", "'", text).replace("i\u0307", "i")  # İ folds to i and a dot.


@dataclass(frozen=True)
class Tokenizer:
    kind: str
    tokens: Sequence[str] = field(default=(), repr=False)
    replacements: Sequence[Sequence[str]] = ()
    piece_model: bytes = field(default=b"", repr=False)
    spoken: Spoken = field(default_factory=Spoken)
    word_list: str = field(default="", repr=False, compare=False)
    """The whole words of the training text, a line each, where the tokens are parts of words."""
    word_filter: WordFilter | None = field(default=None, repr=False, compare=False)
    """What an export has in the list's place."""
    inherited_filters: Sequence[WordFilter] = field(default=(), repr=False, compare=False)
    """Those of the exports from which the model was fine-tuned."""

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def index(self) -> dict[str, int]:
        """A vocabulary made elsewhere may hold tokens that are not composed."""
        as_listed = {token: i for i, token in enumerate(self.tokens)}
        return {nfc(k): i for k, i in as_listed.items() if not k.isascii()} | as_listed

    @cached_property
    def _pieces(self) -> pieces.Pieces:
        return pieces.Pieces(self.piece_model)

    @property
    def eos(self) -> int:
        return self.index[EOS]

    @property
    def fingerprint(self) -> str:
        more = [self.spoken.stored()] if self.spoken else []
        # The same pieces give other ids if the text is composed first. A damaged model is not parsed.
        composing = ["nfc"] if pieces.OUR_UNKNOWN.encode() in self.piece_model else []
        return digest([self.kind, list(self.tokens), self.replacements, *more, *composing])

    @property
    def composes(self) -> bool:
        """Whether it was made of composed text. Other pieces may spell an accent apart."""
        return not self.piece_model or self._pieces.unknown == pieces.OUR_UNKNOWN

    @property
    def is_outdated(self) -> bool:
        """Whether an earlier release made it, by rules that no new tokenizer gets."""
        has_former_pieces = bool(self.piece_model) and self._pieces.unknown == pieces.LEGACY_UNKNOWN
        return has_former_pieces or (bool(self.spoken) and self.spoken.edition < EDITION)

    @cached_property
    def rules(self) -> list[Substitution]:
        return [*((pattern, new) for pattern, new in self.replacements), *self.spoken.rules]

    def before_rules(self, text: str) -> str:
        return nfc(text) if self.composes or self.spoken.rules else text

    def rewrite(self, text: str) -> str:
        if not self.replacements and self.spoken.leaves_alone(text):
            return text
        text = self.before_rules(text)
        for pattern, replacement in self.rules:
            text = re.sub(pattern, replacement, text)
        return text

    def split(self, text: str) -> list[str]:
        """The text's tokens, known or not. Each newline is one EOS."""
        return self.tokenize(self.rewrite(text))

    def tokenize(self, text: str, mid_line: bool = False) -> list[str]:
        """`split` for a text that is rewritten already."""
        tokens: list[str] = []
        if self.kind == "word":
            spaced = text.replace("\n", f" {EOS} ")
            if len(text) <= pieces.RUN_CHARACTERS:
                return spaced.split()
            return [sys.intern(x[0]) for x in re.finditer(r"\S+", spaced)]  # In less memory.
        lines = text.split("\n")
        for line in lines if self.kind == "char" else self._pieces.split(lines, mid_line):
            tokens += line
            tokens.append(EOS)
        tokens.pop()
        return tokens

    def starts(self, rewritten: str) -> Iterator[int]:
        """Where each token begins, in a text to which `split`'s rewriting has been done."""
        if self.kind == "word":
            yield from (match.start() for match in re.finditer(r"\S+|\n", rewritten))
        elif self.kind == "char":
            yield from range(len(rewritten))
        else:
            for match in re.finditer(r"(.*)(\n?)", rewritten):
                last = max(match.start(), match.end(1) - 1)
                yield from (min(match.start() + x, last) for x in self._pieces.starts(match[1]))
                if match[2]:
                    yield match.start(2)

    @property
    def whitespace_as_suffix(self) -> bool:
        """Whether a space is part of the token before it, and not of the one after."""
        return bool(self.piece_model) and self._pieces.whitespace_as_suffix

    @cached_property
    def begins_word(self) -> NDArray[np.bool_]:
        """For each piece: whether it starts with a space."""
        return np.array([x.startswith(pieces.SPACE_MARK) for x in self.tokens])

    @cached_property
    def ends_word(self) -> NDArray[np.bool_]:
        """For each token: whether it is the first to show that the word before it is over."""
        if self.kind == "word" or self.whitespace_as_suffix:
            return np.zeros(len(self), bool)
        gap = rf"{EOS}\Z|\s" + (
            rf"|{pieces.SPACE_MARK}|<0x(0[9B-D]|20)>\Z" if self.piece_model else ""
        )
        return np.array([bool(re.match(gap, x)) for x in self.tokens])

    @property
    def filters(self) -> list[WordFilter]:
        return [*filter(None, [self.word_filter]), *self.inherited_filters]

    @cached_property
    def _was_seen(self) -> Callable[[str], bool]:
        listed = frozenset(self.word_list.split())
        filters = self.filters
        if not filters:
            return listed.__contains__
        return lru_cache(1 << 17)(lambda word: word in listed or any(word in x for x in filters))

    def has_seen(self, word: str) -> bool:
        """Whether training saw the word. Without a word list, only one that is a token counts."""
        if self.word_list or self.filters:
            return self._was_seen(nfc(word))
        return len(tokens := self.tokenize(word)) == 1 and tokens[0] in self.index

    def unseen_words(self, rewritten: str, ids: Ids) -> int:
        """How many of a line's words training never saw. Without a word list, its unknown tokens."""
        if not (self.word_list or self.filters):
            return int((ids == self.index[UNK]).sum())
        return sum(not self._was_seen(word) for word in nfc(rewritten).split())

    @property
    def has_byte_fallback(self) -> bool:
        """Whether it has a piece for each byte, so that no token is ever unknown."""
        return bool(self.piece_model) and "<0x00>" in self.index

    def letter_case(
        self, counts: NDArray[np.int64] | None = None
    ) -> Literal["upper", "lower", "both", "none"]:
        """Of the training text's letters. Without `counts`, the order of the ids stands in for them."""
        weights = 1 / np.arange(1, len(self) + 1) ** 2 if counts is None else counts
        texts = [SPECIAL_TOKEN.sub("", token) for token in self.tokens[:20_000]]
        upper = np.dot([sum(map(str.isupper, x)) for x in texts], weights[: len(texts)])
        lower = np.dot([sum(map(str.islower, x)) for x in texts], weights[: len(texts)])
        if min(upper, lower) > RARE_CASE * (upper + lower):
            return "both"
        return "upper" if upper > lower else "lower" if lower else "none"

    def oov_tokens(self, tokens: Iterable[str], ids: Ids) -> list[str]:
        """Those of `tokens` whose id is that of UNK, a literal one included."""
        return list(compress(tokens, (ids == self.index[UNK]).tobytes()))

    @cached_property
    def _spelling_model(self) -> SpellingModel:
        return SpellingModel(self.tokens)

    def spelling_log_probs(self, oov_tokens: Sequence[str]) -> NDArray[np.float64]:
        """Of each token, given that it became UNK. A literal one is a known word, and has 0."""
        unknown = list(set(oov_tokens) - {UNK})
        spelt = self._spelling_model.log_probs(unknown).tolist() if unknown else []
        found = dict(zip(unknown, spelt, strict=True))
        return np.array([found.get(token, 0.0) for token in oov_tokens])

    def has_its_pieces(self) -> bool:
        if self.kind != "sentencepiece":
            return True
        return bool(self.piece_model) and {*self._pieces.vocabulary(), EOS, UNK} == set(self.tokens)

    def lookup(self, tokens: Sequence[str]) -> Ids:
        """A vocabulary without UNK gives -1 for what it does not know."""
        unknown = repeat(self.index.get(UNK, -1))
        return np.fromiter(map(self.index.get, tokens, unknown), np.int32, len(tokens))

    def encode(self, text: str) -> Ids:
        return self.lookup(self.split(text))

    def decode(self, ids: Iterable[int]) -> str:
        return self.join(self.tokens[i] for i in ids)

    def join(self, tokens: Iterable[str]) -> str:
        lines: list[list[str]] = [[]]
        for token in tokens:
            if token == EOS:
                lines.append([])
            else:
                lines[-1].append(token)
        if self.kind == "sentencepiece":
            return "\n".join(map(self._pieces.join, lines))
        return "\n".join(map((" " if self.kind == "word" else "").join, lines))

    def save(self, folder: Path) -> None:
        content = {"kind": self.kind, "replacements": self.replacements, "tokens": self.tokens}
        more = {"spoken": self.spoken.stored()} if self.spoken else {}
        write_json(folder / "tokenizer.json", FORMAT, content | more)
        if self.word_list:
            (folder / WORD_LIST).write_bytes(self.word_list.encode())
        if self.word_filter:
            (folder / WORD_FILTER).write_bytes(self.word_filter.content)
        if self.inherited_filters:
            (folder / INHERITED_FILTERS).write_bytes(packed(self.inherited_filters))
        if self.piece_model:
            (folder / PIECE_MODEL).write_bytes(self.piece_model)

    @staticmethod
    def load(folder: Path) -> "Tokenizer":
        content = read_json(folder / "tokenizer.json", FORMAT)
        if content["kind"] == "sentencepiece" and (folder / PIECE_MODEL).exists():
            content["piece_model"] = (folder / PIECE_MODEL).read_bytes()
        if (folder / WORD_LIST).exists():
            content["word_list"] = (folder / WORD_LIST).read_bytes().decode()
        if (folder / WORD_FILTER).exists():
            content["word_filter"] = WordFilter((folder / WORD_FILTER).read_bytes())
        if (folder / INHERITED_FILTERS).exists():
            content["inherited_filters"] = list(unpacked((folder / INHERITED_FILTERS).read_bytes()))
        content["spoken"] = Spoken(**content.get("spoken", {}))
        return Tokenizer(**content)


# Which word each token belongs to, by its place in the line and never by how it is spelt.


WORD = re.compile(r"\S+|\n")
"""The words of `str.split`, and the ends of lines."""
Numbers = NDArray[np.int32]


def words_of(line: str) -> Iterator[str]:
    return (match[0] for match in WORD.finditer(line))


def _owners(line: str, whitespace_as_suffix: bool) -> Numbers:
    """The number of the word that owns each character, and one more entry for the line's end. A
    space goes with the word after it, or with the one before if `whitespace_as_suffix`."""
    owners = np.zeros(len(line) + 1, np.int32)
    edges = (x.start() if whitespace_as_suffix else x.end() for x in WORD.finditer(line))
    owners[np.fromiter(edges, np.int64)] = 1
    np.cumsum(owners, out=owners)
    return np.maximum(owners - 1, 0) if whitespace_as_suffix else owners


def _rewritten(line: str, owners: Numbers, rule: Substitution) -> tuple[str, Numbers]:
    """What replaces a match goes with the match's first word."""
    pattern, replacement = rule
    parts = []
    done = 0
    for match in re.finditer(pattern, line):
        first = match.start() + (len(match[0]) - len(match[0].lstrip()) if match[0].strip() else 0)
        new = replacement(match) if callable(replacement) else match.expand(replacement)
        parts += [owners[done : match.start()], np.repeat(owners[first], len(new))]
        done = match.end()
    return re.sub(pattern, replacement, line), np.concatenate([*parts, owners[done:]])


def word_of_each_token(tokenizer: Tokenizer, line: str) -> Numbers:
    """For `tokenizer.split(line + "\\n")`. The line's end is one past the last word. A piece that
    spans two words goes with the first."""
    end = sum(1 for _ in WORD.finditer(line))
    text = tokenizer.before_rules(line) + "\n"
    owners = _owners(text, tokenizer.whitespace_as_suffix)
    owners[-2:] = end
    for rule in tokenizer.rules:
        text, owners = _rewritten(text, owners, rule)
    return owners[np.fromiter(tokenizer.starts(text), np.int64)]


# Warn when most of a text is unknown to the vocabulary: its scores then say little about it.


WARNING_SHARE = 0.3
"""Held-out text of a small corpus comes to about half of this."""
BYTE = re.compile(r"<0x[0-9A-F]{2}>")


def _likely_cause(tokenizer: Tokenizer) -> str:
    if (case := tokenizer.letter_case(np.ones(len(tokenizer), np.int64))) in ("upper", "lower"):
        return f"The vocabulary is in {case} case; if the text is not, that is the likely cause"
    return "The likely cause is another case, language or script, or a very small vocabulary"


def warn_if_unknown(tokenizer: Tokenizer, counts: NDArray[np.int64], what: str) -> bool:
    """`counts` say how often each id occurs in the text; ends of lines are left out."""
    ids = np.flatnonzero(counts).tolist()
    seen = [(tokenizer.tokens[i], counts[i]) for i in ids if i != tokenizer.eos]
    total = sum(count for _, count in seen)
    unknown = sum(count for token, count in seen if token == UNK)
    in_bytes = sum(n for token, n in seen if tokenizer.piece_model and BYTE.fullmatch(token))
    if unknown + in_bytes <= WARNING_SHARE * total:
        return False
    how = "spelt in single bytes, for want of pieces" if in_bytes > unknown else f"unknown ({UNK})"
    warn(
        f"{(unknown + in_bytes) / total:.2%} of the tokens of {what} are {how}, so the model's scores "
        f"say little about it. {_likely_cause(tokenizer)}."
    )
    return True


# `tokenizer.replacements`: which of its patterns would give away what they were written to hide.


OPENSEQ2SEQ_REPLACEMENTS = (("@-@", "-"), ("-", " - "), ("etc .", "etc."), ("n 't", " n't"))
_RANGE = re.compile(r"(?:\\u\w{4}|\\x\w\w|\w)-(?:\\u\w{4}|\\x\w\w|\w)")
_SYNTAX = re.compile(r"\\[dDwWsSbBAZnrtfv1-9]|\{\d*,?\d*\}|\(\?(P<\w+>|P=\w+|[aiLmsux-]+[:)])")


def spells_text(pattern: str) -> bool:
    """Whether it has two letters or digits of its own, as a name has and `[0-9]{3}-\\d+` has not."""
    if any(pattern == public for public, _ in OPENSEQ2SEQ_REPLACEMENTS):
        return False
    bare = re.sub(r"(?<!\\)\[[^]]+]", lambda within: _RANGE.sub("", within[0]), pattern)
    return sum(map(str.isalnum, _SYNTAX.sub("", bare))) >= 2
