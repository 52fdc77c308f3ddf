/* Muon's step. Each thread takes whole matrices, since the products of one are too small to share. muon.py has the
   plain version. */

/* Replace x[rows, columns] by about U V' of its singular value decomposition. Returns which buffer holds the result, or
   NULL without memory. `spare` is like x, and `gram` and `factor` are squares of its shorter side. */
static float *orthogonalize(float *x, float *spare, float *gram, float *factor, int64_t rows, int64_t columns,
                            const Muon *m) {
    int is_tall = rows > columns, failed = 0;
    int64_t side = smaller(rows, columns), length = rows * columns / side;
    Strided by_gram = {gram, side, 1}, by_factor = {factor, side, 1};
    for (int iteration = 0; iteration < m->iterations; iteration++) {
        Strided straight = {x, columns, 1}, turned = {x, 1, columns};
        failed |= matmul(&(Product){is_tall ? turned : straight, is_tall ? straight : turned, .c = gram, .rows = side,
                                    .depth = length, .columns = side, .a_is_transposed = is_tall}, 1);
        failed |= matmul(&(Product){by_gram, by_gram, .c = factor, .rows = side, .depth = side, .columns = side}, 1);
        for (int64_t i = 0; i < side * side; i++) factor[i] = m->quintic[1] * gram[i] + m->quintic[2] * factor[i];
        for (int64_t i = 0; i < side; i++) factor[i * side + i] += m->quintic[0];
        failed |= matmul(&(Product){is_tall ? straight : by_factor, is_tall ? by_factor : straight, .c = spare,
                                    .rows = rows, .depth = side, .columns = columns}, 1);
        float *before = x;
        x = spare, spare = before;
    }
    return failed ? NULL : x;
}

static int muon_matrix(MuonMatrix w, const Muon *m) {
    const int64_t size = w.rows * w.columns, side = smaller(w.rows, w.columns);
    const float beta = m->momentum, kept = 1 - m->decay, rate = m->rate * sqrtf((float)(size / side));
    float *x;
    if (posix_memalign((void **)&x, 64, 2 * (size + side * side) * sizeof(float))) return -1;
    for (int64_t i = 0; i < size; i++) {
        w.momentum[i] += (1 - beta) * (w.grad[i] - w.momentum[i]);
        x[i] = w.grad[i] + beta * (w.momentum[i] - w.grad[i]);
    }
    double squares = 0;
    for (int64_t row = 0; row < w.rows; row++) squares += dot(x + row * w.columns, x + row * w.columns, w.columns);
    const float inverse_norm = 1 / larger(1e-7f, (float)sqrt(squares));
    for (int64_t i = 0; i < size; i++) x[i] *= inverse_norm;
    const float *step = orthogonalize(x, x + size, x + 2 * size, x + 2 * size + side * side, w.rows, w.columns, m);
    if (step)
        for (int64_t i = 0; i < size; i++) w.weight[i] = w.weight[i] * kept - rate * step[i];
    free(x);
    return step == NULL;
}

static int muon(const Muon *m, int threads) {
    int failed = 0;
    PRAGMA(omp parallel for schedule(dynamic) num_threads(threads) reduction(| : failed))
    for (int64_t index = 0; index < m->count; index++) failed |= muon_matrix(m->matrices[index], m);
    return failed;
}
