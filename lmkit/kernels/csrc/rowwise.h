/* Kernels that treat each row alone, so that their results do not depend on the number of threads. */

#define EACH_ROW PRAGMA(omp parallel for schedule(static) num_threads(threads) if (rows * width > 16384))

/* Rotate the first `heads` heads of each row by its angles, [cos | sin] of dim / 2 each; copy the others. */
static void rotate(const float *x, float *out, const float *angles, int64_t rows, int64_t width, int64_t heads,
                   int64_t dim, float sign, int threads) {
    int64_t half = dim / 2;
    EACH_ROW
    for (int64_t row = 0; row < rows; row++) {
        const float *from = x + row * width, *cosines = angles + row * dim;
        float *to = out + row * width;
        for (int64_t head = 0; head < heads; head++, from += dim, to += dim) {
            for (int64_t j = 0; j < half; j += LANES) {
                int64_t left = half - j;
                vec c = load_some(cosines + j, left, 0), s = load_some(cosines + half + j, left, 0) * sign;
                vec a = load_some(from + j, left, 0), b = load_some(from + half + j, left, 0);
                store_some(to + j, left, a * c - b * s);
                store_some(to + half + j, left, b * c + a * s);
            }
        }
        memcpy(to, from, (width - heads * dim) * sizeof(float));
    }
}

/* out = dropout(x) + residual; the residual may be NULL. */
static void dropout_add(const float *x, const float *residual, float *out, int64_t rows, int64_t width,
                        Dropout dropout, int threads) {
    EACH_ROW
    for (int64_t row = 0; row < rows; row++) {
        const Dropout local = dropout; /* lets the compiler keep it in registers across the stores */
        uint32_t key = subkey(local.keys[row], local.site);
        for (int64_t j = 0, at = row * width; j < width; j += LANES, at += LANES) {
            vec v = load_some(x + at, width - j, 0) * dropout_factors(&local, key, j);
            store_some(out + at, width - j, residual ? v + load_some(residual + at, width - j, 0) : v);
        }
    }
}

INLINE vec sigmoid(vec x) { return 1.0f / (1.0f + exponential(choose(x < -80.0f, splat(80.0f), -x))); }

/* Every activation is x * gate(x). Return its value, and store its derivative in `slope`. */
INLINE vec activation(vec x, int kind, vec *slope) {
    vec gate, gate_slope;
    if (kind == GELU) { /* the normal distribution's tail, by Abramowitz and Stegun's formula 26.2.17 */
        vec density = 0.398942280f * exponential(-0.5f * x * x);
        vec t = 1.0f / (1.0f + 0.2316419f * (vec)((ivec)x & 0x7FFFFFFF));
        vec series = (((1.330274429f * t - 1.821255978f) * t + 1.781477937f) * t - 0.356563782f) * t;
        vec tail = density * t * (series + 0.319381530f);
        gate = choose(x < 0.0f, tail, 1.0f - tail);
        gate_slope = density;
    } else if (kind == GELU_TANH) { /* (1 + tanh(u)) / 2 is sigmoid(2u) */
        gate = sigmoid(1.595769122f * x * (1.0f + 0.044715f * x * x));
        gate_slope = gate * (1.0f - gate) * 1.595769122f * (1.0f + 3 * 0.044715f * x * x);
    } else if (kind == SILU) {
        gate = sigmoid(x);
        gate_slope = gate * (1.0f - gate);
    } else if (kind == RELU_SQUARED) {
        gate = only_where(x > 0.0f, x);
        gate_slope = only_where(x > 0.0f, splat(1.0f));
    } else {
        gate = only_where(x > 0.0f, splat(1.0f));
        gate_slope = splat(0.0f);
    }
    *slope = gate + x * gate_slope;
    return x * gate;
}

INLINE void activate_row(const float *x, const float *grad, float *out, int64_t width, int kind, int gated) {
    vec slope;
    for (int64_t j = 0; !grad && j < width; j += LANES) {
        vec value = activation(load_some(x + j, width - j, 0), kind, &slope);
        store_some(out + j, width - j, gated ? value * load_some(x + width + j, width - j, 0) : value);
    }
    for (int64_t j = 0; grad && j < width; j += LANES) {
        int64_t left = width - j;
        vec value = activation(load_some(x + j, left, 0), kind, &slope), g = load_some(grad + j, left, 0);
        store_some(out + j, left, gated ? g * slope * load_some(x + width + j, left, 0) : g * slope);
        if (gated) store_some(out + width + j, left, g * value);
    }
}

/* Without `grad`: out = f(x), or gated f(first half of x) * second half, `width` wide.
   With it: out = the gradient of x. */
static void activate(const float *x, const float *grad, float *out, int64_t rows, int64_t width, int kind,
                     int gated, int threads) {
    int64_t x_width = gated ? 2 * width : width, out_width = grad ? x_width : width;
    EACH_ROW
    for (int64_t row = 0; row < rows; row++) {
        const float *from = x + row * x_width, *g = grad ? grad + row * width : NULL;
        float *to = out + row * out_width;
        switch (kind) { /* a constant in each call, so that each gets its own loop */
            case GELU: activate_row(from, g, to, width, GELU, gated); break;
            case GELU_TANH: activate_row(from, g, to, width, GELU_TANH, gated); break;
            case SILU: activate_row(from, g, to, width, SILU, gated); break;
            case RELU_SQUARED: activate_row(from, g, to, width, RELU_SQUARED, gated); break;
            default: activate_row(from, g, to, width, RELU, gated);
        }
    }
}

/* Compute each row's cross-entropy, and by how much its target's logit leads the highest other one. It overwrites the
   logits, and with `with_gradient` leaves their gradient there. */
static void cross_entropy(float *logits, const int64_t *targets, float *losses, float *leads, int64_t rows,
                          int64_t width, int with_gradient, int threads) {
    EACH_ROW
    for (int64_t row = 0; row < rows; row++) {
        float *z = logits + row * width, wanted = z[targets[row]];
        z[targets[row]] = -INFINITY;
        float best_other = max_of_row(z, width), most = larger(wanted, best_other);
        z[targets[row]] = wanted;
        leads[row] = wanted - best_other;
        double sum = 0;
        for (int64_t first = 0; first < width; first += 1024) { /* short runs keep the float sums exact enough */
            vec sums = splat(0);
            for (int64_t j = first; j < smaller(first + 1024, width); j += LANES) {
                vec e = exponential(load_some(z + j, width - j, -INFINITY) - most);
                store_some(z + j, width - j, e);
                sums += e;
            }
            sum += sum_of(sums);
        }
        losses[row] = (float)log(sum) + (most - wanted);
        if (with_gradient) {
            float share = (float)(1 / sum);
            for (int64_t j = 0; j < width; j++) z[j] *= share;
            z[targets[row]] -= 1;
        }
    }
}

/* Without `grad`: out = x / rms(x) * gain. With it: out is the gradient of x, and `grad_gain` is added to. */
INLINE void rms_norm_run(const float *x, const float *gain, const float *grad, float *out, float *grad_gain,
                         int64_t dim, float epsilon) {
    vec squares = splat(0), products = splat(0);
    for (int64_t j = 0; j < dim; j += LANES) {
        vec value = load_some(x + j, dim - j, 0);
        squares += value * value;
        if (grad) products += value * load_some(gain + j, dim - j, 0) * load_some(grad + j, dim - j, 0);
    }
    float inverse = 1 / sqrtf(sum_of(squares) / dim + epsilon), along = grad ? sum_of(products) * inverse / dim : 0;
    for (int64_t j = 0; j < dim; j += LANES) {
        vec unit = load_some(x + j, dim - j, 0) * inverse, gains = load_some(gain + j, dim - j, 0);
        if (grad) {
            vec upstream = load_some(grad + j, dim - j, 0);
            store_some(out + j, dim - j, (upstream * gains - unit * along) * inverse);
            store_some(grad_gain + j, dim - j, load_some(grad_gain + j, dim - j, 0) + upstream * unit);
        } else {
            store_some(out + j, dim - j, unit * gains);
        }
    }
}

/* Normalise the first `normed` columns of each row in runs of `dim`, and copy the others. Each row of `grad_gains` gets
   the gain's gradient over NORM_ROWS rows, so that their sum does not depend on the threads. */
static void rms_norm(const float *x, const float *gain, const float *grad, float *out, float *grad_gains,
                     int64_t rows, int64_t width, int64_t normed, int64_t dim, float epsilon, int threads) {
    PRAGMA(omp parallel for num_threads(threads) if(rows > NORM_ROWS))
    for (int64_t first = 0; first < rows; first += NORM_ROWS) {
        float *grad_gain = grad ? memset(grad_gains + first / NORM_ROWS * normed, 0, normed * sizeof(float)) : NULL;
        for (int64_t at = first * width; at < smaller(first + NORM_ROWS, rows) * width; at += width) {
            for (int64_t j = 0; j < normed; j += dim) {
                if (grad) rms_norm_run(x + at + j, gain + j, grad + at + j, out + at + j, grad_gain + j, dim, epsilon);
                else rms_norm_run(x + at + j, gain + j, NULL, out + at + j, NULL, dim, epsilon);
            }
            copy_rows(out + at + normed, 0, (grad ? grad : x) + at + normed, 0, 1, width - normed, 0);
        }
    }
}
