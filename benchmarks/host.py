"""The host's work at full size: batches for 8 x 224 x 96 tokens, and the bytes that they exchange.

python -m benchmarks.host [DATA_ROOT of WikiText-103]
"""

import functools
import statistics
import sys

import lm
from benchmarks.common import seconds
from lm.data.batches import HOST, Loader, feed
from lm.data.corpus.prepare import prepare
from lm.parallel.replicas import Replicas
from lm.training.learner import Learner
from lm.training.reporting import bytes_exchanged
from lm.training.schedule import learning_rate

ROUNDS, STEPS = 5, 1170
"""As many as one table of the pipeline has, so that its start is paid for as in a long run."""
config = lm.load_config("lstm-wkt103-mixed", {"data_root": [*sys.argv[1:], "wikitext-103"][0]})
learner = Learner(config, prepare(config), Replicas([HOST], rank=0, processes=8))
epoch = learner.steps_per_epoch


def controls_at(step):
    return learning_rate(config, step, learner.total_steps, epoch), 0


def touched_sizes(loader):
    """This takes the steps as training does, with all but the copy to a GPU."""
    devices = [HOST] * len(loader.replicas)
    return {x.touched for x in feed(loader, devices, range(STEPS), controls_at)}


loaders = {"all 8 replicas in one process": range(8), "one rank of 8": range(1)}
loaders = {name: Loader(learner.pipeline, local) for name, local in loaders.items()}
sizes = set().union(*map(touched_sizes, loaders.values()))  # This traces, and reads the corpus in.
timers = [functools.partial(touched_sizes, loader) for loader in loaders.values()]
rounds = [list(map(seconds, timers)) for _ in range(ROUNDS)]
for name, times in zip(loaders, zip(*rounds, strict=True), strict=True):
    print(f"For {name}: {statistics.median(times) / STEPS * 1e3:.1f} ms a step")

print(f"Padded numbers of touched words in {STEPS} steps: {sorted(sizes)}")
sent = bytes_exchanged(learner, max(sizes))
dense = 4 * sum(map(learner.spec.size, learner.spec.params))
print(
    f"At most {sent / 1e6:.0f} MB a step, {sent / dense:.0%} of a dense all-reduce's {dense / 1e6:.0f} MB"
)
