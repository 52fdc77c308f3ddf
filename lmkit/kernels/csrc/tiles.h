/* Products and copies of tiles that lie in the cache: the inner loops of attention and of the matrix product. */

/* A tile has up to STRIP rows of up to VECTORS vectors. Its sums fill 12 of 16 registers, or 24 of AVX-512's 32. */
enum { STRIP = 6, VECTORS = LANES == 16 ? 4 : 2, PANEL = VECTORS * LANES };

/* The right factor of a product. Its row k starts at `at + k * row_step`, and has a vector every `vector_step`. */
typedef struct {
    const float *at;
    int64_t row_step, vector_step;
} Vectors;

/* Where a tile of sums goes, and what the sums start from. `start` is NULL for zeros. */
typedef struct {
    float *at;
    int64_t step;
    const float *start;
    int64_t start_step;
} Sums;

INLINE void multiply_fixed(Sums c, Strided a, Vectors b, int rows, int vectors, int64_t depth) {
    vec sums[STRIP][VECTORS], b_row[VECTORS];
    UNROLLED(i, rows) UNROLLED(j, vectors) sums[i][j] = c.start ? load(c.start + i * c.start_step + j * LANES) : splat(0);
    PRAGMA(GCC unroll 2)
    for (int64_t k = 0; k < depth; k++, a.at += a.column_step, b.at += b.row_step) {
        UNROLLED(j, vectors) b_row[j] = load(b.at + j * b.vector_step);
        UNROLLED(i, rows) UNROLLED(j, vectors) sums[i][j] += a.at[i * a.row_step] * b_row[j];
    }
    UNROLLED(i, rows) UNROLLED(j, vectors) store(c.at + i * c.step + j * LANES, sums[i][j]);
}

/* The two functions below make both sizes constants, so that the sums stay in registers. */
INLINE void multiply_rows(Sums c, Strided a, Vectors b, int64_t rows, int vectors, int64_t depth) {
    switch (rows) {
        case 1: multiply_fixed(c, a, b, 1, vectors, depth); break;
        case 2: multiply_fixed(c, a, b, 2, vectors, depth); break;
        case 3: multiply_fixed(c, a, b, 3, vectors, depth); break;
        case 4: multiply_fixed(c, a, b, 4, vectors, depth); break;
        case 5: multiply_fixed(c, a, b, 5, vectors, depth); break;
        default: multiply_fixed(c, a, b, STRIP, vectors, depth);
    }
}

/* Compute one tile: at most STRIP of the `rows`, and at most PANEL of the `columns`, rounded up to whole vectors. */
INLINE void multiply_tile(Sums c, Strided a, Vectors b, int64_t rows, int64_t columns, int64_t depth) {
    if (columns > PANEL - LANES) multiply_rows(c, a, b, rows, VECTORS, depth);
    else if (VECTORS > 3 && columns > 2 * LANES) multiply_rows(c, a, b, rows, VECTORS - 1, depth);
    else if (VECTORS > 2 && columns > LANES) multiply_rows(c, a, b, rows, 2, depth);
    else multiply_rows(c, a, b, rows, 1, depth);
}

/* c[rows, columns] = a[rows, depth] b[depth, columns], or += with `add`. Columns are rounded up to whole vectors. */
static void multiply(float *c, int64_t c_step, Strided a, Vectors b, int64_t rows, int64_t columns, int64_t depth,
                     int add) {
    for (int64_t j = 0; j < columns; j += PANEL, b.at += VECTORS * b.vector_step) {
        for (int64_t i = 0; i < rows; i += STRIP) {
            float *tile = c + i * c_step + j;
            Strided strip = {a.at + i * a.row_step, a.row_step, a.column_step};
            multiply_tile((Sums){tile, c_step, add ? tile : NULL, c_step}, strip, b, rows - i, columns - j, depth);
        }
    }
}

/* Copy rows of `dim` floats; with `pad` they are filled with zeros up to `to_step`. */
INLINE void copy_rows(float *to, int64_t to_step, const float *from, int64_t from_step, int64_t rows,
                      int64_t dim, int pad) {
    for (int64_t i = 0; i < rows; i++, to += to_step, from += from_step) {
        for (int64_t d = 0; d < dim; d += LANES) store_some(to + d, dim - d, load_some(from + d, dim - d, 0));
        for (int64_t d = dim; pad && d < to_step; d++) to[d] = 0;
    }
}

/* Transpose a square of vectors. Each round interleaves the upper half of the rows with the lower half. */
INLINE void transpose_square(vec square[LANES]) {
    PRAGMA(GCC unroll 4)
    for (int round = 1; round < LANES; round *= 2) {
        vec mixed[LANES];
        UNROLLED(i, LANES / 2) {
            mixed[2 * i] = SHUFFLE(square[i], square[i + LANES / 2], INTERLEAVED(0));
            mixed[2 * i + 1] = SHUFFLE(square[i], square[i + LANES / 2], INTERLEAVED(LANES / 2));
        }
        UNROLLED(i, LANES) square[i] = mixed[i];
    }
}

/* Write the transpose of from[rows, dim] in the layout of `Vectors`, with zeros in the rest of each last vector. */
static void transpose(float *to, int64_t row_step, int64_t vector_step, const float *from, int64_t from_step,
                      int64_t rows, int64_t dim) {
    for (int64_t first = 0; first < rows; first += LANES, to += vector_step, from += LANES * from_step) {
        int64_t count = smaller(LANES, rows - first), d = 0;
        for (; d + LANES <= dim; d += LANES) {
            vec square[LANES];
            UNROLLED(i, LANES) square[i] = i < count ? load(from + i * from_step + d) : splat(0);
            transpose_square(square);
            UNROLLED(i, LANES) store(to + (d + i) * row_step, square[i]);
        }
        for (; d < dim; d++)
            for (int i = 0; i < LANES; i++) to[d * row_step + i] = i < count ? from[i * from_step + d] : 0;
    }
}
