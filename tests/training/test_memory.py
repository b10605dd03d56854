"""A process can train many runs."""

import gc
import weakref

import pytest

import lm
from lm.inference.checkpoint_engine import NextTokenEngine
from lm.training.learner import Learner
from lm.util.framework import tf
from tests.support import config


@pytest.mark.with_report
def test_a_finished_run_keeps_no_weights(text_folder, tmp_path, monkeypatch):
    graph, decode, handles, others = Learner.graph, NextTokenEngine.decode, [], []

    def noting_the_step(learner, shape):
        handles.extend(x.handle for x in learner.variables[0].by_key.values())
        others.append(weakref.ref(graph(learner, shape).graph))
        return graph(learner, shape)

    def noting_the_reports_weights(engine, *arguments):
        others.extend(map(weakref.ref, engine.params.values()))
        return decode(engine, *arguments)

    monkeypatch.setattr(Learner, "graph", noting_the_step)
    monkeypatch.setattr(NextTokenEngine, "decode", noting_the_reports_weights)
    lm.train(config(data_root=text_folder, logdir=tmp_path, max_steps=1), validate=False)
    lm.load(tmp_path).next_token_probs()
    for _ in range(3):
        gc.collect()
    assert len(others) > 1 and not any(each() is not None for each in others)
    assert {tuple(tf.raw_ops.VariableShape(input=x).numpy()) for x in handles} == {(0,)}
