/* Vectors of LANES floats, in the vector extension of GCC and clang, and the functions that kernels share. */

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef float unaligned_vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED(index, count) PRAGMA(GCC unroll 16) for (int index = 0; index < (count); index++)

/* Pick lanes of two vectors by constant indices. Those of `b` are numbered from LANES on. */
#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (ivec){__VA_ARGS__})
#endif

/* The indices that take lanes from the two vectors in turn, from `lane` on. */
#define TWO_PAIRS(lane) lane, lane + LANES, lane + 1, lane + 1 + LANES
#if LANES == 4
#define INTERLEAVED(lane) TWO_PAIRS(lane)
#elif LANES == 8
#define INTERLEAVED(lane) TWO_PAIRS(lane), TWO_PAIRS(lane + 2)
#else
#define INTERLEAVED(lane) TWO_PAIRS(lane), TWO_PAIRS(lane + 2), TWO_PAIRS(lane + 4), TWO_PAIRS(lane + 6)
#endif

INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t round_up(int64_t n, int64_t step) { return (n + step - 1) / step * step; }

INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec load(const float *from) { return *(const unaligned_vec *)from; }
INLINE void store(float *to, vec v) { *(unaligned_vec *)to = v; }

/* Load a vector at the end of a row, where only `left` floats may remain. */
INLINE vec load_some(const float *from, int64_t left, float fill) {
    if (__builtin_expect(left >= LANES, 1)) return load(from);
    float some[LANES];
    for (int i = 0; i < LANES; i++) some[i] = i < left ? from[i] : fill;
    return load(some);
}

INLINE void store_some(float *to, int64_t left, vec v) {
    if (__builtin_expect(left >= LANES, 1)) {
        store(to, v);
    } else {
        float some[LANES];
        store(some, v);
        for (int i = 0; i < left; i++) to[i] = some[i];
    }
}

INLINE vec only_where(ivec mask, vec v) { return (vec)(mask & (ivec)v); }
INLINE vec choose(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }

INLINE float larger(float a, float b) { return a > b ? a : b; }
INLINE vec larger_lanes(vec a, vec b) { return choose(a > b, a, b); }

/* These two combine the halves of a vector again and again, until every lane has the result. */
INLINE float sum_of(vec v) {
    PRAGMA(GCC unroll 4)
    for (int round = 1; round < LANES; round *= 2) v = SHUFFLE(v, v, INTERLEAVED(0)) + SHUFFLE(v, v, INTERLEAVED(LANES / 2));
    return v[0];
}

INLINE float max_of(vec v) {
    PRAGMA(GCC unroll 4)
    for (int round = 1; round < LANES; round *= 2)
        v = larger_lanes(SHUFFLE(v, v, INTERLEAVED(0)), SHUFFLE(v, v, INTERLEAVED(LANES / 2)));
    return v[0];
}

INLINE float max_of_row(const float *row, int64_t width) {
    vec even = splat(-INFINITY), odd = even; /* two chains, since each comparison waits for the last */
    for (int64_t j = 0; j < width; j += 2 * LANES) {
        vec a = load_some(row + j, width - j, -INFINITY);
        vec b = j + LANES < width ? load_some(row + j + LANES, width - j - LANES, -INFINITY) : a;
        even = larger_lanes(a, even);
        odd = larger_lanes(b, odd);
    }
    return max_of(larger_lanes(odd, even));
}

/* e^x for x up to 88, within 2e-7 relative. It is 0 below -60, which keeps slow denormals out of later
   products. NaN stays NaN. */
INLINE vec exponential(vec x) {
    const float rounder = 12582912.0f; /* 1.5 * 2^23: adding it leaves the nearest integer in the low bits */
    vec shifted = x * 1.44269504f + rounder, whole = shifted - rounder;
    vec r = x - whole * 0.693359375f + whole * 2.12194440e-4f; /* ln 2 in two parts */
    vec series = r * (1.0f / 720) + 1.0f / 120;
    series = series * r + 1.0f / 24;
    series = series * r + 1.0f / 6;
    series = series * r + 0.5f;
    series = series * r + 1.0f;
    series = series * r + 1.0f;
    vec power = (vec)(((uvec)shifted + 127) << 23);
    return only_where(~(x < -60.0f), series * power);
}

/* The hash behind dropout, as in `keep_mask` of dropout.py. The constants are Chris Wellons's lowbias32. */
#define SCRAMBLE(x) (x ^= x >> 16, x *= 0x7FEB352Du, x ^= x >> 15, x *= 0x846CA68Bu, x ^= x >> 16)
#define GOLDEN 0x9E3779B9u

INLINE uint32_t subkey(uint32_t key, uint32_t counter) {
    uint32_t x = key + counter * GOLDEN;
    SCRAMBLE(x);
    return x;
}

/* Return the dropout factors, 0 or 1 / (1 - p), of the row with this key, from `column` on. */
INLINE vec dropout_factors(const Dropout *dropout, uint32_t key, int64_t column) {
    uvec steps;
    for (int i = 0; i < LANES; i++) steps[i] = i * GOLDEN;
    uvec x = steps + (key + (uint32_t)column * GOLDEN);
    SCRAMBLE(x);
    return only_where(x >= dropout->threshold, splat(dropout->scale));
}
