"""Kill a random Horovod rank again and again; the run must end as an undisturbed one does.

    python -m tests.kill_ranks [KILLS]

Half of the kills come at a random moment, and half while a checkpoint is being written. Each start
costs a TensorFlow import and a compilation, so `make test-slow` runs only two kills.
"""

import random
import sys
import tempfile
import time
from pathlib import Path

from lm.runs.folder import RunFolder
from tests import support


def main(kills):
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as temporary:
        home = Path(temporary)
        settings = support.TINY | {"data_root": str(support.write_corpus(home / "text"))}
        (home / "config.py").write_text(f"import lm\nconfig = lm.Config(**{settings!r})\n")
        flags = [
            f"--config_file={home}/config.py",
            f"--processed_data_folder={home}/ids",
            "--use_horovod",
        ]
        flags += ["--model.softmax=sampled", "--averaging.kind=moving", "--continue_learning=auto"]
        flags += ["--save_checkpoint_steps=3", "--cluster.timeout=120"]

        def job(run, steps):
            words = [*support.RUN, *flags, f"--logdir={run}", f"--max_steps={steps}"]
            return support.started([words] * 2, support.slurm_environments(2))

        run, step = home / "run", 0
        for kill in range(kills):
            with job(run, support.ENDLESS) as ranks:
                support.wait_for(support.has_saved(run, step + 1), ranks)
                time.sleep(rng.uniform(0, 0.3))
                while (
                    kill % 2
                    and ranks[0].poll() is None
                    and not any(run.glob("checkpoints/*.partial"))
                ):
                    pass
                victim = rng.randrange(2)
                ranks[victim].kill()
                support.finish([ranks[1 - victim]], code=70)
            step = max(RunFolder(run).checkpoints.steps())
            torn = ", in the middle of a save" * any(run.glob("checkpoints/*.partial"))
            print(f"Killed rank {victim} after step {step}{torn}", flush=True)
        for folder in (run, home / "plain"):
            with job(folder, step + 30) as ranks:
                support.finish(ranks)
        support.assert_identical(run, home / "plain")
        print(f"After {kills} kills the run is bit-identical to an undisturbed one.")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 20)
