"""How long two null GPUs take for a step of four layers, by their clock, against the least possible.

    python tests/gpu/null_gpu.py python -m benchmarks.overlap [--key=value ...]

The durations are made up. What exceeds the least is time in which a GPU waits for the host.
"""

import itertools
import os
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.common import OURS, result_of
from benchmarks.timeline import steps_of
from lm.cli.check import write_text

LAYERS, RNN_MS, REDUCE_MS, STEPS = 4, 40, 20, 40
BACKWARD = 1.5
"""A null GPU's backward call, in forward ones."""


def main():
    if os.environ.get("LSTM_LM_GPUS") != "null":
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as text, tempfile.TemporaryDirectory() as home:
        write_text(Path(text), 267_733)
        timeline = Path(home, "timeline")
        clock = [f"NULL_CUDA_RNN_MS={RNN_MS}", f"NULL_CUDA_REDUCE_MS={REDUCE_MS}"]
        flags = ["--config_file=lstm-wkt103-mixed", "--num_gpus=2", "--global_batch_size=448"]
        flags += [f"--model.layers={[1024] * (LAYERS - 1) + [320]}", f"--data_root={text}"]
        flags += [f"--processed_data_folder={home}/ids", "--benchmark", f"--bench_steps={STEPS}"]
        command = ["env", *clock, f"NULL_CUDA_TIMELINE={timeline}", *OURS, *flags, *sys.argv[1:]]
        result = result_of(*command)
        steps = steps_of(timeline, device=0)[-STEPS // 2 :]
    starts = [step[0].start for step in steps]
    times = [after - before for before, after in itertools.pairwise(starts)]
    least = LAYERS * RNN_MS * (1 + BACKWARD) + REDUCE_MS
    print(f"A step takes {statistics.mean(times):.0f} ms, and at most {max(times):.0f}.")
    print(f"The least possible is {least:.0f}. Data wait: {result['data_wait_share']:.0%}")
    for kind in ("forward", "backward", "all_reduce"):
        own = (call.start - starts[-1] for call in steps[-1] if call.kind == kind)
        print(f"{kind} starts at {', '.join(f'{start:.0f}' for start in own)}")


if __name__ == "__main__":
    main()
