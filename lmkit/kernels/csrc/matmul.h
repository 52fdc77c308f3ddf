/* The matrix product. A block of b is laid out in panels that stay in the second cache, and a strip of a, in the
   first, passes over it. Each sum is taken in order, so no result depends on the threads or on the other rows. */

enum { DEPTH = 256, COLUMNS = 384, BAND = 8 * STRIP };

/* Repack b[depth, columns] as [panels, depth, PANEL]. */
static void pack_panels(float *to, Strided b, int64_t depth, int64_t columns) {
    if (b.column_step != 1) {
        for (int64_t j = 0; j < columns; j += PANEL)
            transpose(to + j * depth, PANEL, b.at + j * b.column_step, b.column_step, smaller(PANEL, columns - j), depth);
        return;
    }
    for (int64_t k = 0; k < depth; k++) {
        const float *row = b.at + k * b.row_step;
        for (int64_t j = 0; j < columns; j += LANES) __builtin_prefetch(row + 4 * b.row_step + j);
        for (int64_t j = 0; j < round_up(columns, PANEL); j += LANES)
            store(to + (j / PANEL * depth + k) * PANEL + j % PANEL, load_some(row + j, columns - j, 0));
    }
}

/* Compute one strip of the result. Without `add`, it starts from `bias`, which may be NULL. */
static void strip_by_panels(float *c, int64_t c_step, Strided a, const float *panels, const float *bias, int64_t rows,
                            int64_t columns, int64_t depth, int add) {
    for (int64_t j = 0; j < columns; j += PANEL) {
        int64_t width = smaller(PANEL, columns - j), step = width < PANEL ? PANEL : c_step;
        float edge[STRIP * PANEL], *to = width < PANEL ? edge : c + j;
        for (int64_t i = 0; i < STRIP; i++) /* the next tile; a prefetch cannot fault */
            for (int64_t n = 0; n < PANEL; n += 16)
                __builtin_prefetch(c + i * c_step + n + (j + PANEL < columns ? j + PANEL : STRIP * c_step), 1);
        if (add ? to == edge : bias != NULL)
            copy_rows(to, step, add ? c + j : bias + j, add ? c_step : 0, rows, width, to == edge);
        multiply_rows(to, step, a, panels + j * depth, PANEL, rows, depth, add || bias);
        if (to == edge) copy_rows(c + j, c_step, edge, PANEL, rows, width, 0);
    }
}

/* Compute the rows `top` to `bottom` of a block of the result's columns. */
static void product_block(const Product *p, float *buffer, int64_t top, int64_t bottom, int64_t left, int64_t columns) {
    float *band = buffer + DEPTH * COLUMNS;
    int64_t even = (p->depth - 1) / ((p->depth - 1) / DEPTH + 1) + 1;
    for (int64_t k = 0; k < p->depth; k += even) {
        int64_t depth = smaller(even, p->depth - k);
        Strided b = {p->b.at + k * p->b.row_step + left * p->b.column_step, p->b.row_step, p->b.column_step};
        pack_panels(buffer, b, depth, columns);
        for (int64_t i = top; i < bottom; i += STRIP) {
            Strided a = {p->a.at + i * p->a.row_step + k * p->a.column_step, p->a.row_step, p->a.column_step};
            if (a.column_step != 1) { /* its columns lie far apart, where they would evict one another */
                int64_t within = (i - top) % BAND;
                if (!within) copy_rows(band, BAND, a.at, a.column_step, depth, smaller(BAND, bottom - i), 0);
                for (int64_t n = within / STRIP; n < depth; n += BAND / STRIP)
                    for (int64_t line = 0; line < BAND; line += 16)
                        __builtin_prefetch(a.at - within + BAND + line + n * a.column_step, 0, 2);
                a = (Strided){band + within, 1, BAND};
            } else {
                for (int64_t n = STRIP; n < 2 * STRIP; n++)
                    for (int64_t line = 0; line < depth; line += 16) __builtin_prefetch(a.at + n * a.row_step + line, 0, 2);
            }
            strip_by_panels(p->c + i * p->columns + left, p->columns, a, buffer, p->bias ? p->bias + left : NULL,
                            smaller(STRIP, bottom - i), columns, depth, p->add || k);
        }
    }
}

static int matmul(const Product *p, int threads) {
    if (p->rows * p->columns * p->depth < 1 << 20) threads = 1;
    /* Give each thread the same number of equal blocks, unless they would be too thin to repay their packing. */
    int64_t across = (p->columns - 1) / COLUMNS + 1, down = 1;
    if (across >= 2 * threads || p->rows < p->columns) across = round_up(across, threads);
    while (across * down % threads) down++;
    int64_t columns = round_up((p->columns - 1) / across + 1, PANEL), rows = round_up((p->rows - 1) / down + 1, STRIP);
    int failed = 0;
    PRAGMA(omp parallel num_threads(threads) reduction(| : failed))
    {
        float *buffer = NULL;
        failed = posix_memalign((void **)&buffer, 64, DEPTH * (COLUMNS + BAND) * sizeof(float));
        PRAGMA(omp for schedule(dynamic) nowait)
        for (int64_t job = 0; job < across * down; job++) {
            int64_t top = job % down * rows, left = job / down * columns;
            if (!failed && top < p->rows && left < p->columns)
                product_block(p, buffer, top, smaller(top + rows, p->rows), left, smaller(columns, p->columns - left));
        }
        free(buffer);
    }
    return failed;
}
