"""Which of a corpus's files belong to which split."""

import dataclasses
import fnmatch
import posixpath
import re
from pathlib import PurePosixPath
from typing import Any

from lm.data.corpus.files import KALDI_FILES, File
from lm.data.corpus.formats import TFRECORD_NAME
from lm.util.console import note
from lm.util.errors import UserError

SPLITS = ("train", "valid", "test")
WHOLE = "whole"
"""Training text from which preparation holds out the splits that are not given."""
SPLIT_NAMES = {
    "train": {"train", "training"},
    "valid": {"valid", "validation", "val", "dev"},
    "test": {"test", "testing"},
}
HIDDEN = re.compile(r"(?i)(^|/)(\.|__MACOSX/|~\$|(thumbs\.db|desktop\.ini)$)")
"""And what macOS, Windows and Office leave behind."""
NOT_CORPUS = re.compile(
    r"(^|/)(readme([_-][a-z]{2})?|licen[cs]e(-(mit|apache|bsd|gpl|cc)[\w-]*)?)(\.\w+)*$"
    r"|(^|/)dataset_infos?\.json$|(~|\.(bak|py|sh|lock|ids|npy|npz|pkl|pt|md5|sha256))$",
    re.IGNORECASE,
)
Splits = dict[str, list[File]]


def natural(name: str) -> list[Any]:
    """A sorting key under which 2 comes before 10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d{1,99})", name))]


def in_order(files: list[File]) -> list[File]:
    return sorted(files, key=lambda file: natural(file.name))


def split_of(name: str) -> str | None:
    """Go by the file's own name, and failing that by the folders above it."""
    for part in reversed(PurePosixPath(name).parts):
        words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", part).lower())
        splits = [split for word in words for split in SPLITS if word in SPLIT_NAMES[split]]
        if splits:
            return splits[-1]
    return None


def _is_called(split: str, file: File) -> bool:
    """By nothing but the split's name, unlike The Great Train Robbery."""
    return any(x.partition(".")[0].lower() in SPLIT_NAMES[split] for x in file.name.split("/"))


def listing(files: list[File]) -> str:
    names = [file.name for file in files]
    return ", ".join([*names[:6], "..."] if len(names) > 6 else names) or "no files"


def shards_of(split: str, files: list[File], location: str) -> list[File]:
    """Files of one split must be shards: alike but for numbers, or in the split's own folder."""
    shards = [file for file in files if split_of(file.name) == split]
    kinds = set()
    for file in shards:
        folder = str(PurePosixPath(file.name).parent)
        kinds.add(folder if split_of(folder) else re.sub(r"\d+(?=[^/]*$)", "0", file.name))
    if len(kinds) > 1:
        raise UserError(
            f"{location} is ambiguous: the {split} split could be any of {listing(shards)}. "
            f"Name the right files with --data.{split}=GLOB."
        )
    return shards


def with_transcripts(files: list[File]) -> list[File]:
    """Mark the transcripts of Kaldi's data folders, and drop the other files of those."""
    names = {file.name for file in files}
    beside = (posixpath.split(name) for name in names)
    folders = {
        x for x, last in beside if last in KALDI_FILES and posixpath.join(x, "text") in names
    }
    kept = []
    for file in files:
        # Kaldi's split4/1 and the like are copies, and lie within the folder.
        homes = [x for x in folders if not x or file.name.startswith(f"{x}/")]
        if not homes:
            kept.append(file)
        elif file.name == posixpath.join(min(homes, key=len), "text"):
            kept.append(dataclasses.replace(file, is_transcript=True))
    return kept


def matching(pattern: str, files: list[File]) -> list[File]:
    return [
        file
        for file in files
        if any(
            fnmatch.fnmatchcase(file.name, glob)
            for glob in (pattern, f"*/{pattern}", f"{pattern}/*")
        )
        and not re.search(r"(^|/)(\._|__MACOSX/|\.DS_Store$|Thumbs\.db$)", file.name)
    ]


def _are_books(files: list[File], has_valid: bool) -> bool:
    """Most name no split, and any that seems to be the training split does so by chance."""
    trains = [file for file in files if split_of(file.name) == "train"]
    if 2 * sum(not split_of(file.name) for file in files) < max(1, len(files)):
        return False
    by_chance = (" " in x.name if has_valid else not _is_called("train", x) for x in trains)
    return all(by_chance)


def _without_side_files(files: list[File]) -> list[File]:
    """TensorFlow Datasets keeps features, labels and vocabularies beside its records."""
    records = {x.name for x in files if re.search(TFRECORD_NAME, x.name)}
    infos = (x.name for x in files if posixpath.basename(x.name) == "dataset_info.json")
    folders = set(map(posixpath.dirname, infos)) & set(map(posixpath.dirname, records))
    return [x for x in files if x.name in records or posixpath.dirname(x.name) not in folders]


def not_given(files: list[File], given: Splits) -> list[File]:
    left_out = {file.path for group in given.values() for file in group}
    rest = _without_side_files(files)
    rest = [x for x in rest if not (HIDDEN.search(x.name) or NOT_CORPUS.search(x.name))]
    # A chat's log is text, but train.log beside other files is a program's.
    logs = [x for x in rest if x.name.lower().endswith(".log")]
    if len(logs) < len(rest):
        left_out |= {x.path for x in logs if split_of(posixpath.basename(x.name))}
    return [file for file in rest if file.path not in left_out]


def note_skipped_files(files: list[File], assigned: Splits, location: str) -> None:
    usable = {x.path for group in (not_given(files, {}), *assigned.values()) for x in group}
    if others := [x for x in files if x.path not in usable and not HIDDEN.search(x.name)]:
        note(
            f"Left out of {location} by their names, as no text to learn from: {listing(others)}. "
            "--data.train=GLOB chooses the training text."
        )


def assign(files: list[File], given: Splits, location: str) -> Splits:
    """`given` are the splits that the settings name."""
    rest = not_given(files, given)
    rest = [file for file in rest if file.is_transcript] or rest
    has_valid = "valid" in given or any(split_of(file.name) == "valid" for file in rest)
    if "train" in given and not has_valid:
        test = given.get("test") or shards_of("test", rest, location)
        return {WHOLE: given["train"]} | ({"test": test} if test else {})
    if "train" not in given and _are_books(rest, has_valid):
        held = {
            x: given.get(x) or [file for file in rest if _is_called(x, file)] for x in SPLITS[1:]
        }
        whole = [file for file in rest if not any(file in group for group in held.values())]
        return {WHOLE: whole} | {split: group for split, group in held.items() if group}
    splits = {}
    for split in SPLITS:
        if found := given.get(split) or shards_of(split, rest, location):
            splits[split] = found
        elif split != "test":
            raise UserError(
                f"{location} has no {split} split: it holds {listing(files)}. Put '{split}' in "
                f"a file's name, or give --data.{split}=GLOB. With --data.train alone, parts of "
                "that text are held out."
            )
    if "train" not in given and (unused := [file for file in rest if not split_of(file.name)]):
        note(
            f"{len(unused)} of the files in {location} name no split, and are left out: "
            f"{listing(unused)}. --data.train=GLOB chooses the training text."
        )
    return splits
