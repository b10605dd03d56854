"""Many tensors as one, so that they reach a device in one copy."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm.framework import tf
from lm.tensors import Tensor, map_leaves


class Packed(NamedTuple):
    words: Tensor
    """The float32 tensors, and the bits of the unsigned and int64 ones as uint32. It is float32, for
    which a GPU has every kernel."""
    header: Tensor
    """int32: each tensor's offset, size and shape, and then the values of the int32 ones. It stays
    on the host, which is where a GPU's ops read int32."""


def _leaves(nest: Any) -> list[Any]:
    return [x for x in tf.nest.flatten(nest) if x is not None]


def pack(nest: Any) -> Packed:
    """In the tf.data pipeline. Integers must fit in 32 bits, and come back as int64."""
    words: list[Tensor] = []
    on_the_host: list[Tensor] = []
    header = []
    offsets = {True: 0, False: 0}
    for x in _leaves(nest):
        flat, stays = tf.reshape(x, [-1]), x.dtype == tf.int32
        if stays:
            on_the_host.append(flat)
        elif x.dtype == tf.float32:
            words.append(flat)
        else:
            words.append(tf.bitcast(tf.cast(flat, tf.uint32), tf.float32))
        header += [tf.stack([offsets[stays], tf.size(x)]), tf.shape(x)]
        offsets[stays] += tf.size(x)
    return Packed(tf.concat(words, 0), tf.concat(header + on_the_host, 0))


def unpack(packed: Packed, specs: Any) -> Any:
    """On the current device. `specs` is the nest that was packed, with a `TensorSpec` for each tensor."""
    sizes = [size for x in _leaves(specs) for size in (1, 1, x.shape.rank)]
    *described, on_the_host = tf.split(packed.header, [*sizes, -1])
    header = iter(described)
    integers = tf.cast(tf.bitcast(packed.words, tf.uint32), tf.int64)
    others = {tf.float32: packed.words, tf.int32: on_the_host}

    def leaf(spec: tf.TensorSpec) -> Tensor:
        offset, size, shape = next(header), next(header), next(header)
        flat = tf.slice(others.get(spec.dtype, integers), offset, size)
        return tf.ensure_shape(tf.reshape(flat, shape), spec.shape)

    return map_leaves(leaf, specs)


def copy_together(arrays: Sequence[NDArray[Any]]) -> list[Tensor]:
    """NumPy's integers, as int64 tensors on the current device. Those whose sizes are multiples of 8
    stay in the memory of the copy."""
    flat = tf.constant(np.concatenate([x.ravel() for x in arrays], dtype=np.int64))
    starts = np.cumsum([0] + [x.size for x in arrays]).tolist()
    return [
        tf.reshape(tf.slice(flat, [start], [x.size]), x.shape)
        for start, x in zip(starts, arrays, strict=False)
    ]
