"""Text to ids and back. A tokenizer is a way of cutting text and a list of tokens in id order."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import repeat
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lm.storage import digest, read_json, write_json
from lm.text import pieces

FORMAT = 1
EOS = "<eos>"
UNK = "<unk>"
Ids = NDArray[np.integer]


def composed(text: str) -> str:
    """Some systems save an accent apart from its letter. It is the same word either way."""
    return unicodedata.normalize("NFC", text)


@dataclass(frozen=True)
class Tokenizer:
    kind: str
    tokens: Sequence[str] = field(default=(), repr=False)
    replacements: Sequence[Sequence[str]] = ()
    piece_model: bytes = field(default=b"", repr=False)

    def __len__(self) -> int:
        return len(self.tokens)

    @cached_property
    def index(self) -> dict[str, int]:
        """A vocabulary made elsewhere may hold tokens that are not composed."""
        as_listed = {token: i for i, token in enumerate(self.tokens)}
        return {composed(k): i for k, i in as_listed.items() if not k.isascii()} | as_listed

    @cached_property
    def _pieces(self) -> pieces.Pieces:
        return pieces.Pieces(self.piece_model)

    @property
    def eos(self) -> int:
        return self.index[EOS]

    @property
    def fingerprint(self) -> str:
        return digest([self.kind, list(self.tokens), self.replacements])

    def rewrite(self, text: str) -> str:
        for pattern, replacement in self.replacements:
            text = re.sub(pattern, replacement, text)
        return text

    def split(self, text: str) -> list[str]:
        """The text's tokens, known or not. Each newline is one EOS."""
        text = self.rewrite(text if self.kind == "sentencepiece" else composed(text))
        if self.kind == "word":
            return text.replace("\n", f" {EOS} ").split()
        lines = text.split("\n")
        tokens: list[str] = []
        for line in lines if self.kind == "char" else self._pieces.split(lines):
            tokens += line
            tokens.append(EOS)
        return tokens[:-1]

    def lookup(self, tokens: Sequence[str]) -> Ids:
        """A vocabulary without UNK gives -1 for what it does not know."""
        unknown = repeat(self.index.get(UNK, -1))
        return np.fromiter(map(self.index.get, tokens, unknown), np.int32, len(tokens))

    def encode(self, text: str) -> Ids:
        return self.lookup(self.split(text))

    def decode(self, ids: Iterable[int]) -> str:
        return self.join(self.tokens[i] for i in ids)

    def words(self, tokens: Sequence[str]) -> Iterator[tuple[str, slice]]:
        """Each word that the tokens spell, with the tokens that spell it. A space goes with the word
        after it, and the end of a line is a word."""
        start, begun = 0, False
        for stop, token in enumerate([*tokens, EOS]):
            spaced = token.replace(pieces.SPACE_MARK, " ").replace("<0x09>", " ")
            is_word = self.kind == "word" or token == EOS
            if stop > start and (
                is_word or tokens[start] == EOS or (begun and spaced[0].isspace())
            ):
                word = EOS if tokens[start] == EOS else self.join(tokens[start:stop]).strip()
                yield word, slice(start, stop)
                start, begun = stop, False
            begun = begun or not spaced.isspace()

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
        write_json(folder / "tokenizer.json", FORMAT, content)
        if self.piece_model:
            (folder / "sentencepiece.model").write_bytes(self.piece_model)

    @staticmethod
    def load(folder: Path) -> "Tokenizer":
        content = read_json(folder / "tokenizer.json", FORMAT)
        if content["kind"] == "sentencepiece":
            content["piece_model"] = (folder / "sentencepiece.model").read_bytes()
        return Tokenizer(**content)
