"""Run a command on this machine's GPUs or, if it has none, on null GPUs.

    python tests/gpu/null_gpu.py COMMAND...

`null.c` is a CUDA driver, runtime, cuBLAS, cuDNN, NCCL and NVML that do no arithmetic. With it
TensorFlow finds GPUs, and runs its real GPU code: placement, kernel look-up, XLA's compiler down to
ptxas, the allocator and the NCCL manager. No value that a kernel should have written means anything.

    LSTM_LM_GPUS         set for the command to `real` or `null`; give `null` to insist on those
    NULL_CUDA_GPUS       devices (2)
    NULL_CUDA_SM         compute capability times ten (80)
    NULL_CUDA_GIB        memory of each (16)
    NULL_CUDA_DRIVER     the driver's CUDA version (12090); below 12050 it refuses PTX 8.5
    NULL_CUDA_COUNTS     a file to which each process adds its counts at exit, as a line of JSON
    NULL_CUDA_TRACE      print each RNN descriptor, and each function that falls to doing nothing

Streams and events follow a clock with made-up durations, which shows who waits for whom:

    NULL_CUDA_RNN_MS     how long a cuDNN forward call takes (0); a backward one takes 1.5 times that
    NULL_CUDA_REDUCE_MS  how long an all-reduce takes (0)
    NULL_CUDA_TIMELINE   a file that gets a line for each of those calls: see benchmarks/timeline.py
"""

import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from filelock import FileLock

SOURCE = Path(__file__).with_name("null.c")
LIBRARIES = [
    *("cuda.so.1", "cudart.so.12", "cublas.so.12", "cublasLt.so.12", "cudnn.so.9", "cufft.so.11"),
    *("cusolver.so.11", "cusparse.so.12", "nccl.so.2", "nvidia-ml.so.1"),
]
# These would time kernels or record graphs, which needs a real device.
XLA_FLAGS = (
    "--xla_gpu_autotune_level=0 --xla_gpu_enable_command_buffer= --xla_gpu_enable_triton_gemm=false"
)


def package(name):
    return Path(importlib.util.find_spec(name).submodule_search_locations[0])


def defaults(tensorflow):
    """Every CUDA function that TensorFlow may call succeeds, unless null.c says otherwise."""
    library = tensorflow / "libtensorflow_framework.so.2"
    table = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True)
    names = {line.split()[-1].partition("@")[0] for line in table.splitlines()}
    lines = ["void null_note(const char *); void *null_handle(void);"]
    for name in sorted(name for name in names if name.startswith(("cu", "__cuda", "nccl", "nvml"))):
        handle = "*first = null_handle();" if "Create" in name else ""
        body = f'static int seen; if (!seen++) null_note("{name}"); {handle} return 0;'
        lines.append(f"__attribute__((weak)) int {name}(void **first) {{ {body} }}")
    return "\n".join(lines)


def build(folder):
    tensorflow = package("tensorflow")
    folder.mkdir(exist_ok=True)
    (folder / "defaults.c").write_text(defaults(tensorflow))
    headers = [f"-I{tensorflow}/include/external/{x}/include" for x in ("cuda_cudart", "cuda_nvcc")]
    compiler = ["gcc", "-w", "-shared", "-fPIC", "-Wl,-Bsymbolic", *headers]
    subprocess.run([*compiler, SOURCE, folder / "defaults.c", "-o", folder / "null.so"], check=True)
    for name in LIBRARIES:
        (folder / f"lib{name}").symlink_to("null.so")


def null_environment():
    recipe = SOURCE.read_bytes() + importlib.metadata.version("tensorflow").encode()
    name = f"lstm-lm-null-gpu-{os.getuid()}-{hashlib.sha256(recipe).hexdigest()[:12]}"
    folder = Path(tempfile.gettempdir(), name)
    with FileLock(f"{folder}.lock"):
        if not (folder / f"lib{LIBRARIES[-1]}").exists():
            build(folder)
    compiler = package("nvidia.cuda_nvcc")
    return {
        "LSTM_LM_GPUS": "null",
        "LD_LIBRARY_PATH": str(folder),
        "PATH": f"{compiler / 'bin'}:{os.environ['PATH']}",
        "XLA_FLAGS": f"--xla_gpu_cuda_data_dir={compiler} {XLA_FLAGS} {os.environ.get('XLA_FLAGS', '')}",
    }


def has_real_gpus():
    if os.environ.get("LSTM_LM_GPUS") == "null" or not shutil.which("nvidia-smi"):
        return False
    return b"GPU 0" in subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout


if __name__ == "__main__":
    # The tests start processes beside their own, so none may take all of a GPU's memory.
    real = {"LSTM_LM_GPUS": "real", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
    os.environ.update(real if has_real_gpus() else null_environment())
    os.execvp(sys.argv[1], sys.argv[1:])
