"""From labels, as people type them, to classes."""

import re
import unicodedata
from collections.abc import Mapping, Sequence

from lm.console import warn
from lm.data.corpus.splits import natural
from lm.errors import UserError

SEPARATOR = re.compile(r"\s*[,;|\n]\s*")
A_LIST = re.compile(r"""\[\s*(['"]|\d).*[,\s].*]""", re.DOTALL)


def folded(label: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", label).casefold().split())


def classes_of(counts: Mapping[str, int]) -> list[str]:
    """Labels that differ only in case are one class, which takes the commonest spelling."""
    spellings: dict[str, str] = {}
    for label in sorted(counts, key=lambda label: -counts[label]):
        spellings.setdefault(folded(label), label)
    for key, label in spellings.items():
        if key.endswith(".") and (other := spellings.get(key.rstrip("."))):
            warn(f"The labels {label!r} and {other!r} are taken as different classes.")
    for key, label in spellings.items():
        if " " in key and spellings.keys() >= set(key.split()):
            warn(
                f"A label such as {label!r} is one class, though each of its words is a class too."
            )
            break
    return sorted(spellings.values(), key=natural)


def numbers(classes: Sequence[str]) -> dict[str, int]:
    """By each class's name, and by its `folded` name."""
    return {form(name): i for form in (folded, str) for i, name in enumerate(classes)}


def refuse_several(places: Mapping[str, str]) -> None:
    """`places` say where each label was first seen. A comma alone proves nothing: "Arts, Crafts" may
    be one class. A part that is a label too does, and so do the same parts in another order."""
    labels, orders = set(map(folded, places)), dict[frozenset[str], list[str]]()
    for label, place in places.items():
        parts = [folded(x) for x in SEPARATOR.split(label) if x]
        in_a_row = len(parts) > 1 and (
            not labels.isdisjoint(parts) or orders.setdefault(frozenset(parts), parts) != parts
        )
        if in_a_row or A_LIST.fullmatch(label):
            raise UserError(
                f"{place}: {label[:60]!r} holds several labels, and a classifier gives a text one "
                "class. Keep one label for each text, or train a yes-or-no classifier for each label. "
                "If it is one class, join its parts with + or _."
            )
