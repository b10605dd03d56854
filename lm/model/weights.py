"""The model's weights: their names, shapes and first values. Gates are ordered i, f, g, o."""

import zlib

import numpy as np
from numpy.typing import NDArray

from lm.config.groups import Model
from lm.spec.layout import Layout, output_width

HostWeights = dict[str, NDArray[np.float32]]
ROW_WEIGHTS = ("input/table", "output/table", "output/bias")
"""Those with a row for each word, when the softmax is not adaptive."""


def is_bias(name: str) -> bool:
    """Biases and gains, which weight decay leaves alone."""
    return "bias" in name or "gain" in name


def shapes(model: Model, layout: Layout) -> dict[str, tuple[int, ...]]:
    found: dict[str, tuple[int, ...]] = {}
    if not model.tied:
        found["input/table"] = (layout.vocab_size, model.embedding_size)
    width = model.embedding_size
    for i, units in enumerate(model.layers):
        found[f"layer_{i}/kernel"] = (width, 4 * units)
        found[f"layer_{i}/recurrent"] = (units, 4 * units)
        if model.cell == "layer_norm":  # A row for each gate, and one for the cell state.
            found[f"layer_{i}/norm_gain"] = found[f"layer_{i}/norm_bias"] = (5, units)
        else:
            found[f"layer_{i}/bias"] = (4 * units,)
        for turn in range(model.mogrifier_rounds * (model.cell == "mogrifier")):
            source, target = (width, units) if turn % 2 else (units, width)
            found[f"layer_{i}/down_{turn}"] = (source, model.mogrifier_rank)
            found[f"layer_{i}/up_{turn}"] = (model.mogrifier_rank, target)
        width = units
    if model.projection or width != output_width(model):
        found["projection/kernel"] = (width, output_width(model))
    for band in layout.bands:
        # The shortlist ends with a row for each cluster.
        rows = band.size + (0 if band.suffix else len(layout.clusters))
        found[f"output/table{band.suffix}"] = (rows, band.width)
        if model.output_bias:
            found[f"output/bias{band.suffix}"] = (rows,)
        if band.width != output_width(model):
            found[f"output/projection{band.suffix}"] = (output_width(model), band.width)
    return found


def _log_unigram(layout: Layout, counts: NDArray[np.int64]) -> dict[str, NDArray[np.float64]]:
    parts = [counts[band.start : band.stop] + 1.0 for band in layout.bands]
    parts[0] = np.append(parts[0], [part.sum() for part in parts[1:]])
    return {
        f"output/bias{band.suffix}": np.log(part / part.sum())
        for band, part in zip(layout.bands, parts, strict=True)
    }


def initial(model: Model, layout: Layout, counts: NDArray[np.int64], seed: int) -> HostWeights:
    """Drawn on the host, so that every replica on any device starts alike."""
    biases = _log_unigram(layout, counts)
    weights = {}
    for name, shape in shapes(model, layout).items():
        value = np.zeros(shape, np.float32)
        if name in biases:
            value[:] = biases[name]
        elif name.endswith("gain"):
            value += 1
        elif name.endswith("norm_bias"):
            value[1] = model.forget_bias
        elif name.endswith("bias"):
            value.reshape(4, -1)[1] = model.forget_bias
        else:
            if "table" in name:
                limit = model.init_scale
            elif name.startswith("layer") and name.endswith(("kernel", "recurrent")):
                limit = (shape[1] / 4) ** -0.5
            else:
                limit = shape[0] ** -0.5
            random = np.random.default_rng([seed, zlib.crc32(name.encode())])
            random.random(dtype=np.float32, out=value)
            value -= 0.5
            value *= 2 * limit
        weights[name] = value
    return weights
