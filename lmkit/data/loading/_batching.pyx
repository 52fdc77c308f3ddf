"""Cutting a sequence of samples into batches under limits of tokens and of samples."""

import numpy as np

from libc.stdint cimport int64_t


def batch_ends(const int64_t[::1] sizes, int64_t max_tokens, int64_t max_sentences, int64_t multiple):
    """Return the index after each batch's last sample, [batches], given the samples' `sizes`. 0 means no limit.

    A batch takes as many consecutive samples as fit with their padding. If they are more than `multiple`, their number
    is rounded down to a multiple of it. A sample that is longer than `max_tokens` is a batch of its own.
    """
    if multiple < 1:
        raise ValueError("the multiple must be at least 1")
    all_ends = np.empty(sizes.shape[0], np.int64)
    cdef int64_t[::1] ends = all_ends
    cdef int64_t count = 0, start = 0, length, longest
    with nogil:
        while start < sizes.shape[0]:
            length, longest = 1, sizes[start]
            while start + length < sizes.shape[0] and length != max_sentences:
                longest = max(longest, sizes[start + length])
                if max_tokens > 0 and longest * (length + 1) > max_tokens:
                    break
                length += 1
            start += length - length % multiple if length > multiple else length
            ends[count] = start
            count += 1
    return all_ends[:count]
