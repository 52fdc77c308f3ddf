"""Filling blocks with whole lines, for the break modes `complete` and `complete_doc`."""

import numpy as np

from libc.stdint cimport int32_t, int64_t, uint8_t


cdef int64_t walk(
    const int32_t[::1] sizes, int64_t block_size, bint documents, const uint8_t[::1] opens, int64_t[:, ::1] bounds
) noexcept nogil:
    """Return the number of blocks, and write the start and end of as many as `bounds` has rows for."""
    cdef int64_t line = 0, start = 0, end, count = 0
    while line < sizes.shape[0]:
        end = start
        while line < sizes.shape[0] and not (documents and sizes[line] == 1):
            if end > start and (opens[line] or end - start + sizes[line] > block_size):
                break
            end += sizes[line]
            line += 1
        if end - start > documents:
            if count < bounds.shape[0]:
                bounds[count, 0], bounds[count, 1] = start, end
            count += 1
        if documents and line < sizes.shape[0] and sizes[line] == 1:
            end += 1
            line += 1
        start = end
    return count


def fill_blocks(const int32_t[::1] sizes, int64_t block_size, bint documents, first_lines=()):
    """Return each block's start and end in the concatenated lines, [blocks, 2], given the lines' `sizes`.

    A line that is longer than a block is a block of its own. With `documents`, a blank line (one token) ends the
    block and is left out. Each line whose index is in `first_lines` starts a new block.
    """
    opens = np.zeros(sizes.shape[0] + 1, np.uint8)
    opens[np.asarray(first_lines, np.int64)] = 1
    bounds = np.empty((walk(sizes, block_size, documents, opens, np.empty((0, 2), np.int64)), 2), np.int64)
    walk(sizes, block_size, documents, opens, bounds)
    return bounds
