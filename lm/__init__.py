"""Train LSTM language models, and use them. TensorFlow is imported only when it is needed."""

from lm.api import load, load_config, train
from lm.config import Config
from lm.inference.complete import Completion
from lm.trained.classifier import Classifier, Prediction
from lm.trained.language_model import LanguageModel, LineScore, TokenScore
from lm.util.errors import UserError

__all__ = [
    "Classifier",
    "Completion",
    "Config",
    "LanguageModel",
    "LineScore",
    "Prediction",
    "TokenScore",
    "UserError",
    "load",
    "load_config",
    "train",
]
