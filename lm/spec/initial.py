"""The weights' first values. They are drawn on the host, so that every device starts alike."""

import zlib

import numpy as np
from numpy.typing import NDArray

from lm.spec.model import ModelSpec
from lm.spec.params import Filled, HostParams, LogUnigram, Uniform


def initial_params(spec: ModelSpec, counts: NDArray[np.int64], seed: int) -> HostParams:
    """`counts` are each word's in the training text."""
    by_band = [counts[band.start : band.stop] + 1.0 for band in spec.layout.bands]
    by_band[0] = np.append(by_band[0], [cluster.sum() for cluster in by_band[1:]])
    values = {}
    for name, param in spec.params.items():
        values[name] = value = np.empty(param.shape, np.float32)
        match param.init:
            case Uniform(limit):
                random = np.random.default_rng([seed, zlib.crc32(name.encode())])
                random.random(dtype=np.float32, out=value)
                value -= 0.5
                value *= 2 * limit
            case Filled(parts):
                value.reshape(len(parts), -1)[:] = np.array(parts)[:, None]
            case LogUnigram(band):
                value[:] = np.log(by_band[band] / by_band[band].sum())
    return HostParams(values)
