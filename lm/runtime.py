"""TensorFlow, imported quietly and set up for this job. Every module takes `tf` from here."""

import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

__all__ = ["quiet", "tf"]

# oneDNN doubles the rate of large products, and TensorFlow leaves it off on many CPUs.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
_QUIET = os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") == "3"
if _QUIET:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")


@contextmanager
def quiet() -> Iterator[None]:
    """Drop what native code writes to stderr whatever the log level, unless the user set a lower one."""
    sys.stderr.flush()
    stderr = os.dup(2)
    with tempfile.TemporaryFile() as noise:
        os.dup2(noise.fileno() if _QUIET else stderr, 2)
        try:
            yield
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)


with quiet():
    import tensorflow as tf

    tf.config.list_physical_devices()
if _QUIET:
    for _name in ("tensorflow", "absl"):
        logging.getLogger(_name).setLevel(logging.ERROR)
