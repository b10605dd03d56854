"""The softmaxes. In training, each gives its losses and their gradients in one pass."""

from lm.model.heads.adaptive import AdaptiveSoftmax
from lm.model.heads.base import Head
from lm.model.heads.full import FullSoftmax
from lm.model.heads.sampled import SampledSoftmax
from lm.spec.layout import Layout


def head_for(layout: Layout) -> Head:
    if layout.clusters:
        return AdaptiveSoftmax(layout.bands)
    return (SampledSoftmax if layout.num_sampled else FullSoftmax)(layout.bands[0])
