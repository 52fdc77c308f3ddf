"""Configuration. Dataclasses define the options, which users set by flags, config files or Hydra overrides."""

from lmkit.config.fields import option
from lmkit.config.schema import Config

__all__ = ["Config", "option"]
