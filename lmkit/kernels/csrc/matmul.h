/* The matrix product. A block of b is laid out in panels that stay in the second cache, and a strip of a, in the
   first, passes over it. Each sum is taken in order, so no result depends on the threads or on the other rows. */

enum { DEPTH = 256, COLUMNS = 384, BAND = 8 * STRIP, LINE = 16 /* floats in a cache line */ };

/* Few rows by a layer's weight, as in beam search, would wait for the weight to come from memory. If a block of a has at
   most FEW floats, the weight is taken NARROW columns at a time, and the second cache has room to fetch the next ones. */
enum { FEW = 1 << 16, NARROW = 64 };

/* Repack b[depth, columns] as [panels, depth, PANEL]. */
static void pack_panels(float *to, Strided b, int64_t depth, int64_t columns) {
    if (b.column_step != 1) {
        for (int64_t j = 0; j < columns; j += PANEL)
            transpose(to + j * depth, PANEL, LANES, b.at + j * b.column_step, b.column_step, smaller(PANEL, columns - j), depth);
        return;
    }
    for (int64_t k = 0; k < depth; k++) {
        const float *row = b.at + k * b.row_step;
        for (int64_t j = 0; j < columns; j += LINE) __builtin_prefetch(row + 8 * b.row_step + j);
        for (int64_t j = 0; j < columns; j += LANES)
            store(to + (j / PANEL * depth + k) * PANEL + j % PANEL, load_some(row + j, columns - j, 0));
    }
}

/* Copy up to BAND rows of a transposed a to [strips, depth, STRIP], since its columns lie far apart, where they would
   evict one another. If `row_sums` is not NULL, it receives the sum of each row, or with `add` that is added to it. */
static void pack_band(float *band, Strided a, int64_t rows, int64_t depth, float *row_sums, int add) {
    const int64_t whole = rows / STRIP * STRIP;
    float sums[BAND] = {0};
    for (int64_t k = 0; k < depth; k++) {
        const float *column = a.at + k * a.column_step;
        float *to = band + k * STRIP;
        for (int64_t i = 0; i < whole; i += STRIP) memcpy(to + i * depth, column + i, STRIP * sizeof(float));
        for (int64_t i = whole; i < rows; i++) to[whole * depth + i - whole] = column[i];
        for (int64_t i = 0; row_sums && i < rows; i++) sums[i] += column[i];
    }
    for (int64_t i = 0; row_sums && i < rows; i++) row_sums[i] = add ? row_sums[i] + sums[i] : sums[i];
}

/* Ask for `runs` runs of `length` floats to be brought into the second cache. A prefetch cannot fault. */
INLINE void prefetch(const float *at, int64_t step, int64_t runs, int64_t length) {
    for (int64_t run = 0; run < runs; run++, at += step)
        for (int64_t i = 0; i < length; i += LINE) __builtin_prefetch(at + i, 0, 2);
}

/* A strip's share of the next block of a transposed b: for each panel, `count` columns that lie `step` apart. */
typedef struct {
    const float *at;
    int64_t step, count;
} Ahead;

/* Compute one strip of the result. */
static void strip_by_panels(Sums c, Strided a, const float *panels, int64_t rows, int64_t columns, int64_t depth,
                            Ahead ahead) {
    for (int64_t j = 0; j < columns; j += PANEL) {
        prefetch(ahead.at + j * ahead.step, ahead.step, ahead.count, depth);
        int64_t width = smaller(PANEL, columns - j);
        Sums tile = {c.at + j, c.step, c.start ? c.start + j : NULL, c.start_step};
        if (c.start == c.at) prefetch(c.at + (j + PANEL < columns ? j + PANEL : STRIP * c.step), c.step, STRIP, PANEL);
        float edge[STRIP * PANEL]; /* takes the place of a tile that ends inside a vector */
        if (width % LANES) {
            if (tile.start) copy_rows(edge, PANEL, tile.start, tile.start_step, rows, width, 1);
            tile = (Sums){edge, PANEL, tile.start ? edge : NULL, PANEL};
        }
        multiply_tile(tile, a, (Vectors){panels + j * depth, PANEL, LANES}, rows, width, depth);
        if (width % LANES) copy_rows(c.at + j, c.step, edge, PANEL, rows, width, 0);
    }
}

INLINE int has_few_rows(const Product *p) { return p->rows * smaller(p->depth, DEPTH) <= FEW && p->b.column_step != 1; }

/* Compute the rows `top` to `bottom` of a block of the result's columns. */
static void product_block(const Product *p, float *panels, int64_t top, int64_t bottom, int64_t left, int64_t columns) {
    float *band = panels + DEPTH * COLUMNS;
    int64_t even = (p->depth - 1) / ((p->depth - 1) / DEPTH + 1) + 1;
    for (int64_t k = 0; k < p->depth; k += even) {
        int64_t depth = smaller(even, p->depth - k);
        int adds = p->add || k;
        Strided b = {p->b.at + k * p->b.row_step + left * p->b.column_step, p->b.row_step, p->b.column_step};
        pack_panels(panels, b, depth, columns);
        const float *next_b = k + depth < p->depth ? b.at + depth : b.at - k + columns * b.column_step;
        int64_t per_strip = has_few_rows(p) ? (PANEL * STRIP - 1) / (bottom - top) + 1 : 0;
        for (int64_t i = top; i < bottom; i += STRIP) {
            Strided a = {p->a.at + i * p->a.row_step + k * p->a.column_step, p->a.row_step, p->a.column_step};
            if (p->a_is_transposed) {
                int64_t within = (i - top) % BAND, share = DEPTH / (BAND / STRIP);
                float *row_sums = p->row_sums && left == 0 ? p->row_sums + i : NULL;
                if (within == 0) pack_band(band, a, smaller(BAND, bottom - i), depth, row_sums, adds);
                /* Each strip fetches its share of the next band, which after the last one is in the next block. */
                int is_last = i - within + BAND >= bottom;
                const float *next = is_last ? a.at - (i - top) + depth * a.column_step : a.at - within + BAND;
                prefetch(next + within / STRIP * share * a.column_step, a.column_step, share, BAND);
                a = (Strided){band + within * depth, 1, STRIP};
            } else {
                prefetch(a.at + STRIP * a.row_step, a.row_step, STRIP, depth);
            }
            float *c = p->c + i * p->columns + left;
            Sums sums = {c, p->columns, adds ? c : p->bias ? p->bias + left : NULL, adds ? p->columns : 0};
            int64_t fetched = smaller((i - top) / STRIP * per_strip, PANEL);
            Ahead ahead = {next_b + fetched * b.column_step, b.column_step, smaller(per_strip, PANEL - fetched)};
            strip_by_panels(sums, a, panels, smaller(STRIP, bottom - i), columns, depth, ahead);
        }
    }
}

static int matmul(const Product *p, int threads) {
    if (p->rows * p->columns * p->depth < 1 << 20) threads = 1;
    /* Give each thread the same number of equal blocks, unless they would be too thin to repay their packing. */
    int64_t across = (p->columns - 1) / COLUMNS + 1, down = 1;
    if (p->rows < p->columns || (across >= 2 * threads && p->rows < 128 * threads)) across = round_up(across, threads);
    while (across * down % threads) down++;
    int64_t panels = (p->columns - 1) / PANEL + 1, rows = round_up((p->rows - 1) / down + 1, STRIP);
    int64_t at_once = has_few_rows(p) ? NARROW : COLUMNS;
    int failed = 0;
    PRAGMA(omp parallel num_threads(threads) reduction(| : failed))
    {
        float *buffer = NULL;
        failed = posix_memalign((void **)&buffer, 64, DEPTH * (COLUMNS + BAND) * sizeof(float));
        PRAGMA(omp for schedule(dynamic) nowait)
        for (int64_t job = 0; job < across * down; job++) {
            int64_t top = job % down * rows, block = job / down;
            int64_t left = block * panels / across * PANEL;
            int64_t right = smaller((block + 1) * panels / across * PANEL, p->columns);
            for (; !failed && top < p->rows && left < right; left += at_once)
                product_block(p, buffer, top, smaller(top + rows, p->rows), left, smaller(at_once, right - left));
        }
        free(buffer);
    }
    return failed;
}
