"""SentencePiece, set up so that decoding gives back exactly the line that was encoded."""

import io
import random
import re
from collections.abc import Iterable, Iterator
from typing import Any

import sentencepiece

from lm.config import groups
from lm.errors import UserError

DEFAULT_SIZE = 8000
SAMPLE_CHARACTERS = 20_000_000
SENTENCE = re.compile(r"[^\n]{1,1000}(?= |$)|[^\n]{1,1000}", re.MULTILINE)
# SentencePiece writes a space as this character, and would decode a real one as a space.
SPACE_MARK = "\u2581"
SPACE_MARK_BYTES = ["<0xE2>", "<0x96>", "<0x81>"]


class Pieces:
    def __init__(self, model: bytes) -> None:
        self.processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        # Someone else's model may add a space to each part, or have no bytes to fall back on.
        has_bytes = self.processor.is_byte(self.processor.piece_to_id(SPACE_MARK_BYTES[0]))
        self.escapes_marks = has_bytes and self.processor.normalize("a") == "a"

    def vocabulary(self) -> list[str]:
        """The pieces that encoding can give."""
        model = self.processor
        ids = (i for i in range(len(model)) if not (model.is_control(i) or model.is_unknown(i)))
        return [model.id_to_piece(i) for i in ids]

    def split(self, lines: list[str]) -> Iterator[list[str]]:
        for line, tokens in zip(lines, self.processor.encode(lines, out_type=str), strict=True):
            if self.escapes_marks and SPACE_MARK in line:
                parts = self.processor.encode(line.split(SPACE_MARK), out_type=str)
                yield [token for part in parts for token in SPACE_MARK_BYTES + part][3:]
            else:
                yield tokens

    def join(self, tokens: list[str]) -> str:
        return str(self.processor.decode_pieces(tokens)) if tokens else ""


def _sample(blocks: Iterable[str]) -> list[str]:
    """A seeded sample from all of the text, with long lines cut so that none is skipped."""
    generator = random.Random(0)
    kept: list[tuple[float, str]] = []
    size, threshold = 0, 1.0
    for block in blocks:
        for sentence in SENTENCE.findall(block):
            if (draw := generator.random()) < threshold and sentence.strip():
                kept.append((draw, sentence))
                size += len(sentence)
        if size > SAMPLE_CHARACTERS:
            threshold *= 0.7
            kept = [pair for pair in kept if pair[0] < threshold]
            size = sum(len(sentence) for _, sentence in kept)
    return [sentence for _, sentence in kept]


def train(blocks: Iterable[str], settings: groups.Tokenizer) -> bytes:
    model = io.BytesIO()
    sentences = _sample(blocks)
    if not sentences:
        raise UserError("The train split is empty. Check data_root.")
    options: dict[str, Any] = {
        "model_type": settings.algorithm,
        "vocab_size": settings.vocab_size or DEFAULT_SIZE,
        "hard_vocab_limit": settings.vocab_size is not None,
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "add_dummy_prefix": False,
        "allow_whitespace_only_pieces": True,
        "unk_piece": "<never>",
        "user_defined_symbols": ["<unk>"],  # WikiText spells it out, and it is one word.
        "bos_id": -1,
        "eos_id": -1,
        "num_threads": 4,  # Fixed, because the pieces depend on it and hosts must agree.
        "minloglevel": 2,
    }
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences), model_writer=model, **options
        )
    except (RuntimeError, ValueError) as error:
        size = f"tokenizer.vocab_size={options['vocab_size']}"
        if most := re.search(r"value <= (\d+)", str(error)):
            problem = f"{size} is too large for this corpus. Set it to {most[1]} or less."
        elif least := re.search(r"required_chars\. \d+ vs (\d+)", str(error)):
            problem = f"{size} cannot hold this corpus's characters. Set it to {least[1]} or more."
        else:
            problem = f"SentencePiece could not be trained on this corpus: {error}"
        raise UserError(problem) from None
    return model.getvalue()
