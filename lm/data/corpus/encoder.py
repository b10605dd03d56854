"""Blocks of a text to ids, noting on the way its size, and its whole words or its unknown ones."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lm.data.corpus.store import Size
from lm.data.text.tokenizer import EOS, UNK, Ids, Tokenizer, nfc

MAX_WORD_LENGTH, MAX_WORDS = 40, 2_000_000
UNSPACED_BYTES_PER_WORD = 40
BYTES_PER_CHUNK, THREADS = 1 << 24, 2
"""Python sees only the distinct words of so much text, and the more text, the smaller their share."""


class TokenBlock(NamedTuple):
    tokens: list[str]
    order: Ids | None
    """The text as indices into `tokens`, if those are only the distinct ones."""
    size: Size


def _in_words(texts: list[bytes], size: int) -> TokenBlock:
    """As `Tokenizer.tokenize` does it, but without the GIL."""
    import pyarrow
    from pyarrow import compute

    spaced = [text.replace(b"\n", f" {EOS} ".encode()) for text in texts]
    trimmed = compute.utf8_trim_whitespace(pyarrow.array(spaced, pyarrow.large_string()))
    lists = compute.utf8_split_whitespace(trimmed.filter(compute.not_equal(trimmed, "")))
    words = lists.flatten().dictionary_encode()
    order = words.indices.to_numpy()
    return TokenBlock(words.dictionary.to_pylist(), order, Size(len(order), len(order), size))


class TextEncoder:
    def __init__(self, tokenizer: Tokenizer, for_training: bool = False) -> None:
        """Of training text it lists the whole words, and of other text what became <unk>."""
        self.tokenizer = tokenizer
        self.size = Size()
        """Of the text that it was last given, as far as that is read."""
        self._notes_unknown = not for_training and UNK in tokenizer.index
        self._lists_words = for_training and tokenizer.kind != "word"
        self._words = set[str]()

    def __call__(
        self, blocks: Iterable[str], number: Callable[[list[str]], Ids] | None = None
    ) -> Iterator[Ids]:
        """`blocks` are one text's, in order. `number` gives ids other than the tokenizer's."""
        self.size = Size()
        tokenize = self._by_words if self.tokenizer.kind == "word" else self._by_parts_of_words
        for tokens, order, size in tokenize(self._rewritten(blocks)):
            self.size += size
            ids = (number or self.tokenizer.lookup)(tokens)
            ids = ids if order is None else ids[order]
            if self._notes_unknown:
                places = np.flatnonzero(ids == self.tokenizer.index[UNK])
                found = [tokens[i] for i in (places if order is None else order[places]).tolist()]
                self.size = replace(self.size, oov_tokens=(*self.size.oov_tokens, *found))
            yield ids

    def _rewritten(self, blocks: Iterable[str]) -> Iterator[tuple[str, str, bool]]:
        """Each one after the rules; what of it counts for the size; and whether it begins mid-line."""
        mid_line = False
        for block in blocks:
            text = self.tokenizer.rewrite(block)
            if mid_line and block[0].isspace() and not text[:1].isspace():
                text = f" {text}"  # The rules took the block's start for a line's.
            # In spoken form the model is not asked for what the rules have dropped.
            is_only_composed = self.tokenizer.composes and not self.tokenizer.replacements
            counted = text if self.tokenizer.spoken or is_only_composed else nfc(block)
            yield text, counted, mid_line
            mid_line = not block.endswith("\n")

    def _by_parts_of_words(self, blocks: Iterable[tuple[str, str, bool]]) -> Iterator[TokenBlock]:
        for text, counted, mid_line in blocks:
            tokens = self.tokenizer.tokenize(text, mid_line)
            if self._lists_words and len(self._words) < MAX_WORDS:
                self._words.update(nfc(text).split())
            words = len(counted.split()) + counted.count("\n")
            yield TokenBlock(tokens, None, Size(len(tokens), words, len(counted.encode())))

    def _by_words(self, blocks: Iterable[tuple[str, str, bool]]) -> Iterator[TokenBlock]:
        ahead: deque[Future[TokenBlock]] = deque()
        texts = []
        size = 0
        with ThreadPoolExecutor(THREADS) as pool:
            for text, counted, _ in blocks:
                texts.append(text.encode())
                size += len(texts[-1] if counted is text else counted.encode())
                if size >= BYTES_PER_CHUNK:
                    ahead.append(pool.submit(_in_words, texts, size))
                    texts = []
                    size = 0
                if len(ahead) > THREADS:
                    yield ahead.popleft().result()
            last = [_in_words(texts, size)] if texts else []
            yield from [*(each.result() for each in ahead), *last]

    @property
    def is_unspaced(self) -> bool:
        return self.size.bytes > UNSPACED_BYTES_PER_WORD * self.size.words

    def word_list(self) -> str:
        """Text without spaces has no words to list."""
        if self.is_unspaced:
            return ""
        return "".join(f"{word}\n" for word in sorted(self._words) if len(word) <= MAX_WORD_LENGTH)
