"""What was really said: lines of `ID words`, sclite's `words (ID)`, or JSON Lines."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from lm.data.corpus import reading
from lm.data.corpus.transcripts import TRN_LINE, Marked, marked
from lm.errors import UserError
from lm.inference.rescoring.lists import ID_FIELDS, by_id, text_of

TEXT_FIELDS = ("text", "reference", "ref", "transcript")


def _from_json(lines: list[str], path: Path) -> Iterator[tuple[str, str]]:
    for place, record in reading.json_records((f"{line}\n" for line in lines), str(path)):
        key, field = (
            next((x for x in names if x in record), None) for names in (ID_FIELDS, TEXT_FIELDS)
        )
        if not (key and field):
            raise UserError(f"{place} needs the fields id and text, and has: {', '.join(record)}.")
        yield str(record[key]).strip(), reading.text_value(record[field], field, place)


def read_references(
    path: Path, encoding: str, utterances: Collection[str]
) -> Mapping[str, str | Marked]:
    lines = list(reading.in_lines(text_of(path, encoding)))
    written = [line for line in lines if line.strip() and not line.startswith(";;")]
    matches = list(map(TRN_LINE.fullmatch, written))
    pairs: list[tuple[str, str | Marked]]
    # A line of sclite's may begin with a brace too, and one of JSON never ends in a bracket.
    if written and written[0].lstrip().startswith("{") and not matches[0]:
        pairs = list(_from_json(lines, path))
    elif ".trn" in path.name.lower() or any(x and x[2] in utterances for x in matches):
        if None in matches:
            number = lines.index(written[matches.index(None)]) + 1
            raise UserError(
                f"{path}, line {number} does not end in an id in brackets, as .trn's do."
            )
        pairs = [(x[2], marked(x[1], f"{path}, utterance {x[2]}")) for x in matches if x]
    else:
        return by_id(lines, path)
    found: dict[str, str | Marked] = {}
    for key, text in pairs:
        if key in found:
            raise UserError(f"{path} has the id {key} twice.")
        found[key] = text
    return found
