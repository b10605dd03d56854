"""Train LSTM language models, and use them. TensorFlow is imported only when it is needed."""

from typing import TYPE_CHECKING, Any

from lm.api import load, load_config, train
from lm.config import Config
from lm.errors import UserError

if TYPE_CHECKING:
    from lm.inference.model import LanguageModel, LineScore, TokenScore

__all__ = [
    "Config",
    "LanguageModel",
    "LineScore",
    "TokenScore",
    "UserError",
    "load",
    "load_config",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'lm' has no attribute '{name}'")
    from lm.inference import model

    return getattr(model, name)
