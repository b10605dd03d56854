"""From text to ids, and the choice of a vocabulary in one pass over the training text.

Tokens get provisional ids in order of first sight, and those ids go to disk. Once the counts are
known, a table lookup turns them into final ids, ordered by falling frequency.
"""

import dataclasses
import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lm.config import Config
from lm.config.settings import Tokenization
from lm.data.corpus import reading
from lm.data.corpus.store import Size
from lm.data.text import pieces
from lm.data.text.pieces import NOT_SERVED
from lm.data.text.spoken import Spoken
from lm.data.text.tokenizer import EOS, UNK, Ids, Tokenizer, nfc
from lm.util.errors import UserError
from lm.util.setting import MAX_VOCABULARY

MAX_WORD_LENGTH = 10_000
MAX_DISTINCT = 30_000_000
CHUNK = 1 << 22
LAST_LATIN, MAX_UNCOVERED_SHARE = 0x24F, 0.05
USE_PIECES = "For text without spaces, use --tokenizer.kind=sentencepiece."
MAX_LISTED_LENGTH, MAX_LISTED_WORDS = 40, 2_000_000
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
            if self._lists_words and len(self._words) < MAX_LISTED_WORDS:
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
        return "".join(
            f"{word}\n" for word in sorted(self._words) if len(word) <= MAX_LISTED_LENGTH
        )


def _given_words(path: str, encoding: str) -> list[str]:
    try:
        with open(path, "rb") as stream:
            text = reading.decoded(stream, path, encoding)
            lines = [line.split() for line in reading.in_lines(text)]
    except OSError as error:
        raise UserError(f"Cannot read tokenizer.vocabulary {path}: {error.strerror}.") from None
    if lines and lines[0][:1] == ["0"] and len(lines[0]) == 3:  # OpenSeq2Seq's: id, word, count.
        lines = [words[1:] for words in lines]
    for number, words in enumerate(lines, 1):
        if len(words) > 2 or (len(words) == 2 and not words[1].isdigit()):
            raise UserError(f"{path}, line {number}: give one word a line, and at most its count.")
    if not any(lines):
        raise UserError(f"tokenizer.vocabulary {path} is empty.")
    return [nfc(words[0]) for words in lines if words]


def _check_script(name: str, tokens: Sequence[str], text: str) -> None:
    """Some recognisers' models cut only what a step of their own has left or made of the text."""
    known = set("".join(tokens).lower())
    letters = [x for x in text.lower() if x.isalpha()]
    lacking = [x for x in letters if x not in known and ord(x) > LAST_LATIN]
    if "<0x00>" in tokens or len(lacking) <= MAX_UNCOVERED_SHARE * len(letters):
        return
    bytes_as_letters = sum(0x100 <= ord(x) <= 0x1A6 for x in set("".join(tokens))) > 32
    kind = (
        "It is byte-level, as icefall's bbpe.model is: its pieces spell bytes, and not text"
        if bytes_as_letters
        else "A bilingual recogniser's model cuts only the Latin words, and tokens.txt has the rest"
    )
    raise UserError(
        f"tokenizer.model {name} has no piece for {len(lacking) / len(letters):.0%} of the text's "
        f"letters, such as {lacking[0]}. {kind}. {NOT_SERVED}"
    )


def _draft(settings: Tokenization, encoding: str, blocks: Iterable[str]) -> Tokenizer:
    """A tokenizer that can split text. It has tokens only if they do not depend on counts."""
    spoken = Spoken.of(settings)
    tokenizer = Tokenizer(settings.kind, replacements=settings.replacements, spoken=spoken)
    if settings.vocabulary:
        return dataclasses.replace(tokenizer, tokens=_given_words(settings.vocabulary, encoding))
    if settings.kind != "sentencepiece":
        return tokenizer
    if not settings.model:
        model = pieces.train(map(tokenizer.rewrite, blocks), settings)
        tokens = pieces.Pieces(model).vocabulary()
    else:
        try:
            model = Path(settings.model).read_bytes()
            tokens = pieces.Pieces(model).vocabulary()
        except (OSError, RuntimeError, ValueError) as error:
            raise UserError(f"Cannot load tokenizer.model {settings.model}: {error}") from None
    tokenizer = dataclasses.replace(tokenizer, tokens=tokens, piece_model=model)
    if settings.model:
        _check_script(settings.model, tokens, tokenizer.rewrite(next(iter(blocks), "")))
    return tokenizer


class TrainingText:
    """The training text of one source or of several, read once into `work`, and its tokenizer."""

    def __init__(
        self,
        texts: Sequence[Iterable[str]],
        shares: Sequence[float],
        sample: Iterable[str],
        config: Config,
        tokenizer: Tokenizer | None,
        work: Path,
    ) -> None:
        """Unless a `tokenizer` is given, one is learnt: its pieces from `sample`, and its choice of
        words from `texts`, each of which weighs by its share."""
        self._draft = tokenizer or _draft(config.tokenizer, config.encoding, sample)
        self._spools = [work / f"provisional-{i}" for i in range(len(texts))]
        self._encoder = TextEncoder(self._draft, for_training=True)
        self._seen: dict[str, int] = defaultdict(itertools.count().__next__)
        self.sizes: list[Size] = []
        for blocks, spool in zip(texts, self._spools, strict=True):
            with spool.open("wb") as out:
                for ids in self._encoder(blocks, None if tokenizer else self._numbered):
                    out.write(ids.data)
            self.sizes.append(self._encoder.size)
        self.seen_once: int | None = None
        self._totals = np.zeros(0)
        """How often each provisional id is in the texts."""
        tokens = tokenizer.tokens if tokenizer else self._tokens(config.tokenizer, shares)
        word_list = self._encoder.word_list()
        self.tokenizer = dataclasses.replace(self._draft, tokens=tokens, word_list=word_list)
        self._final = None if tokenizer else self.tokenizer.lookup(list(self._seen))

    def ids(self, source: int) -> Iterator[Ids]:
        return (x if self._final is None else self._final[x] for x in self._chunks(source))

    def counts(self) -> Ids | None:
        """Of each id in all the texts, if choosing the vocabulary has counted them."""
        if self._final is None:
            return None
        return np.bincount(self._final, self._totals, len(self.tokenizer)).astype(np.int64)

    def _numbered(self, tokens: list[str]) -> Ids:
        before = len(self._seen)
        ids = np.fromiter(map(self._seen.__getitem__, tokens), np.int32, len(tokens))
        self._check(len(self._seen) - before)
        return ids

    def _check(self, added: int) -> None:
        longest = max(itertools.islice(reversed(self._seen), added), key=len, default="")
        if len(longest) > MAX_WORD_LENGTH:
            raise UserError(
                f"A word that starts {longest[:20]!r} is over the limit of {MAX_WORD_LENGTH:,} "
                f"characters. {USE_PIECES}"
            )
        if len(self._seen) > MAX_DISTINCT:
            raise UserError(
                f"The corpus has over {MAX_DISTINCT:,} distinct words, the limit. "
                "Use --tokenizer.kind=sentencepiece."
            )
        words = self._encoder.size.tokens
        unspaced = self._encoder.is_unspaced and len(self._seen) > words / 4
        if self._draft.kind == "word" and not self._draft.tokens and unspaced and words > 20:
            raise UserError(
                f"The text has hardly any spaces: {self._encoder.size.bytes // words} bytes a word. "
                f"{USE_PIECES}"
            )

    def _chunks(self, source: int) -> Iterator[Ids]:
        with self._spools[source].open("rb") as file:
            while len(chunk := np.fromfile(file, np.int32, CHUNK)):
                yield chunk

    def _tokens(self, settings: Tokenization, shares: Sequence[float]) -> list[str]:
        totals, weighed = np.zeros((2, len(self._seen)))
        for source, share in enumerate(shares):
            own = np.zeros(len(self._seen))
            for chunk in self._chunks(source):
                own += np.bincount(chunk, minlength=len(own))
            totals += own
            weighed += own * (share / own.sum() if len(shares) > 1 else 1)
        self._totals = totals
        counts = dict(zip(self._seen, weighed.tolist(), strict=True))
        given = self._draft.tokens
        often = itertools.compress(self._seen, (totals >= settings.min_count).tolist())
        words = [word for word in dict.fromkeys(given or often) if word not in (EOS, UNK)]
        if not given:
            words.sort(key=lambda word: -counts[word])
            words = words[: settings.vocab_size - 2] if settings.vocab_size else words
        if not words:
            raise UserError(f"No token occurs tokenizer.min_count={settings.min_count} times.")
        if len(words) + 2 > MAX_VOCABULARY:
            raise UserError(
                f"A vocabulary of {len(words):,} is over the limit of {MAX_VOCABULARY:,}. "
                "Set --tokenizer.vocab_size or --tokenizer.min_count."
            )
        kept = {word: counts.get(word, 0) for word in [EOS, *words]}
        singletons = itertools.compress(self._seen, (totals == 1).tolist())
        self.seen_once = sum(word in kept for word in singletons)
        kept[UNK] = sum(count for word, count in counts.items() if word not in kept)
        return sorted(kept, key=lambda word: -kept[word])
