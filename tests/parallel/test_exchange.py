"""The sums over replicas, by their graph. tests/gpu has their timeline."""

import re
from collections import defaultdict

import numpy as np
import pytest

from lm.data.corpus.prepare import prepare
from lm.parallel.start import start
from lm.training.learner import Learner
from lm.training.step import Exchange
from tests import support
from tests.graphs import walk

SETTINGS = {"model.layers": [24, 12, 20], "num_gpus": 2, "model.softmax": "sampled"}
SETTINGS |= {"model.spelling_vectors": 8, "iter_size": 2}
UNORDERED_SUM = re.compile("SegmentSum|Scatter(Nd)?(Add|Sub)|ScatterNd$|Bincount")


@pytest.fixture
def learner(text_folder):
    config = support.config(SETTINGS, data_root=text_folder)
    with start(config) as replicas:
        return Learner(config, prepare(config), replicas)


def traced_sums(learner, monkeypatch):
    """The step's graph, and each all-reduce's result on one replica."""
    sums, all_reduce = {}, learner.replicas._all_reduce

    def watched(flat, name):
        sums[name] = result = all_reduce(flat, name)
        return result

    monkeypatch.setattr(learner.replicas, "_all_reduce", watched)
    return support.traced_step(learner), list(sums.values())


def following(graph, tensor, by_control=True):
    """The ops that wait for it, or only those that depend on its value."""
    readers = defaultdict(list)
    for op in graph.get_operations():
        for before in [*(x.op for x in op.inputs), *(op.control_inputs if by_control else ())]:
            readers[before].append(op)
    seen, waiting = set(), list(readers[tensor.op])
    while waiting:
        if (op := waiting.pop()) not in seen:
            seen.add(op)
            waiting += readers[op]
    return seen


@pytest.mark.parametrize("in_turn", [True, False])
def test_a_sum_waits_for_another_only_where_the_backend_needs_it(learner, in_turn, monkeypatch):
    monkeypatch.setattr(learner.replicas, "serial_all_reduces", in_turn)
    graph, sums = traced_sums(learner, monkeypatch)
    waiting = [sum(x.op in following(graph, each) for x in sums) for each in sums]
    assert waiting == ([3, 2, 1, 0] if in_turn else [0, 0, 0, 0])


def test_no_sum_of_unfixed_order_follows_an_all_reduce(learner, monkeypatch):
    graph, sums = traced_sums(learner, monkeypatch)
    after = set().union(*(following(graph, each, by_control=False) for each in sums))

    def types(ops):
        return " ".join(op.type for op, _ in walk(graph, ops=ops))

    assert "Sqrt" in types(after) and not UNORDERED_SUM.search(types(after))
    assert UNORDERED_SUM.search(types(set(graph.get_operations()) - after))


@pytest.mark.slow
def test_the_groups_give_what_one_all_reduce_gives(learner, monkeypatch):
    in_groups = support.take_steps(learner, range(5), 0.02).variables[1].to_host()
    monkeypatch.setattr(Exchange, "boundary", lambda _, weights, x: (weights, x))
    plain = Learner(learner.config, learner.corpus, learner.replicas)
    assert len(traced_sums(plain, monkeypatch)[1]) == 1
    as_one = support.take_steps(plain, range(5), 0.02).variables[1].to_host()
    np.testing.assert_equal(in_groups, as_one)
    assert in_groups["spelling"].any()
