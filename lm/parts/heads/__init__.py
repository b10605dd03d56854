"""Heads: `model.softmax`."""

from lm.parts.heads.adaptive import AdaptiveSoftmax
from lm.parts.heads.base import Head
from lm.parts.heads.full import FullSoftmax
from lm.parts.heads.sampled import SampledSoftmax
from lm.parts.slots import Slot

HEAD = Slot[Head](
    "model",
    "softmax",
    Head,
    {
        "full": FullSoftmax,
        "sampled": SampledSoftmax,
        "adaptive": AdaptiveSoftmax,
    },
)
