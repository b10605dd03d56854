"""Each regulariser, by where it acts and by the structure of its mask."""

import numpy as np
import pytest

from lm import Config
from lm.model.dropout import Dropout
from lm.model.network import Network, zero_state
from lm.model.spec import model_spec
from lm.util.framework import tf

RATE, TIME, ROWS, UNITS, WORDS = 0.25, 12, 16, 32, 40
IDS = np.random.default_rng(0).integers(WORDS, size=(TIME, ROWS))
KINDS = [
    "word",
    "table",
    "input",
    "hidden",
    "last_hidden",
    "output",
    "weight",
    "input_weight",
    "candidate",
]


def masks(training=True, key=5, rows=range(ROWS), **rates):
    """All weights and all layers' outputs are ones, so what reaches each place is its mask."""
    config = Config(model={"embedding_size": UNITS, "layers": [UNITS] * 3}, dropout=rates)
    spec, seen = model_spec(config.model, WORDS), {}

    def recurrence(layer, p, x, state, masks):
        seen.update({f"{layer.name}/{name}": value for name, value in p.items()})
        seen[f"into {layer.name}"] = x
        if masks.candidate is not None:
            seen[f"{layer.name}/candidate"] = masks.candidate
        return tf.ones_like(x), state

    params = {name: tf.ones(param.shape) for name, param in spec.params.items()}
    dropout = Dropout(config.dropout, tf.constant(key, tf.int64), tf.constant(rows, tf.int64))
    arguments = params, tf.constant(IDS[:, : len(rows)]), zero_state(spec, len(rows))
    output = Network(spec, recurrence, tf.float32).forward(*arguments, *[dropout] * training)
    seen["into the softmax"] = output.hidden
    return {place: value.numpy() for place, value in seen.items() if np.any(value.numpy() != 1)}


def structure(mask):
    """What a `[time, rows, units]` mask is the same for."""
    first_use = np.unique(IDS, return_index=True)[1][np.searchsorted(np.unique(IDS), IDS)]
    alike = {
        "time": mask[:1],
        "rows": mask[:, :1],
        "units": mask[..., :1],
        "word": mask.reshape(-1, UNITS)[first_use],
    }
    return {name for name, other in alike.items() if (mask == other).all()}


@pytest.mark.parametrize(
    ("kind", "places", "same_for"),
    [
        ("word", ["into layer_0"], {"word", "units"}),
        ("table", ["into layer_0"], {"word"}),
        ("input", ["into layer_0"], {"time"}),
        ("hidden", ["into layer_1", "into layer_2"], {"time"}),
        ("last_hidden", ["into layer_2"], {"time"}),
        ("output", ["into the softmax"], {"time"}),
        ("candidate", [f"layer_{i}/candidate" for i in range(3)], set()),
        ("weight", [f"layer_{i}/recurrent" for i in range(3)], None),
        ("input_weight", [f"layer_{i}/kernel" for i in range(3)], None),
    ],
)
def test_each_dropout_acts_in_its_place_with_its_structure(kind, places, same_for):
    found = masks(**{kind: RATE})
    assert list(found) == places
    assert len({mask.tobytes() for mask in found.values()}) == len(places)
    for mask in found.values():
        assert np.unique(mask) == pytest.approx([0, 1 / (1 - RATE)])
        assert (mask == 0).mean() == pytest.approx(RATE, abs=0.15 if kind == "word" else 0.05)
        if same_for is None:
            assert np.linalg.matrix_rank(mask) == UNITS
        else:
            assert structure(mask) == same_for


def test_none_acts_outside_training():
    assert masks(training=False, **dict.fromkeys(KINDS, RATE)) == {}


def test_masks_follow_the_key_and_the_global_row():
    def draw(**arguments):
        return masks(output=RATE, locked=False, **arguments)["into the softmax"]

    mask = draw()
    assert structure(mask) == set()
    assert np.array_equal(mask[:, 2:4], draw(rows=[2, 3]))
    for other in (draw(key=6), draw(rows=range(1, ROWS + 1)), mask[::-1]):
        assert abs(np.corrcoef(mask.ravel(), other.ravel())[0, 1]) < 0.05
