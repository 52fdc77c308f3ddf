"""A plugin: DUAL's spoken question answering on discrete speech units (Lin et al., 2022)."""

from . import criterion, task

__all__ = ["criterion", "task"]
