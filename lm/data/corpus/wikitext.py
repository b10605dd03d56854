"""The four WikiText corpora, downloaded on first use."""

import hashlib
from pathlib import Path

from filelock import FileLock

from lm.data.corpus import reading, web
from lm.data.corpus.files import File
from lm.places import data_folder
from lm.storage import PARTIAL, atomic_folder
from lm.util.console import say, warn
from lm.util.errors import UserError

MIRROR = "https://wikitext.smerity.com"
HUB = (
    "https://huggingface.co/datasets/Salesforce/wikitext/resolve/"
    "b08601e04326c79dfdd32d625aee71d232d685c3"
)
SHA256 = {
    "wikitext-2": "92675f1d63015c1c8b51f1656a52d5bdbc33aafa60cc47a218a66e7ee817488c",
    "wikitext-2-raw": "ef7edb566e3e2b2d31b29c1fdb0c89a4cc683597484c3dc2517919c615435a11",
    "wikitext-103": "242ba0f20b329cfdf1ccc61e9e9e5b59becf189db7f7a81cd2a0e2fc31539590",
    "wikitext-103-raw": "91c00ae287f0d699e18605c84afc9e45c192bc6b7797ff8837e5474655a33794",
}
_RAW = {
    "validation": "4cd0f6876d07a413aa911261ff6d363c72d757d47f0fdd6015702014c89cb9c7",
    "test": "173c87a53759e0201f33e0ccf978e510c2042d7f2cb78229d9a50d79b9e7dd08",
}
TEXT_SHA256 = {
    "wikitext-2": {
        "train": "9e9fa1ad55b1c2c95b08e37dd8e653f638fac2c6de904b79e813611eefbc985f",
        "validation": "f0737ed31fc1329026e95cb8b98e19c2a182c39c240ab909dc31abf2f8af58e8",
        "test": "d790b833ef8cf03a90db7bf1271b7520b83c45ce07ba3c1a9699df81e239eca0",
    },
    "wikitext-2-raw": {
        "train": "6707892fa3788b5ab9ed78ab5ff37d9fe825f6011a2ad4fcd6a6d467f0e7da57",
        **_RAW,
    },
    "wikitext-103": {
        "train": "2082f99929dee10a3b96da7d6ef7ca4dbb4d7df9d51db264f14173a36989f826",
        "validation": "9aee9f52d6e77de6c7751fc5e7c44287db3ec0eaf15477098acc6b93c1c4250b",
        "test": "56db52eb157b1ab5c89646eef70510c1eca6e12a3bfdb99f0d6b05b4eacb75b9",
    },
    "wikitext-103-raw": _RAW,
}
"""Of the archives' own text files, which Hugging Face's tables must give byte for byte."""
TABLE_SHA256 = {
    ("wikitext-103-raw", "train-00000-of-00002.parquet"): (
        "74da360f23826045b3e6ac6375411fdb15f003030aa74f2596ed08b857cb9212"
    ),
    ("wikitext-103-raw", "train-00001-of-00002.parquet"): (
        "ba090ac30dbf5461e8dcbdd1a1b8e6f3cf9c2c756d64f0c1220450acd514f720"
    ),
}
"""For the one split whose text has no published checksum."""


def download(url: str, path: Path, sha256: str | None = None) -> None:
    """Write `path` only if all of it arrives, and its hash matches when one is known."""
    say(f"Downloading {url}")
    partial = path.with_name(path.name + PARTIAL)
    try:
        web.download(url, partial, path.name)
        with partial.open("rb") as file:
            if sha256 and hashlib.file_digest(file, "sha256").hexdigest() != sha256:
                raise OSError("the download's SHA-256 checksum is wrong")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def text_sha256(tables: list[Path]) -> str:
    checksum = hashlib.sha256()
    try:
        files = [File.on_disk(x, x.name) for x in tables]
        for block in reading.read_blocks(files, "utf-8", "text"):
            checksum.update(block.encode())
    except UserError as error:
        raise OSError(str(error)) from None
    return checksum.hexdigest()


def _from_hub(name: str, folder: Path) -> None:
    shards = 2 if "103" in name else 1
    files = [f"train-{shard:05}-of-{shards:05}.parquet" for shard in range(shards)]
    files += [f"{split}-00000-of-00001.parquet" for split in ("validation", "test")]
    with atomic_folder(folder) as partial:
        for file in files:
            download(f"{HUB}/{name}-v1/{file}", partial / file, TABLE_SHA256.get((name, file)))
        for split, expected in TEXT_SHA256[name].items():
            if text_sha256(sorted(partial.glob(f"{split}-*"))) != expected:
                raise OSError(f"the {split} split's text has the wrong SHA-256 checksum")


def fetch(name: str) -> Path:
    """The corpus's folder or archive in the data folder."""
    folder = data_folder() / name
    archive = data_folder() / f"{name}-v1.zip"
    data_folder().mkdir(parents=True, exist_ok=True)
    with FileLock(data_folder() / f"{name}.lock"):
        for path in (folder, archive):
            if path.exists():
                return path
        try:
            download(f"{MIRROR}/{archive.name}", archive, SHA256[name])
            return archive
        except OSError as error:
            first = f"{MIRROR}: {error}"
            warn(f"{first}; trying the second source.")
        try:
            _from_hub(name, folder)
            return folder
        except OSError as error:
            raise UserError(
                f"Could not download {name} ({first}; second source: {error}). Fetch "
                f"{MIRROR}/{archive.name} elsewhere and put it at {archive}, or point "
                "--data_root at a copy."
            ) from None
