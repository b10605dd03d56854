"""Build Horovod 0.28.1 against the installed TensorFlow, cache the wheel, and install it.

`pip install horovod` fails on TensorFlow 2.22. This takes the same source from the package index,
makes the few edits in `adapt`, and builds it. Run it as `make horovod` or `lstm-lm-horovod`.
"""

import argparse
import hashlib
import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path

from lm import places
from lm.util.console import say, warn
from lm.util.errors import EXIT_USER_ERROR, UserError
from lm.util.machine import cpu_instructions, system

VERSION = "0.28.1"
SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"
CUDA = 12
BUILD_REQUIREMENTS = ["setuptools", "wheel", "cloudpickle", "psutil", "pyyaml", "packaging", "cffi"]

# (file, pattern, replacement). Every pattern must match: the source is pinned by its hash.
EDITS = [
    # The file holds only GPU XLA ops, written against an XLA interface that no longer exists.
    ("horovod/tensorflow/xla_mpi_ops.cc", r"(?s)\A.+", ""),
    # TensorFlow no longer exports AsGpuStreamValue; a stream hands out its own handle.
    (
        "horovod/tensorflow/mpi_ops.cc",
        r"stream_executor::gpu::AsGpuStreamValue\(\s*device_context->stream\(\)\)",
        "static_cast<GpuStreamHandle>(device_context->stream()->platform_specific_handle().stream)",
    ),
    ("horovod/tensorflow/mpi_ops.cc", r"(?s)// Forward declaration of AsGpu.*?namespace gpu\n", ""),
    # Its second Gloo context forgets the chosen network interface and uses the host's name, which
    # on many hosts is the loopback address.
    (
        "horovod/common/gloo/gloo_context.cc",
        r"(?s)(::InitializeForProcessSet\(.*?device_attr\.iface = )",
        r"\1global_context.",
    ),
    # That context is never marked as enabled, so it stayed open at a shutdown. In an elastic job, a
    # rank that was waiting on it then did not learn that the others had left to regroup.
    (
        "horovod/common/gloo/gloo_context.cc",
        r"(void GlooContext::Finalize\(\) \{)\s*if \(!enabled_\) \{\s*return;\s*\}",
        r"\1",
    ),
    # CUDA 13's headers need C++17.
    ("horovod/common/ops/cuda/CMakeLists.txt", r"CUDA_STANDARD 11\)", "CUDA_STANDARD 17)"),
    # Without debug information and the unused second copy of Gloo, it builds in half the time.
    ("setup.py", r"'RelWithDebInfo'", "'Release'"),
    ("setup.py", r"\['--config', config\]", "['--config', config, '--target', 'tensorflow']"),
]


def check_tools() -> None:
    compiler = os.environ.get("CXX", "c++")
    for tool, what, package in [
        (compiler, "a C++ compiler", "g++"),
        ("cmake", "CMake", "cmake"),
        ("make", "make", "make"),
    ]:
        if not shutil.which(tool):
            raise UserError(
                f"Building Horovod needs {what}, and `{tool}` is not on PATH. "
                f"Install it (on Debian and Ubuntu: apt-get install {package})."
            )


def find_nccl() -> tuple[Path, Path] | None:
    """NCCL's header folder and library: from HOROVOD_NCCL_HOME, its PyPI wheel or the system."""
    homes = [Path(home) for home in [os.environ.get("HOROVOD_NCCL_HOME")] if home]
    if spec := importlib.util.find_spec("nvidia"):
        homes += [Path(folder, "nccl") for folder in spec.submodule_search_locations or []]
    for home in [*homes, Path("/usr"), Path("/usr/local/cuda")]:
        libraries = [*home.glob("lib*/libnccl.so.2"), *home.glob("lib/*/libnccl.so.2")]
        if libraries and (home / "include/nccl.h").exists():
            return home / "include", libraries[0]
    return None


def cuda_home() -> str:
    """The toolkit's folder, as nvcc reports it: the nvcc on PATH may be a link or a wrapper."""
    steps = subprocess.run(["nvcc", "--dryrun", "-E", "-x", "cu", os.devnull], capture_output=True)
    return str(Path(re.findall(r"_HERE_=(.+)", steps.stderr.decode())[0]).parent)


def toolkit(gpu: str) -> tuple[str, str] | None:
    """The CUDA toolkit's folder and release, if there is one that suits TensorFlow."""
    home = os.environ.get("HOROVOD_CUDA_HOME") or (shutil.which("nvcc") and cuda_home())
    if not home or not (nvcc := shutil.which("nvcc", path=f"{home}/bin")):
        return None
    version = subprocess.check_output([nvcc, "--version"], text=True)
    release = re.findall(r"V(\d+\.[\d.]+)", version)[0]
    if release.startswith(f"{CUDA}."):
        return home, release
    problem = (
        f"{nvcc} is CUDA {release}, and TensorFlow uses CUDA {CUDA}. Put a CUDA {CUDA} toolkit first "
        "on PATH, or name it in HOROVOD_CUDA_HOME."
    )
    if gpu == "yes":
        raise UserError(problem)
    warn(f"{problem} Building without NCCL.")
    return None


def adapt(source: Path) -> None:
    for name, pattern, replacement in EDITS:
        path = source / name
        text, count = re.subn(pattern, replacement, path.read_text(encoding="utf-8"))
        if not count:
            raise RuntimeError(f"{name} has no match for {pattern}")
        path.write_text(text, encoding="utf-8")


def pip(*arguments: str | Path, log: Path, env: dict[str, str] | None = None) -> None:
    command = [sys.executable, "-m", "pip", *map(str, arguments)]
    with log.open("w") as out:
        failed = subprocess.run(command, stdout=out, stderr=out, env=env).returncode
    if failed:
        output = log.read_text(errors="replace")
        errors = re.findall(r"(?m)^.*(?:error:|ERROR|CMake Error).*$", output)
        raise UserError("\n".join([f"`pip {arguments[0]}` failed; see {log}.", *errors[:10]]))


def fetch(work: Path, log: Path) -> Path:
    """Download and unpack the source. pip checks the hash before it runs any of it."""
    requirement = work / "requirements.txt"
    requirement.write_text(f"horovod=={VERSION} --hash=sha256:{SHA256}\n")
    options = ["--no-deps", "--no-binary=horovod", "--no-build-isolation", "--require-hashes"]
    pip("download", *options, "-r", requirement, "-d", work, log=log)
    with tarfile.open(work / f"horovod-{VERSION}.tar.gz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # From Python 3.11.4.
        archive.extractall(work)
    return work / f"horovod-{VERSION}"


def build_environment(
    work: Path, mpi: bool, nccl: tuple[Path, Path] | None, cuda: tuple[str, str] | None
) -> dict[str, str]:
    env = {
        **os.environ,
        "HOROVOD_WITH_TENSORFLOW": "1",
        "HOROVOD_WITHOUT_PYTORCH": "1",
        "HOROVOD_WITHOUT_MXNET": "1",
        "HOROVOD_WITH_GLOO": "1",
        "HOROVOD_WITH_MPI" if mpi else "HOROVOD_WITHOUT_MPI": "1",
        "CMAKE_POLICY_VERSION_MINIMUM": "3.5",  # CMake 4 refuses the bundled Gloo without it.
        "MAKEFLAGS": f"-j{min(os.cpu_count() or 1, 16)}",
    }
    if nccl and cuda:
        headers, library = nccl
        # The PyPI wheel has no unversioned libnccl.so for the linker, and is on no loader path.
        (work / "libnccl.so").symlink_to(library)
        env |= {
            "HOROVOD_CUDA_HOME": cuda[0],
            "HOROVOD_GPU_OPERATIONS": "NCCL",
            "HOROVOD_NCCL_LINK": "SHARED",
            "HOROVOD_NCCL_INCLUDE": str(headers),
            "HOROVOD_NCCL_LIB": str(work),
            "LDFLAGS": f"{env.get('LDFLAGS', '')} -Wl,-rpath,{library.parent}",
        }
    return env


def build_wheel(cache: Path, gpu: str) -> Path:
    """The cached wheel for this system, Python, TensorFlow, MPI, NCCL and CUDA, built if need be."""
    nccl = find_nccl() if gpu != "no" else None
    cuda = toolkit(gpu) if nccl else None
    nccl = nccl if cuda else None
    if gpu == "yes" and not nccl:
        raise UserError(
            "GPU collectives need `nvcc` on PATH and NCCL. Install the CUDA toolkit, and either "
            "the `cuda` extra (which brings NCCL) or set HOROVOD_NCCL_HOME."
        )
    mpi = shutil.which("mpicxx")
    tensorflow = importlib.metadata.version("tensorflow")
    # Its build takes these instructions if this CPU has them.
    machine = system(), sorted(cpu_instructions() & {"avx", "fma", "f16c"})
    recipe = repr(
        (EDITS, tensorflow, sysconfig.get_config_var("SOABI"), mpi, nccl and (nccl, cuda), machine)
    )
    folder = cache / hashlib.sha256(recipe.encode()).hexdigest()[:16]
    if not any(folder.glob("*.whl")):
        check_tools()
        folder.mkdir(parents=True, exist_ok=True)
        log = folder / "build.log"
        parts = ["Gloo", *(["MPI"] if mpi else []), *(["NCCL"] if nccl else [])]
        say(f"Building Horovod {VERSION} with {', '.join(parts)}. This takes minutes; log: {log}")
        pip("install", *BUILD_REQUIREMENTS, log=log)
        with tempfile.TemporaryDirectory(dir=folder) as temporary:
            work = Path(temporary)
            source = fetch(work, log)
            adapt(source)
            env = build_environment(work, bool(mpi), nccl, cuda)
            options = ["-v", "--no-deps", "--no-build-isolation", "-w", str(work)]
            pip("wheel", *options, source, log=log, env=env)
            wheel = next(work.glob("*.whl"))
            wheel.rename(folder / wheel.name)
    return next(folder.glob("*.whl"))


def install(wheel: Path) -> str | None:
    """Why it does not load, if it does not."""
    log = wheel.with_name("install.log")
    pip("install", "--force-reinstall", "--no-deps", wheel, log=log)
    pip("install", wheel, log=log)
    words = [sys.executable, "-c", "import horovod.tensorflow"]
    done = subprocess.run(words, capture_output=True, text=True, errors="replace")
    return (done.stderr.strip() or "it crashes").splitlines()[-1] if done.returncode else None


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="lstm-lm-horovod", description=__doc__)
    parser.add_argument(
        "--gpu",
        choices=["auto", "yes", "no"],
        default="auto",
        help="build the NCCL collectives; auto does when nvcc and NCCL are found",
    )
    parser.add_argument("--cache", type=Path, default=places.cache_folder())
    parser.add_argument("--no-install", action="store_true", help="only print the wheel's path")
    args = parser.parse_args(argv)
    try:
        wheel = build_wheel(args.cache / "horovod", args.gpu)
        if not args.no_install:
            if problem := install(wheel):  # A library that it was built with may have changed.
                say(f"That build does not load ({problem}), so it is made again.")
                wheel.unlink()
                if problem := install(wheel := build_wheel(args.cache / "horovod", args.gpu)):
                    raise UserError(f"Horovod was built, and does not load: {problem}")
            say("Horovod is installed.")
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        return EXIT_USER_ERROR
    print(wheel)
    return 0


if __name__ == "__main__":
    sys.exit(main())
