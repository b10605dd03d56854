"""Where shipped configs and cached data are, in a checkout and in an installed package."""

import os
from pathlib import Path

import platformdirs

_PACKAGE = Path(__file__).resolve().parent
_IN_CHECKOUT = (_PACKAGE.parent / "run.py").exists() and (_PACKAGE.parent / "configs").is_dir()
SHIPPED_CONFIGS = (_PACKAGE.parent if _IN_CHECKOUT else _PACKAGE) / "configs"


def cache_folder() -> Path:
    """For what is built for this machine."""
    return platformdirs.user_cache_path("lstm-lm")


def data_folder() -> Path:
    """For downloads and prepared corpora."""
    if folder := os.environ.get("LSTM_LM_DATA"):
        return Path(folder)
    return _PACKAGE.parent / "data" if _IN_CHECKOUT else cache_folder()
