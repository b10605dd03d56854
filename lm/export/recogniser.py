"""A recogniser's token ids, from its tokens.txt, matched with ours."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm.data.corpus import reading
from lm.data.text.pieces import NOT_SERVED, SPACE_MARK
from lm.data.text.tokenizer import EOS, UNK, Tokenizer
from lm.util.errors import UserError

SYMBOL = re.compile(r"<[a-z/_]+>|#[0-9]+")
"""Such as <blk>, <sos/eos> and #0, which stand for no text."""
MAX_UNMATCHED = 0.05
ADVICE = (
    "Train with the recogniser's own tokens: --tokenizer.kind=sentencepiece "
    "--tokenizer.model=bpe.model, or --tokenizer.kind=char, and its letter case."
)


class TokenMap(NamedTuple):
    ours: NDArray[np.int32]
    """For each of the recogniser's ids. Its symbols are our end of line, but for <unk>."""
    start: int
    """Its id for the start of a sentence; the blank, if it has none."""


def _read(path: Path) -> list[str]:
    tokens: dict[int, str] = {}
    with path.open("rb") as file:
        lines = list(reading.in_lines(reading.decoded(file, str(path), "utf-8")))
    for number, line in enumerate(lines, 1):
        if match := re.fullmatch(r"(.*?)[ \t]*(?<![^ \t])([0-9]{1,9})[ \t]*", line):
            tokens[int(match[2])] = match[1] or " "
        elif line.strip():
            raise UserError(f"{path}, line {number} is not a token and its id, as in `<blk> 0`.")
    if not tokens or sorted(tokens) != list(range(len(tokens))):
        raise UserError(f"{path} must hold every id from 0 up.")
    return [tokens[i] for i in range(len(tokens))]


def matched(path: Path, tokenizer: Tokenizer, counts: NDArray[np.int64]) -> TokenMap:
    """`counts` are of our tokens in training. Scores mean nothing if the two tokenize differently."""
    theirs = _read(path)
    index = tokenizer.index
    if tokenizer.kind == "char":
        theirs = [x.replace(SPACE_MARK, " ") for x in theirs]
    texts = [x for x in theirs if not SYMBOL.fullmatch(x)]
    # A word or a character that training never saw is just unknown. A piece is another cut.
    fits = {"sentencepiece": lambda x: False, "char": lambda x: len(x) == 1, "word": bool}
    if foreign := [x for x in texts if x not in index and not fits[tokenizer.kind](x)]:
        if tokenizer.piece_model and set(index) - {EOS, UNK} <= set(theirs):
            raise UserError(
                f"{path} has more than the SentencePiece model's tokens, such as {foreign[0]!r}, as a "
                f"bilingual recogniser's has. {NOT_SERVED}"
            )
        raise UserError(
            f"{path} has tokens that this model lacks, such as {foreign[0]!r}. {ADVICE}"
        )
    ours = np.array(
        [
            tokenizer.eos if SYMBOL.fullmatch(x) and x != UNK else index.get(x, index[UNK])
            for x in theirs
        ],
        np.int32,
    )
    lacking = 1 - counts[np.union1d(ours, [tokenizer.eos])].sum() / counts.sum()
    if lacking > MAX_UNMATCHED:
        raise UserError(f"{path} lacks {lacking:.0%} of this model's training tokens. {ADVICE}")
    starts = [theirs.index(x) for x in ("<sos/eos>", "<s>", "<blk>", "<blank>") if x in theirs]
    if not starts:
        raise UserError(f"{path} has neither <sos/eos> nor <blk>, so no id can start a sentence.")
    return TokenMap(ours, starts[0])
