"""Building the index of BERT's samples. Each is a run: a series of consecutive sentences of one document."""

import numpy as np

from libc.stdint cimport int32_t, int64_t, uint64_t


cdef inline int64_t draw_target(uint64_t* state, int64_t longest, double short_prob) noexcept nogil:
    """Draw the length that a run aims for: `longest`, or with the probability `short_prob` a random shorter length.

    The generator is Knuth's 64-bit linear congruential one (MMIX), of which only the high bits are used.
    """
    state[0] = state[0] * 6364136223846793005ULL + 1442695040888963407ULL
    cdef double point = (state[0] >> 11) * (1.0 / 9007199254740992.0)
    return 2 + <int64_t>(point / short_prob * (longest - 1)) if point < short_prob else longest


def index_runs(
    const int32_t[::1] sizes, const int64_t[:, :] documents, int overhead, int64_t longest, double short_prob,
    int64_t least, uint64_t key
):
    """Return the runs, [runs, 3], and the number of documents that have too few sentences for a run.

    A row is a run's first sentence, the sentence after its last, and its number of tokens. `overhead` tokens of each
    sentence (its end token) are not counted. A run has at least `least` non-empty sentences, and exceeds `longest`
    tokens only if that many sentences already do. Every sentence of a document that is used is in some run.
    """
    cdef int64_t document, first, end, line, count = 0, unused = 0, capacity = 0
    cdef int64_t length, sentences, target, size, in_previous, before
    for document in range(documents.shape[0]):
        if not 0 <= documents[document, 0] <= documents[document, 1] <= sizes.shape[0]:
            raise ValueError("a document lies outside the sentences")
        capacity += (documents[document, 1] - documents[document, 0] + least - 1) // max(least, 1)
    if not 1 <= least <= 2:
        raise ValueError("a run needs one sentence or two")
    all_runs = np.empty((capacity + 1, 3), np.int64)  # pages that stay untouched take no memory
    cdef int64_t[:, ::1] runs = all_runs
    with nogil:
        for document in range(documents.shape[0]):
            first, end = documents[document, 0], documents[document, 1]
            length = sentences = in_previous = 0
            target = draw_target(&key, longest, short_prob)
            for line in range(first, end):
                size = sizes[line] - overhead
                if size <= 0:
                    continue
                if sentences >= least and (length >= target or length + size > longest):
                    runs[count, 0], runs[count, 1], runs[count, 2] = first, line, length
                    count, first, in_previous = count + 1, line, sentences
                    length = sentences = 0
                    target = draw_target(&key, longest, short_prob)
                length += size
                sentences += 1
            # A document's last sentence is left over, so pair it with the sentence before.
            if 0 < sentences < least and in_previous:
                before = first - 1
                while sizes[before] <= overhead:
                    before -= 1
                first, sentences, length = before, least, length + sizes[before] - overhead
                if in_previous > least:
                    runs[count - 1, 1] = before
                    runs[count - 1, 2] -= sizes[before] - overhead
            if sentences >= least:
                runs[count, 0], runs[count, 1], runs[count, 2] = first, end, length
                count += 1
            else:
                unused += sentences
    return all_runs[:count], unused
