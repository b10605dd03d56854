"""Start a run folder, with the step that a GPU without cuDNN would take, and its evaluation.

python -m benchmarks.stablehlo.export FOLDER CONFIG [--also=mixed,mixed_bfloat16] [--key=value ...]
"""

import argparse

import numpy as np

from benchmarks.common import config_of
from benchmarks.numpy_batches import BatchBuilder
from benchmarks.stablehlo import bundle
from lm.config.overrides import override
from lm.data.corpus.prepare import prepare
from lm.kernels.plan import plan_for
from lm.model.network import Network, zero_state
from lm.parallel.replicas import Replicas
from lm.runs.folder import RunFolder
from lm.training.learner import Learner
from lm.training.state import Controls
from lm.training.step import TrainStep
from lm.util.framework import exact_float32, tf
from lm.util.tensors import compiled, map_leaves

GPU = "/GPU:0"
"""Only its plan is asked for."""


def _stablehlo(function, *groups):
    """`function(*groups)` returns a list. The program takes the groups' tensors one after another."""
    specs = [[tf.TensorSpec(x.shape, x.dtype) for x in group] for group in groups]
    flat = compiled(lambda *given: function(*tf.nest.pack_sequence_as(specs, given)))
    return flat.experimental_get_compiler_ir(*tf.nest.flatten(specs))(stage="stablehlo")


def step_program(learner, batch):
    """(state, batch, rate and averaging) to the next state."""
    config, variables = learner.config, learner.variables[0]
    step = TrainStep(
        config,
        learner.task,
        plan_for(GPU, config, learner.spec, "train"),
        learner.replicas,
        learner.spelling,
    )

    def pure(state, arrays, controls):
        values, arrays = dict(zip(variables.by_key, state, strict=True)), iter(arrays)
        given = map_leaves(lambda _: next(arrays), batch)
        touched = given.touched
        before = variables.rows.gathered(values, variables.keys, lambda x: tf.gather(x, touched))
        after = step(before, given, Controls(*controls))

        def keep(key, new):
            if key in variables.rows.keys:
                new = tf.tensor_scatter_nd_update(values[key], touched[:, None], new)
            values[key] = new

        map_leaves(keep, variables.keys, after)
        return list(values.values())

    return _stablehlo(pure, variables.by_key.values(), bundle.leaves(batch), np.zeros(2, "f4"))


def model_program(learner):
    """The state to the weights that are evaluated."""
    variables = learner.variables[0]

    def pure(state):
        weights = variables.model(dict(zip(variables.by_key, state, strict=True)))
        return [weights[name] for name in learner.spec.params]

    return _stablehlo(pure, variables.by_key.values())


@exact_float32()
def evaluation_program(learner):
    """(weights, inputs and targets, recurrent state) to the targets' log-probabilities and the state."""
    config, spec = learner.config, learner.spec
    rows = config.eval_batch_size_per_gpu
    rows = (
        min(rows, config.eval.streams)
        if config.eval.carry_state and not config.data.sentences
        else rows
    )
    network = Network(spec, plan_for(GPU, config, spec, "score").recurrence, tf.float32)
    zeros = zero_state(spec, rows)

    def pure(weights, ids, state):
        params, (inputs, targets) = dict(zip(spec.params, weights, strict=True)), ids
        output = network.forward(params, inputs, tf.nest.pack_sequence_as(zeros, state))
        hidden = tf.reshape(output.hidden, [-1, output.hidden.shape[-1]])
        log_probs = spec.log_probs(params, hidden)
        own = tf.gather(log_probs, tf.cast(tf.reshape(targets, [-1]), tf.int32), batch_dims=1)
        return [tf.reshape(own, targets.shape), *tf.nest.flatten(output.state)]

    weights = [tf.TensorSpec(param.shape) for param in spec.params.values()]
    ids = [tf.TensorSpec([bundle.EVALUATION_WINDOW, rows], tf.int64)] * 2
    return _stablehlo(pure, weights, ids, tf.nest.flatten(zeros)), rows


def _first_state(variables):
    """Apart from the weights, which are drawn on the other side, each array starts as one row."""
    described = {}
    for key, variable in variables.by_key.items():
        row = np.asarray(variable[(0,) * (variable.shape.rank - 1)])
        described[key] = {
            "shape": list(variable.shape),
            "dtype": variable.dtype.name,
            "row": row.tolist()
            if row.any() and not key.startswith(("weights/", "average/"))
            else 0,
            "sparse": key in variables.rows.keys,
        }
    return described


def _usual_batches(learner):
    """For each window length, one that is padded no more than any other."""
    steps = range(min(learner.steps_per_epoch, 200))
    builder = BatchBuilder.like(learner.config, learner.corpus, learner.spec.layout)
    found = [bundle.for_the_loop(builder.at(step, [0])[0]) for step in steps]
    found.sort(key=lambda batch: -sum(x.size for x in bundle.leaves(batch)))
    return {batch.microbatches.inputs.shape: batch for batch in found}.values()


def export(folder, config, also=()):
    config = override(config, {"logdir": folder, "use_cudnn": False})
    run, corpus, programs, states = RunFolder(folder), prepare(config), {}, {}
    run.continues(False)
    for dtype in dict.fromkeys([config.dtype, *also]):
        learner = Learner(override(config, {"dtype": dtype}), corpus, Replicas(["/CPU:0"]))
        states[dtype] = _first_state(learner.variables[0])
        for usual in _usual_batches(learner):
            for batch in (usual, bundle.widest(usual, len(corpus.counts))):
                if (name := bundle.step_name(dtype, batch)) not in programs:
                    programs[name] = step_program(learner, batch)
    programs["model"] = model_program(learner)
    programs["evaluation"], programs["evaluation rows"] = evaluation_program(learner)
    with run.locked():
        run.write(config, corpus)
        facts = {"programs": programs, "states": states}
        bundle.write(folder, corpus.ids("train")[: config.data.max_train_tokens], facts)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder")
    parser.add_argument("config")
    parser.add_argument("--also", default="", help="more dtypes than the config's, for the race")
    args, changes = parser.parse_known_args()
    export(args.folder, config_of(args.config, changes), filter(None, args.also.split(",")))


if __name__ == "__main__":
    main()
