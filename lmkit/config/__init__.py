"""One dataclass schema, from which flags, config files and Hydra overrides all derive."""

from lmkit.config.fields import option
from lmkit.config.schema import Config

__all__ = ["Config", "option"]
