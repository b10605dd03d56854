"""Update rules: `optimizer.kind`."""

from lm.parts.optimizers.adagrad import Adagrad
from lm.parts.optimizers.adam import Adam, AdamW
from lm.parts.optimizers.base import Rule
from lm.parts.optimizers.muon import Muon
from lm.parts.optimizers.rmsprop import RMSProp
from lm.parts.optimizers.sgd import SGD
from lm.parts.slots import Slot

RULE = Slot[Rule](
    "optimizer",
    "kind",
    Rule,
    {
        "adam": Adam,
        "adamw": AdamW,
        "sgd": SGD,
        "rmsprop": RMSProp,
        "adagrad": Adagrad,
        "muon": Muon,
    },
)
