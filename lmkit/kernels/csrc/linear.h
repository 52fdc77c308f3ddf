/* A linear layer on a few rows, as in generation. Its time is that of reading the weights, which it does once. */

enum { OUTPUTS = 4, INPUT_ROWS = 3 }; /* 12 sums in registers */

INLINE void linear_block(const float *x, const float *const *weights, float sums[INPUT_ROWS][OUTPUTS], int rows,
                         int64_t depth) {
    vec totals[INPUT_ROWS][OUTPUTS] = {0};
    int64_t k = 0;
    for (; k + LANES <= depth; k += LANES) {
        PRAGMA(GCC unroll 4)
        for (int j = 0; j < OUTPUTS; j++) {
            __builtin_prefetch(weights[j] + k + OUTPUTS * depth); /* the next block; a prefetch cannot fault */
            vec w = load(weights[j] + k);
            PRAGMA(GCC unroll 3)
            for (int i = 0; i < rows; i++) totals[i][j] += w * load(x + i * depth + k);
        }
    }
    for (int i = 0; i < rows; i++) {
        for (int j = 0; j < OUTPUTS; j++) {
            sums[i][j] = sum_of(totals[i][j]);
            for (int64_t rest = k; rest < depth; rest++) sums[i][j] += weights[j][rest] * x[i * depth + rest];
        }
    }
}

static void linear(const float *x, const float *weight, const float *bias, float *out, int64_t rows, int64_t depth,
                   int64_t width, int threads) {
    PRAGMA(omp parallel for schedule(static) num_threads(threads) if (depth * width > 65536))
    for (int64_t first = 0; first < width; first += OUTPUTS) {
        const float *weights[OUTPUTS];
        for (int j = 0; j < OUTPUTS; j++) weights[j] = weight + smaller(first + j, width - 1) * depth;
        for (int64_t row = 0; row < rows; row += INPUT_ROWS) {
            float sums[INPUT_ROWS][OUTPUTS];
            int64_t count = smaller(rows - row, INPUT_ROWS);
            switch (count) {
                case 1: linear_block(x + row * depth, weights, sums, 1, depth); break;
                case 2: linear_block(x + row * depth, weights, sums, 2, depth); break;
                default: linear_block(x + row * depth, weights, sums, INPUT_ROWS, depth);
            }
            for (int64_t i = 0; i < count; i++)
                for (int64_t j = 0; j < smaller(OUTPUTS, width - first); j++)
                    out[(row + i) * width + first + j] = sums[i][j] + (bias ? bias[first + j] : 0);
        }
    }
}
