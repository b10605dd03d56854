"""A CTC model's labels, as each toolkit writes them, in the one form that the search reads."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from lm.data.text.pieces import SPACE_MARK
from lm.errors import UserError
from lm.inference.rescoring.comparing import has_no_spaces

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
        self.ends_a_word = [False, True, *begins]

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
