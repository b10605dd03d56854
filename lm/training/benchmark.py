"""--benchmark: time training steps, and write nothing."""

from typing import Any

from lm.config import Config
from lm.data.corpus.store import Corpus
from lm.training import summary
from lm.training.job import started
from lm.training.learner import Learner
from lm.training.meter import Meter
from lm.training.schedule import learning_rate


def benchmark(config: Config, corpus: Corpus, steps: int, untimed: int) -> dict[str, Any]:
    with started(config, corpus, validates=False) as replicas:
        learner = Learner(config, corpus, replicas)
        summary.announce(learner, "benchmark")
        firsts = learner.first_of_each_shape(steps)
        order = sorted(range(steps), key=lambda step: step not in firsts)

        def controls_at(step: int) -> tuple[float, bool]:
            return learning_rate(config, step, learner.total_steps, learner.steps_per_epoch), False

        meter = Meter(learner)
        for done, given in enumerate(learner.feed(order, controls_at)):
            if done == untimed:
                learner.read()
                meter.read()
            meter.count(given)
            learner.step(given)
            replicas.watchdog.beat()
        reading = learner.read()
        facts = {"loss": reading.loss, "grad_norm": reading.grad_norm}
        facts |= {"steps": steps - untimed, "replicas": replicas.count, "rank": replicas.rank}
        return meter.read() | facts
