/* Attention over packed sequences: scores, softmax, dropout and values, for TILE queries at a time.

   A job is one key-value head of one sequence. It writes only its own results, in a fixed order, so they do
   not depend on the number of threads. The backward pass recomputes the probabilities. */

enum { TILE = 48 };

typedef struct {
    int64_t sequence, start, length, key_length, shared, kv_head; /* the job */
    int64_t wide, narrow;           /* the row steps of buffers with a column for each key, or each dimension */
    int64_t key_at, value_at;
    float scale;
    float *keys_t, *values_t;                 /* [key_length / LANES, dim, LANES] */
    float *rows, *grad_keys, *grad_values;    /* [key_length, narrow]; `rows` holds the values, or backward the keys */
    float *scores, *grad_scores;              /* [TILE, wide] */
    float *queries, *grad_outs, *tile_result; /* [TILE, narrow] */
} Job;

INLINE uint32_t row_key(const Attention *a, int64_t token, int64_t head) {
    return a->dropout.keys ? subkey(subkey(a->dropout.keys[token], a->dropout.site), (uint32_t)head) : 0;
}

/* Queries `first` and up, and a column for each key that any of them sees. The first `prefix` columns are the
   sequence's first keys, and each later one is the key `skip` further on. */
typedef struct {
    int64_t head, first, count, prefix, skip, keys;
} Tile;

static Tile tile_at(const Attention *a, const Job *job, int64_t head, int64_t first) {
    int64_t count = smaller(TILE, job->length - first), prefix = round_up(job->shared, LANES);
    int64_t from = first > a->window ? (first - a->window) / LANES * LANES : 0;
    int64_t end = smaller(first + count + (a->causal ? 0 : a->window), job->key_length);
    if (from <= prefix) return (Tile){head, first, count, 0, 0, end > job->shared ? end : job->shared};
    return (Tile){head, first, count, prefix, from - prefix, end - from + prefix};
}

INLINE int64_t key_of(Tile t, int64_t column) { return column < t.prefix ? column : column + t.skip; }

/* c[tile, keys] = a[tile, dim] b[dim, all keys] */
static void onto_keys(const Job *job, Tile t, float *c, Strided a, const float *b, int64_t dim) {
    Vectors before = {b, LANES, dim * LANES}, after = {b + (t.prefix + t.skip) * dim, LANES, dim * LANES};
    if (t.prefix) multiply(c, job->wide, a, before, t.count, t.prefix, dim, 0);
    multiply(c + t.prefix, job->wide, a, after, t.count, t.keys - t.prefix, dim, 0);
}

INLINE Vectors narrow_rows(const Job *job, const float *at) { return (Vectors){at, job->narrow, LANES}; }

/* tile_result = a[tile, keys] rows[all keys, dim] */
static void over_keys(const Job *job, Tile t, const float *a, int64_t dim) {
    Strided before = {a, job->wide, 1}, after = {a + t.prefix, job->wide, 1};
    Vectors later = narrow_rows(job, job->rows + (t.prefix + t.skip) * job->narrow);
    multiply(job->tile_result, job->narrow, after, later, t.count, dim, t.keys - t.prefix, 0);
    if (t.prefix) multiply(job->tile_result, job->narrow, before, narrow_rows(job, job->rows), t.count, dim, t.prefix, 1);
}

/* c[all keys, dim] += a[tile, keys]' b[tile, dim] */
static void into_keys(const Job *job, Tile t, float *c, const float *a, const float *b, int64_t dim) {
    Strided before = {a, 1, job->wide}, after = {a + t.prefix, 1, job->wide};
    float *later = c + (t.prefix + t.skip) * job->narrow;
    if (t.prefix) multiply(c, job->narrow, before, narrow_rows(job, b), t.prefix, dim, t.count, 1);
    multiply(later, job->narrow, after, narrow_rows(job, b), t.keys - t.prefix, dim, t.count, 1);
}

/* Where the bias of a query's first column is, in its head's table. A bias excludes shared keys, so prefix is 0. */
INLINE int64_t bias_start(const Attention *a, Tile t, int64_t query) { return a->reach + t.skip - (t.first + query); }

static void add_bias(const Attention *a, const Job *job, Tile t) {
    const float unscale = 1 / job->scale; /* the softmax scales the sum */
    for (int64_t i = 0; i < t.count; i++) {
        const float *restrict bias = a->bias + t.head * (2 * a->reach + 1) + bias_start(a, t, i);
        float *restrict row = job->scores + i * job->wide;
        for (int64_t j = 0; j < t.keys; j++) row[j] += bias[j] * unscale;
    }
}

static void add_to_grad_bias(const Attention *a, const Job *job, Tile t) {
    const float unscale = 1 / job->scale;
    float *table = a->grad_bias + (job->sequence * a->heads + t.head) * (2 * a->reach + 1);
    for (int64_t i = 0; i < t.count; i++) {
        float *restrict sums = table + bias_start(a, t, i);
        const float *restrict grad = job->grad_scores + i * job->wide;
        for (int64_t j = 0; j < t.keys; j++) sums[j] += grad[j] * unscale;
    }
}

/* Set row[from] and all after it, up to the end of the vector that holds row[end - 1], to -inf. */
INLINE void hide_from(float *row, int64_t from, int64_t end) {
    ivec lanes;
    for (int i = 0; i < LANES; i++) lanes[i] = i;
    for (int64_t j = from / LANES * LANES; j < end; j += LANES)
        store(row + j, choose(lanes < (int32_t)(from - j), load(row + j), splat(-INFINITY)));
}

/* The tile's scores before scaling, with -inf where a query does not see a key. */
static void score_tile(const Attention *a, const Job *job, Tile t) {
    Strided queries = {a->q + (job->start + t.first) * a->q_step + t.head * a->dim, a->q_step, 1};
    onto_keys(job, t, job->scores, queries, job->keys_t, a->dim);
    if (a->bias) add_bias(a, job, t);
    for (int64_t i = 0; i < t.count; i++) {
        float *row = job->scores + i * job->wide;
        int64_t own = t.first + i - t.skip, end = smaller(own + (a->causal ? 0 : a->window) + 1, t.keys);
        for (int64_t j = job->shared; j < own - a->window; j++) row[j] = -INFINITY;
        hide_from(row, end > job->shared ? end : job->shared, t.keys);
    }
}

static void forward_tile(const Attention *a, const Job *job, Tile t) {
    const int64_t head = t.head, first = t.first, count = t.count, keys = t.keys;
    const Dropout dropout = a->dropout;
    const float scale = job->scale;
    float highest[TILE], totals[TILE]; /* each step has a loop of its own, so that short rows overlap in time */
    score_tile(a, job, t);
    for (int64_t i = 0; i < count; i++) highest[i] = max_of_row(job->scores + i * job->wide, round_up(keys, LANES));
    for (int64_t i = 0; i < count; i++) {
        float *row = job->scores + i * job->wide, most = highest[i];
        uint32_t key = row_key(a, job->start + first + i, head);
        vec sums = splat(0);
        for (int64_t j = 0; j < keys; j += LANES) {
            vec e = exponential((load(row + j) - most) * scale);
            sums += e;
            store(row + j, dropout.keys ? e * dropout_factors(&dropout, key, key_of(t, j)) : e);
        }
        totals[i] = sum_of(sums);
    }
    over_keys(job, t, job->scores, a->dim);
    for (int64_t i = 0; i < count; i++) {
        int64_t at = (job->start + first + i) * a->heads + head;
        float *out = a->out + at * a->dim, share = 1 / totals[i];
        a->log_sums[at] = highest[i] * scale + logf(totals[i]);
        for (int64_t d = 0; d < a->dim; d += LANES)
            store_some(out + d, a->dim - d, load(job->tile_result + i * job->narrow + d) * share);
    }
}

static void backward_tile(const Attention *a, const Job *job, Tile t) {
    const int64_t head = t.head, first = t.first, count = t.count, keys = t.keys;
    const Dropout dropout = a->dropout;
    const float scale = job->scale;
    int64_t token = job->start + first, dim = a->dim, wide = job->wide, narrow = job->narrow;
    int64_t query_at = token * a->q_step + head * dim, out_at = (token * a->heads + head) * dim;
    copy_rows(job->queries, narrow, a->q + query_at, a->q_step, count, dim, 1);
    copy_rows(job->grad_outs, narrow, a->grad_out + out_at, a->heads * dim, count, dim, 1);
    score_tile(a, job, t);
    Strided grad_outs = {job->grad_outs, narrow, 1};
    onto_keys(job, t, job->grad_scores, grad_outs, job->values_t, dim);
    for (int64_t i = 0; i < count; i++) {
        float *row = job->scores + i * wide, *grad = job->grad_scores + i * wide;
        const float *out = a->out + out_at + i * a->heads * dim;
        vec products = splat(0);
        for (int64_t d = 0; d < dim; d += LANES)
            products += load_some(out + d, dim - d, 0) * load(job->grad_outs + i * narrow + d);
        float expected = sum_of(products); /* the mean of the weights' gradients under the softmax */
        float log_sum = a->log_sums[(token + i) * a->heads + head];
        uint32_t key = row_key(a, token + i, head);
        for (int64_t j = 0; j < keys; j += LANES) {
            vec p = exponential(load(row + j) * scale - log_sum);
            vec factors = dropout.keys ? dropout_factors(&dropout, key, key_of(t, j)) : splat(1);
            store(grad + j, p * (load(grad + j) * factors - expected) * scale);
            store(row + j, p * factors);
        }
    }
    if (a->grad_bias) add_to_grad_bias(a, job, t);
    over_keys(job, t, job->grad_scores, dim);
    copy_rows(a->grad_q + query_at, a->q_step, job->tile_result, narrow, count, dim, 0);
    into_keys(job, t, job->grad_keys, job->grad_scores, job->queries, dim);
    into_keys(job, t, job->grad_values, job->scores, job->grad_outs, dim);
}

static void run_job(const Attention *a, const Job *job) {
    int64_t length = job->key_length, step = a->kv_step, group = a->heads / a->kv_heads;
    int backward = a->grad_out != NULL;
    if (!job->length && !backward) return; /* in beam search, a finished sentence has no queries */
    transpose(job->keys_t, LANES, a->dim * LANES, a->kv + job->key_at, step, length, a->dim);
    copy_rows(job->rows, job->narrow, a->kv + (backward ? job->key_at : job->value_at), step, length, a->dim, 1);
    if (backward) {
        transpose(job->values_t, LANES, a->dim * LANES, a->kv + job->value_at, step, length, a->dim);
        memset(job->grad_keys, 0, length * job->narrow * sizeof(float));
        memset(job->grad_values, 0, length * job->narrow * sizeof(float));
    }
    for (int64_t head = job->kv_head * group; head < (job->kv_head + 1) * group; head++) {
        for (int64_t first = 0; first < job->length; first += TILE)
            (backward ? backward_tile : forward_tile)(a, job, tile_at(a, job, head, first));
    }
    if (backward) {
        copy_rows(a->grad_kv + job->key_at, step, job->grad_keys, job->narrow, length, a->dim, 0);
        copy_rows(a->grad_kv + job->value_at, step, job->grad_values, job->narrow, length, a->dim, 0);
    }
}

/* Lay out one thread's buffers in one allocation, which starts at `keys_t`. */
static int allocate(Job *job, int64_t longest, int64_t dim) {
    job->wide = round_up(longest, 32) + 16; /* an odd number of cache lines, so rows spread over the cache's sets */
    job->narrow = round_up(dim, LANES);
    float **buffers[] = {&job->keys_t, &job->values_t, &job->rows, &job->grad_keys, &job->grad_values,
                         &job->scores, &job->grad_scores, &job->queries, &job->grad_outs, &job->tile_result};
    int64_t by_key = dim * job->wide, by_row = longest * job->narrow;
    int64_t scores = TILE * job->wide, tile = TILE * job->narrow;
    int64_t sizes[] = {by_key, by_key, by_row, by_row, by_row, scores, scores, tile, tile, tile};
    float *memory;
    if (posix_memalign((void **)&memory, 64, (2 * by_key + 3 * by_row + 2 * scores + 3 * tile) * sizeof(float)))
        return -1;
    for (int i = 0; i < 10; memory += sizes[i++]) *buffers[i] = memory;
    return 0;
}

static int attention(const Attention *a, int threads) {
    int64_t longest = 1;
    int64_t chunk = a->sequences * a->kv_heads / (16 * threads) + 1; /* neighbouring jobs read neighbouring memory */
    int failed = 0;
    for (int64_t s = 0; s < a->sequences; s++)
        if (a->key_offsets[s + 1] - a->key_offsets[s] > longest) longest = a->key_offsets[s + 1] - a->key_offsets[s];
    PRAGMA(omp parallel num_threads(threads) reduction(| : failed))
    {
        Job job = {.scale = 1 / sqrtf((float)a->dim)};
        failed = allocate(&job, longest, a->dim);
        PRAGMA(omp for schedule(dynamic, chunk) nowait)
        for (int64_t index = 0; index < a->sequences * a->kv_heads; index++) {
            job.kv_head = index % a->kv_heads;
            job.sequence = index / a->kv_heads;
            job.start = a->offsets[job.sequence];
            job.length = a->offsets[job.sequence + 1] - job.start;
            job.key_length = a->key_offsets[job.sequence + 1] - a->key_offsets[job.sequence];
            job.shared = a->shared ? a->shared[job.sequence] : 0;
            job.key_at = a->key_offsets[job.sequence] * a->kv_step + job.kv_head * a->dim;
            job.value_at = job.key_at + a->kv_heads * a->dim;
            if (!failed) run_job(a, &job);
        }
        free(job.keys_t);
    }
    return failed;
}
