"""A training job from start to end: start the replicas, and hand them to a `Trainer`."""

import dataclasses
import functools
import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from lm.config import Config
from lm.config.effects import modes_of
from lm.config.roles import PER_RANK
from lm.config.settings import flatten
from lm.data.corpus.store import Corpus
from lm.parallel import devices, horovod, launch
from lm.parallel.replicas import Replicas
from lm.parallel.start import start
from lm.runs.folder import RunFolder
from lm.runs.mirror import Mirror
from lm.tasks import task_for
from lm.training.learner import Learner
from lm.training.options import REGROUP, Options, Stopper
from lm.training.planning import footprint_of
from lm.training.reporting import Meter, print_summary
from lm.training.resume import ElasticState, resume
from lm.training.schedule import Progress
from lm.training.trainer import Trainer
from lm.util.console import say
from lm.util.errors import OutOfMemory, PeerLost, UserError


def train(config: Config, corpus: Corpus, options: Options, stopper: Stopper) -> dict[str, Any]:
    """Whenever the ranks of an elastic job change, all begin again as on a resume, from the state
    that they kept in memory."""
    elastic = ElasticState()
    while True:
        try:
            result = _train_once(config, corpus, options, stopper, elastic)
            if result["stopped"] != REGROUP:
                return result
        except PeerLost:
            if not launch.is_elastic(config):
                raise
            say("A rank was lost. The others regroup, and go on.")
        if elastic.checkpoint:
            options = dataclasses.replace(options, continue_learning="auto")
        gc.collect()  # The devices' memory is needed again.
        horovod.leave(config)


def _train_once(
    config: Config, corpus: Corpus, options: Options, stopper: Stopper, elastic: ElasticState
) -> dict[str, Any]:
    run = RunFolder(config.logdir)
    with started(config, corpus, options.validates) as replicas, stopper.listening():
        _check_ranks_agree(config, corpus, options, replicas)
        mirror = Mirror(config.mirror, run, replicas.watchdog.heartbeat) if config.mirror else None
        with ExitStack() as stack:
            learner, progress, state = resume(
                run, config, corpus, replicas, options, elastic, mirror, stack
            )
            result = Trainer(run, learner, progress, options, stopper, elastic).fit(state)
        replicas.host_sum(0)  # A launcher ends every rank when the first one exits.
    if mirror and mirror.failure and result["stopped"] != REGROUP:
        raise UserError(mirror.failure)
    return result | {"rank": replicas.rank}


def _check_ranks_agree(
    config: Config, corpus: Corpus, options: Options, replicas: Replicas
) -> None:
    """Ranks that differ would wait for each other for ever, or silently drift apart."""
    values = flatten(config.model_dump(mode="json"))
    own = {k: v for k, v in values.items() if options.mode in modes_of(k) and k not in PER_RANK}
    own |= {"mode": options.mode, "corpus": corpus.fingerprint}
    own["load_model"] = bool(config.load_model)
    chief = replicas.from_chief(lambda: own)
    differing = replicas.host_sum([own.get(name, value) != value for name, value in chief.items()])
    if names := [name for name, count in zip(chief, differing, strict=True) if count]:
        listed = ", ".join(f"{name} (rank 0 has {chief[name]})" for name in names)
        raise UserError(f"The ranks differ in {listed}. Give each the same text and settings.")


@contextmanager
def started(config: Config, corpus: Corpus, validates: bool) -> Iterator[Replicas]:
    """As `start`, with advice that fits this run if the device's memory runs out."""
    replicas = None
    try:
        with start(config) as replicas:
            yield replicas
    except OutOfMemory as error:
        if not replicas:
            raise
        task = task_for(config, corpus, Replicas(["/CPU:0"], processes=replicas.count))
        advice = footprint_of(config, task).advice(devices.capacity(replicas.devices[0]), validates)
        raise OutOfMemory(error.cause, advice) from None


def benchmark(config: Config, corpus: Corpus, steps: int, untimed: int) -> dict[str, Any]:
    """--benchmark: time training steps, and write nothing."""
    with started(config, corpus, validates=False) as replicas:
        learner = Learner(config, corpus, replicas)
        print_summary(learner, "benchmark")
        firsts = learner.first_step_of_each_shape(steps)
        order = sorted(range(steps), key=lambda step: step not in firsts)
        controls_at = functools.partial(learner.controls, Progress())
        meter = Meter(learner)
        for done, step_input in enumerate(learner.feed(order, controls_at)):
            if done == untimed:
                learner.read()
                meter.read()
            meter.count(step_input)
            learner.step(step_input)
            replicas.watchdog.heartbeat()
        metrics = learner.read()
        facts = {"loss": metrics.loss, "grad_norm": metrics.grad_norm}
        facts |= {"steps": steps - untimed, "replicas": replicas.count, "rank": replicas.rank}
        return meter.read() | facts
