"""A plugin: DUAL's spoken question answering (Lin et al., 2022).

Audio is turned into units: each frame of a speech encoder's output gets the number of its nearest k-means centroid,
and repeats are merged. A language model then reads the units as its tokens.
"""

from . import cascade, criterion, dual_config, matcher, overlap, task

__all__ = ["cascade", "criterion", "dual_config", "matcher", "overlap", "task"]
