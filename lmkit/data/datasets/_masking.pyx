"""Choosing and corrupting the masked tokens of one sample."""

cimport cython
from libc.math cimport M_PI, cos, llround, log, sqrt
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.stdlib cimport free, malloc

cdef struct Unit:
    int64_t start, end
    int64_t order  # entry i holds the index of the unit that comes i-th in the shuffled order
    bint chosen


cdef inline double uniform(uint64_t* state) noexcept nogil:
    """Advance a SplitMix64 generator, and return its next number in [0, 1)."""
    state[0] += 0x9E3779B97F4A7C15ULL
    cdef uint64_t bits = state[0]
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ULL
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBULL
    return ((bits ^ (bits >> 31)) >> 11) * (1.0 / 9007199254740992.0)


@cython.final
cdef class RowMasker:
    """Masks one sample at a time. It chooses units: single tokens, or whole words for whole-word masking."""

    cdef int64_t mask_id, span, max_ngram
    cdef double mask_prob, keep_prob, random_prob, span_stdev
    cdef const double[::1] cumulative_weights

    def __init__(self, mask_id, mask_prob, keep_prob, random_prob, span, span_stdev, max_ngram, cumulative_weights):
        self.mask_id, self.span, self.span_stdev, self.max_ngram = mask_id, span, span_stdev, max_ngram
        self.mask_prob, self.keep_prob, self.random_prob = mask_prob, keep_prob, random_prob
        self.cumulative_weights = cumulative_weights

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

    cdef int64_t ngram_length(self, uint64_t* state) noexcept nogil:
        """Draw a length n from 1 to `max_ngram`, with a probability in proportion to 1 / n."""
        cdef int64_t n
        cdef double point = 0
        for n in range(1, self.max_ngram + 1):
            point += 1.0 / n
        point *= uniform(state)
        for n in range(1, self.max_ngram):
            point -= 1.0 / n
            if point < 0:
                return n
        return self.max_ngram

    cdef void choose_spans(self, Unit* units, int64_t count, uint64_t* state, bint at_least_one) noexcept nogil:
        cdef int64_t starts = <int64_t>(self.mask_prob * count / self.span + uniform(state))  # rounded at random
        cdef int64_t unit, covered = 0
        starts = max(starts, <int64_t>at_least_one)
        for unit in range(count):
            if unit and units[unit].start != units[unit - 1].end:  # a protected token ends a span
                covered = 0
            if uniform(state) * (count - unit) < starts:  # selection sampling, which picks exactly `starts` units
                starts -= 1
                covered = max(covered, self.span_length(state), <int64_t>at_least_one)
            units[unit].chosen = covered > 0
            covered -= covered > 0

    cdef void choose_ngrams(self, Unit* units, int64_t count, uint64_t* state, bint at_least_one) noexcept nogil:
        """Choose n-grams at random starts, until `mask_prob` of the tokens are chosen, without exceeding that."""
        cdef int64_t turn, other, unit, tokens = 0, left
        for unit in range(count):
            tokens += units[unit].end - units[unit].start
        left = max(<int64_t>(self.mask_prob * tokens + uniform(state)), <int64_t>at_least_one)
        for turn in range(count):
            if left <= 0:
                return
            other = turn + <int64_t>(uniform(state) * (count - turn))
            units[turn].order, units[other].order = units[other].order, units[turn].order
            for unit in range(units[turn].order, min(units[turn].order + self.ngram_length(state), count)):
                if units[unit].chosen or (unit > units[turn].order and units[unit].start != units[unit - 1].end):
                    break
                if units[unit].end - units[unit].start > left and not at_least_one:
                    break
                units[unit].chosen, at_least_one = True, False
                left -= units[unit].end - units[unit].start

    def mask(
        self, int64_t[::1] tokens, int64_t[::1] targets, const uint8_t[::1] eligible, const uint8_t[::1] continues,
        uint64_t key, bint at_least_one
    ):
        """Corrupt `tokens` in place, and copy the original ids of the chosen positions into `targets`.

        All arrays are [length]. `eligible` is 1 where a token may be chosen, and `continues` is 1 where a token is
        in the same word as the token before it. `key` seeds the random numbers.
        """
        cdef int64_t length = tokens.shape[0], at, unit, count = 0
        cdef double fate = 0
        if targets.shape[0] != length or eligible.shape[0] != length or continues.shape[0] != length:
            raise ValueError("the tokens and their marks must have one length")
        cdef Unit* units = <Unit*>malloc((length + 1) * sizeof(Unit))
        if units == NULL:
            raise MemoryError()
        for at in range(length):
            if eligible[at] and continues[at] and count and units[count - 1].end == at:
                units[count - 1].end += 1
            elif eligible[at]:
                units[count] = Unit(at, at + 1, count, False)
                count += 1
        if self.max_ngram:
            self.choose_ngrams(units, count, &key, at_least_one)
        else:
            self.choose_spans(units, count, &key, at_least_one)
        for unit in range(count):
            for at in range(units[unit].start, units[unit].end if units[unit].chosen else 0):
                # Whether to mask, keep or replace is drawn once a word in fairseq, and once a token in Megatron.
                if at == units[unit].start or self.max_ngram:
                    fate = uniform(&key)
                targets[at] = tokens[at]
                if fate >= self.keep_prob:
                    tokens[at] = self.random_token(&key) if fate < self.keep_prob + self.random_prob else self.mask_id
        free(units)
