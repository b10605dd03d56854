"""SentencePiece, set up so that decoding gives back exactly the line that was encoded."""

import io
import itertools
import random
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from typing import Any

import sentencepiece

from lm.config.settings import Tokenization
from lm.util.errors import UserError

DEFAULT_SIZE = 8000
SAMPLE_CHARACTERS = 20_000_000
MAX_SENTENCE_LENGTH = 1000
SENTENCE = re.compile(
    rf".{{1,{MAX_SENTENCE_LENGTH}}}(?= |$)|.{{1,{MAX_SENTENCE_LENGTH}}}", re.MULTILINE
)
# SentencePiece writes a space as this character, and would decode a real one as a space.
SPACE_MARK = "\u2581"
SPACE_MARK_BYTES = ["<0xE2>", "<0x96>", "<0x81>"]
RUN_CHARACTERS = 1 << 20
LINES_FOR_THREADS = 64
"""SentencePiece starts threads for a list, which takes as long as encoding dozens of lines."""
OUR_UNKNOWN, LEGACY_UNKNOWN = "<never:nfc>", "<never>"
"""No text gives such a piece. It also marks a model as one that was trained here, wherever the file
is taken: on composed text, or formerly on text as it came."""
NO_PREFIX = b"\x1a\x02\x18\x00"
"""`normalizer_spec { add_dummy_prefix: false }`. Protocol buffers that are joined are merged."""
NOT_SERVED = (
    "Such tokens cannot be served to sherpa-onnx. Train without tokenizer.model, and rescore the "
    "recogniser's lists, for which any tokenizer will do."
)
BYTES_AND_SYMBOLS, MAX_LETTERS = 258, 1000


class Pieces:
    def __init__(self, model: bytes) -> None:
        self.processor = processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        self.unknown = str(processor.id_to_piece(processor.unk_id()))
        self._within_line = processor
        """For text that does not begin a line."""
        if self.unknown in (OUR_UNKNOWN, LEGACY_UNKNOWN):
            self._within_line = sentencepiece.SentencePieceProcessor(model_proto=model + NO_PREFIX)
        # Someone else's model may add a space to each part, or have no bytes to fall back on.
        has_bytes = processor.is_byte(processor.piece_to_id(SPACE_MARK_BYTES[0]))
        self._escapes_marks = has_bytes and self._within_line.normalize("a") == "a"
        # A model with no piece for a space spells one as the mark's own bytes.
        self._lacks_space = has_bytes and processor.is_unknown(processor.piece_to_id(SPACE_MARK))
        whole, first, second = map(self._within_line.normalize, ("a b", "a", " b"))
        self._cuts_freely = whole == first + second

    def vocabulary(self) -> list[str]:
        """The pieces that encoding can give."""
        model = self.processor
        ids = (i for i in range(len(model)) if not (model.is_control(i) or model.is_unknown(i)))
        return [model.id_to_piece(i) for i in ids]

    @cached_property
    def whitespace_as_suffix(self) -> bool:
        """Whether a space is part of the piece before it, and not of the one after."""
        pieces = self.vocabulary()
        return sum(x.endswith(SPACE_MARK) - x.startswith(SPACE_MARK) for x in pieces) > 0

    def _parts(self, line: str) -> Iterator[tuple[int, str | list[str]]]:
        """Where each part of the line starts; and its text to encode, or else its bytes."""
        start = 0
        for part in re.split(f"({SPACE_MARK})", line) if self._escapes_marks else [line]:
            for run in (short_runs(part) if self._cuts_freely else [part]) if part else []:
                yield start, SPACE_MARK_BYTES if run == SPACE_MARK and self._escapes_marks else run
                start += len(run)

    def _is_plain(self, line: str) -> bool:
        return len(line) <= RUN_CHARACTERS and SPACE_MARK not in line

    def split(self, lines: list[str], mid_line: bool = False) -> Iterator[Iterable[str]]:
        """With `mid_line`, the first of them is the rest of a line."""
        if mid_line:
            yield self._split_by_parts(lines[0], mid_line)
            lines = lines[1:]
        encode = partial(self.processor.encode, out_type=str)
        texts = [x if self._is_plain(x) else "" for x in lines]
        plain = encode(texts) if len(texts) >= LINES_FOR_THREADS else map(encode, texts)
        for line, tokens in zip(lines, plain, strict=True):
            yield tokens if self._is_plain(line) else self._split_by_parts(line)

    def _split_by_parts(self, line: str, mid_line: bool = False) -> Iterator[str]:
        for start, part in self._parts(line):
            processor = self._within_line if start or mid_line else self.processor
            tokens = processor.encode(part, out_type=str) if isinstance(part, str) else part
            yield from map(sys.intern, tokens)

    def starts(self, line: str) -> Iterator[int]:
        """Where in the line each of its pieces begins."""
        for start, part in self._parts(line):
            if isinstance(part, str):
                processor = self._within_line if start else self.processor
                offsets = processor.encode(part, out_type="offset_mapping")["offsets"]
                yield from (start + begin for begin, _ in offsets)
            else:
                yield from (start for _ in part)

    def join(self, tokens: list[str]) -> str:
        text = str(self.processor.decode_pieces(tokens)) if tokens else ""
        return text.replace(SPACE_MARK, " ") if self._lacks_space else text


def short_runs(text: str) -> Iterator[str]:
    """Tokenizing takes many times its text's size, so a long one is cut: before a space, if any."""
    start = 0
    while len(text) - start > RUN_CHARACTERS:
        end = start + RUN_CHARACTERS
        cut = max(text.rfind(blank, start + 1, end) for blank in " \t\n")
        yield text[start : cut if cut > 0 else end]
        start = cut if cut > 0 else end
    yield text[start:]


def sample(blocks: Iterable[str], most: int = SAMPLE_CHARACTERS) -> list[str]:
    """A seeded sample from all of the text, with long lines cut so that none is skipped."""
    generator = random.Random(0)
    kept: list[tuple[float, str]] = []
    size = 0
    threshold = 1.0
    for block in blocks:
        for sentence in SENTENCE.findall(block):
            if (draw := generator.random()) < threshold and sentence.strip():
                kept.append((draw, sentence))
                size += len(sentence)
        if size > most:
            threshold *= 0.7
            kept = [pair for pair in kept if pair[0] < threshold]
            size = sum(len(sentence) for _, sentence in kept)
    return [sentence for _, sentence in kept]


def _coverage(counts: Counter[str], size: int) -> float:
    """By default the rarest 0.05% of the text's characters get no piece, such as Z in English. Keep
    an alphabet whole; of a script with thousands of characters, keep the default share."""
    room = min(MAX_LETTERS, max(0, size - BYTES_AND_SYMBOLS) * 3 // 4)
    return max(0.9995, sum(count for _, count in counts.most_common(room)) / counts.total())


def train(blocks: Iterable[str], settings: Tokenization) -> bytes:
    model = io.BytesIO()
    sentences = sample(blocks)
    if not sentences:
        raise UserError("The train split is empty. Check data_root.")
    counts = Counter(itertools.chain.from_iterable(sentences))
    size = settings.vocab_size or DEFAULT_SIZE
    if not settings.hard_vocab_limit:
        size = max(size, len(counts) + BYTES_AND_SYMBOLS + 1)  # The 1 is for the space's mark.
    options: dict[str, Any] = {
        "model_type": settings.algorithm,
        "vocab_size": size,
        "hard_vocab_limit": settings.vocab_size is not None and settings.hard_vocab_limit,
        "character_coverage": _coverage(counts, size),
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "add_dummy_prefix": True,  # A line's first word gets the pieces that it has elsewhere.
        "allow_whitespace_only_pieces": True,
        "unk_piece": OUR_UNKNOWN,
        "user_defined_symbols": ["<unk>"],  # WikiText spells it out, and it is one word.
        "bos_id": -1,
        "eos_id": -1,
        "num_threads": 4,  # Fixed, because the pieces depend on it and hosts must agree.
        "minloglevel": 2,
    }
    if sum(each.count(" ") for each in sentences) < sum(map(len, sentences)) / 100:
        options["required_chars"] = SPACE_MARK  # Even text without spaces needs a piece for one.
        options["add_dummy_prefix"] = False
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences), model_writer=model, **options
        )
    except (RuntimeError, ValueError) as error:
        given = f"tokenizer.vocab_size={size}"
        if most := re.search(r"value <= (\d+)", str(error)):
            problem = f"{given} is too large for this corpus. Set it to {most[1]} or less."
        elif least := re.search(r"required_chars\. \d+ vs (\d+)", str(error)):
            problem = f"{given} cannot hold this corpus's characters. Set it to {least[1]} or more."
        else:
            problem = f"SentencePiece could not be trained on this corpus: {error}"
        raise UserError(problem) from None
    return model.getvalue()
