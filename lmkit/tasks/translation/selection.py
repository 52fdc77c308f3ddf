"""The policy for pairs that are empty or too long: which are left out, and what the user is told."""

import numpy as np

from lmkit.errors import UserError
from lmkit.messages import notice, warn
from lmkit.tasks.translation.dataset import Pairs


def usable_pairs(
    pairs: Pairs, name: str, limits: tuple[int, int], skips_long: bool, skips_empty: bool
) -> np.ndarray | None:
    """Return the indices of the pairs to use, or None if that is all of them. What is left out or cut is counted.

    Args:
        pairs: All the pairs of a split.
        name: The split's name, for messages.
        limits: The most tokens of a source, and of a target.
        skips_long: Whether to leave out the pairs over a limit. Otherwise they raise a `UserError`.
        skips_empty: Whether to leave out the pairs whose source or target is empty.
    """
    total, cut = len(pairs.sources), pairs.sources.cut
    if len(cut):
        notice(
            f"{name}: --truncate-source cuts {len(cut):,} of {total:,} sources to {limits[0]:,} tokens, which removes "
            f"{cut.sum():,} tokens."
        )
    is_empty, is_long = np.zeros(total, bool), np.zeros(total, bool)
    for side, texts, limit in zip(("source", "target"), pairs, limits, strict=True):
        if texts is None:
            continue
        is_empty |= texts.stored_sizes <= 1
        long = np.flatnonzero(texts.sizes > limit)
        is_long[long] = True
        if not len(long):
            continue
        found = (
            f"{name}: {len(long):,} of {total:,} {side}s ({texts.sizes[long].sum():,} tokens) are longer than the "
            f"{limit:,} of --max-{side}-positions"
        )
        if not skips_long:
            hint = "Add --truncate-source" if side == "source" else "Shorten them"
            raise UserError(
                f"{found}; the first is number {long[0] + 1:,}, with {texts.sizes[long[0]]:,}. {hint}, or leave their "
                "pairs out with --skip-invalid-size-inputs-valid-test."
            )
        warn(f"{found}, so their pairs are left out." + (" --truncate-source keeps them." if side == "source" else ""))
    left_out = is_long
    if skips_empty and is_empty.any():
        warn(
            f"{name}: {is_empty.sum():,} of {total:,} pairs have an empty side, and are left out (--keep-empty-pairs)."
        )
        left_out = is_long | is_empty
    return np.flatnonzero(~left_out) if left_out.any() else None
