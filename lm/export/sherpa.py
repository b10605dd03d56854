"""The ONNX step, wrapped in the two interfaces that sherpa-onnx has for a language model.

Both take the recogniser's token ids. sherpa-onnx passes tensors by position.
"""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from lm.evaluation.segments import segments_at
from lm.export.source import ExportSource, Parity
from lm.inference.onnx_engine import session

OFFLINE = """
offline (int64[N, L] x, int64[N] x_lens) => (float[N] nll) {
    rows = Shape(x_lens)
    column_shape = Concat<axis = 0>(rows, one)
    state_shape = Concat<axis = 0>(rows, state_size)
    zeros = ConstantOfShape(state_shape)
    ends = Expand(eos, column_shape)
    tokens = Gather(ours, x)
    inputs = Concat<axis = 1>(ends, tokens)
    padded = Concat<axis = 1>(tokens, ends)
    ones = Expand(one, column_shape)
    shape = Shape(inputs)
    all_ones = Expand(ones, shape)
    places = CumSum<exclusive = 1>(all_ones, one)
    lengths = Unsqueeze(x_lens, one)
    is_token = Less(places, lengths)
    counts = LessOrEqual(places, lengths)
    targets = Where(is_token, padded, ends)
    last, scores = Scan<
        num_scan_inputs = 2, scan_input_axes = [1, 1], scan_output_axes = [1],
        body = each (float[N, S] state, int32[N] ids, int32[N] target)
            => (float[N, S] new_state, float[N] score) {
            log_probs, new_state = Step(ids, state)
            index = Unsqueeze(target, one)
            picked = GatherElements<axis = 1>(log_probs, index)
            score = Squeeze(picked, one)
        }
    >(zeros, inputs, targets)
    mask = Cast<to = 1>(counts)
    counted = Mul(scores, mask)
    total = ReduceSum<keepdims = 0>(counted, one)
    nll = Neg(total)
}
"""
# The whole state of any model travels in `h`, as that of one layer.
ONLINE = """
online (int64[N, 1] x, float[1, N, S] h, float[1, N, S] c)
    => (float[N, V] scores, float[1, N, S] next_h, float[1, N, S] next_c) {
    column = Gather(ours, x)
    ids = Squeeze(column, one)
    state = Squeeze(h, zero)
    log_probs, new_state = Step(ids, state)
    scores = Gather<axis = 1>(log_probs, ours)
    next_h = Unsqueeze(new_state, zero)
    next_c = Identity(c)
}
"""


def _insert(graph: Any, step: Any) -> None:
    """Put the step's nodes in the place of `Step`."""
    nodes: list[Any] = []
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _insert(attribute.g, step)
        nodes += step.node if node.op_type == "Step" else [node]
    del graph.node[:]
    graph.node.extend(nodes)


def _wrapped(source: ExportSource, text: str) -> Any:
    assert source.recogniser
    step = source.onnx
    graph = onnx.parser.parse_graph(text)
    constants: dict[str, Any] = {
        "zero": np.array([0], np.int64),
        "one": np.array([1], np.int64),
        "state_size": np.array([source.engine.state_size], np.int64),
        "eos": np.array([source.engine.tokenizer.eos], np.int32),
        "ours": source.recogniser.ours,
    }
    used = (name for name in constants if f" {name})" in text or f"({name}," in text)
    graph.initializer.extend(numpy_helper.from_array(constants[name], name) for name in used)
    graph.initializer.extend(step.graph.initializer)
    _insert(graph, step.graph)
    return onnx.helper.make_model(
        graph, opset_imports=step.opset_import, ir_version=step.ir_version
    )


def write_offline(source: ExportSource, path: Path) -> None:
    onnx.save(_wrapped(source, OFFLINE), path)


def write_online(source: ExportSource, path: Path) -> None:
    assert source.recogniser
    model = _wrapped(source, ONLINE)
    facts = {
        "num_layers": 1,
        "hidden_size": source.engine.state_size,
        "sos_id": source.recogniser.start,
    }
    onnx.helper.set_model_props(model, {name: str(value) for name, value in facts.items()})
    onnx.save(model, path)


def _text(source: ExportSource) -> tuple[Any, Any]:
    """`[batch, time]` of the validation text in the recogniser's ids, and what those are to us."""
    assert source.recogniser
    ours = source.recogniser.ours
    theirs = (source.ids.T[..., None] == ours).argmax(-1)
    return theirs, ours[theirs]


def _agreement(expected: Any, found: Any) -> Parity:
    difference = np.asarray(expected, np.float64) - found
    return Parity(float(abs(difference).max()), float(np.exp(difference.mean())))


def check_offline(source: ExportSource, path: Path) -> Parity:
    """Of the mean over each line's tokens, on lines of many lengths."""
    theirs, ours = _text(source)
    lengths = np.linspace(0, theirs.shape[1], len(theirs)).astype(np.int64)
    (nll,) = session(path).run(None, {"x": theirs, "x_lens": lengths})
    eos = source.engine.tokenizer.eos
    ids = np.concatenate([[*row[:n], eos] for row, n in zip(ours, lengths, strict=True)])
    segments = segments_at(len(ids), np.cumsum(lengths + 1))
    totals = np.add.reduceat(source.engine.score(ids, segments).log_probs, segments[:, 0])
    return _agreement(totals / (lengths + 1), -nll / (lengths + 1))


def check_online(source: ExportSource, path: Path) -> Parity:
    assert source.recogniser
    theirs, ours = _text(source)
    model = session(path)

    def step(ids: Any, state: Any) -> tuple[Any, Any]:
        scores, h, _ = model.run(None, {"x": ids[:, None], "h": state[None], "c": state[None]})
        return scores, h[0]

    both = zip(source.engine.unroll(ours), source.engine.unroll(theirs, step=step), strict=True)
    checks = [_agreement(a[2][:, source.recogniser.ours], b[2]) for a, b in both]
    largest, ratios = np.transpose(checks)
    return Parity(float(largest.max()), float(ratios.mean()))
