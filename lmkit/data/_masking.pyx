"""Choosing and corrupting the masked tokens of one sample."""

cimport cython
from libc.math cimport M_PI, cos, llround, log, sqrt
from libc.stdint cimport int64_t, uint8_t, uint64_t


cdef inline double uniform(uint64_t* state) noexcept nogil:
    """The next number in [0, 1) of a SplitMix64 stream."""
    state[0] += 0x9E3779B97F4A7C15ULL
    cdef uint64_t bits = state[0]
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL
    return ((bits ^ (bits >> 31)) >> 11) * (1.0 / 9007199254740992.0)


@cython.final
cdef class RowMasker:
    """Masks units, which are tokens or, by the bits of `joins` (1: with the previous, 2: the next), words."""

    cdef int64_t mask_id, span
    cdef double mask_prob, keep_prob, random_prob, span_stdev
    cdef const uint8_t[::1] joins
    cdef const double[::1] cumulative_weights

    def __init__(self, mask_id, mask_prob, keep_prob, random_prob, span, span_stdev, joins, cumulative_weights):
        self.mask_id, self.span, self.span_stdev = mask_id, span, span_stdev
        self.mask_prob, self.keep_prob, self.random_prob = mask_prob, keep_prob, random_prob
        self.joins, self.cumulative_weights = joins, cumulative_weights

    cdef inline bint joined(self, int64_t before, int64_t token) noexcept nogil:
        # The bit 4 marks a special token, which is always a unit of its own.
        cdef uint8_t left = self.joins[before], right = self.joins[token]
        return ((left & 2) or (right & 1)) and not ((left | right) & 4)

    cdef int64_t random_token(self, uint64_t* state) noexcept nogil:
        cdef int64_t low = 0, high = self.cumulative_weights.shape[0] - 1, middle
        cdef double point = uniform(state) * self.cumulative_weights[high]
        while low < high:
            middle = (low + high) // 2
            if self.cumulative_weights[middle] > point:
                high = middle
            else:
                low = middle + 1
        return low

    cdef int64_t span_length(self, uint64_t* state) noexcept nogil:
        if self.span_stdev == 0:
            return self.span
        cdef double radius = sqrt(-2 * log(1 - uniform(state)))
        return llround(self.span + self.span_stdev * radius * cos(2 * M_PI * uniform(state)))

    def mask(
        self, int64_t[::1] tokens, int64_t[::1] targets, const uint8_t[::1] eligible, uint64_t key, bint at_least_one
    ):
        """Corrupt `tokens` in place, and copy what stood at the chosen positions into `targets`."""
        cdef int64_t length = tokens.shape[0], at, units = 0, starts, covered = 0, token, before = -1
        cdef double fate = 0
        cdef bint chosen = False
        if targets.shape[0] != length or eligible.shape[0] != length:
            raise ValueError("tokens, targets and eligible must have one length")
        for at in range(length):
            token = tokens[at]
            if not 0 <= token < self.joins.shape[0]:
                raise ValueError(f"the id {token} is not in the dictionary")
            units += eligible[at] and (before < 0 or not self.joined(before, token))
            before = token if eligible[at] else -1

        starts = <int64_t>(self.mask_prob * units / self.span + uniform(&key))  # rounded at random
        if at_least_one:
            starts = max(starts, 1)
        before = -1
        for at in range(length):
            token = tokens[at]
            if not eligible[at]:
                before, covered = -1, 0
                continue
            if before < 0 or not self.joined(before, token):
                if uniform(&key) * units < starts:  # selection sampling: exactly `starts` of the units
                    starts -= 1
                    covered = max(covered, self.span_length(&key), <int64_t>at_least_one)
                units -= 1
                chosen = covered > 0
                if chosen:
                    covered -= 1
                    fate = uniform(&key)
            if chosen:
                targets[at] = token
                if fate >= self.keep_prob:
                    tokens[at] = self.random_token(&key) if fate < self.keep_prob + self.random_prob else self.mask_id
            before = token
