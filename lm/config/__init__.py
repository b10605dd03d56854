"""The typed settings, and how they are read from files and flags. Nothing here imports TensorFlow."""

from lm.config.settings import Config

__all__ = ["Config"]
