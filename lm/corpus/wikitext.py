"""The four WikiText corpora, downloaded on first use."""

import hashlib
from pathlib import Path

from filelock import FileLock

from lm.console import say, warn
from lm.corpus import web
from lm.errors import UserError
from lm.places import data_folder
from lm.storage import PARTIAL, atomic_folder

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


def _from_hub(name: str, folder: Path) -> None:
    shards = 2 if "103" in name else 1
    files = [f"train-{shard:05}-of-{shards:05}.parquet" for shard in range(shards)]
    files += [f"{split}-00000-of-00001.parquet" for split in ("validation", "test")]
    with atomic_folder(folder) as partial:
        for file in files:
            download(f"{HUB}/{name}-v1/{file}", partial / file)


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
