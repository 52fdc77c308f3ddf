/* The CPU kernels' interface. All arrays are float32 and row-major; a row is one token. */
#ifndef LMKIT_KERNELS_H
#define LMKIT_KERNELS_H

#include <stdint.h>

enum { GELU, GELU_TANH, RELU, RELU_SQUARED, SILU };
enum { NORM_ROWS = 64 };

typedef struct {
    const uint32_t *keys; /* one for each row; NULL is no dropout */
    uint32_t site;        /* which dropout of the model this is */
    uint32_t threshold;   /* an element is kept if its hash is at least this */
    float scale;          /* 1 / (1 - p) */
} Dropout;

/* In self-attention, `q` and `kv` point into one array, and the two tables of offsets are the same. */
typedef struct {
    const float *q;         /* [tokens, heads, dim], with rows q_step apart */
    const float *kv;        /* [key tokens, 2 kv_heads, dim], with rows kv_step apart */
    int64_t q_step, kv_step;
    float *out;             /* [tokens, heads, dim] */
    float *log_sums;        /* [tokens, heads]: of the softmax, kept for the backward pass */
    const float *grad_out;  /* like out; NULL in the forward pass */
    float *grad_q, *grad_kv;    /* like q and kv */
    const int64_t *offsets;     /* [sequences + 1]: where each sequence's queries start */
    const int64_t *key_offsets; /* [sequences + 1]: where its keys start */
    int64_t sequences, heads, kv_heads, dim;
    int causal;
    int64_t window; /* a query sees keys at most this far away */
    const int64_t *shared; /* [sequences]: it also sees this many first keys of its sequence; or NULL */
    Dropout dropout;
    const float *bias; /* [heads, 2 reach + 1], added to the scores by key position - query position; or NULL */
    float *grad_bias;  /* [sequences, heads, 2 reach + 1], which the backward pass adds to; or NULL */
    int64_t reach;     /* at least the longest distance in a sequence */
} Attention;

typedef struct {
    const float *qkv;         /* [rows, heads + 2 kv_heads, dim]: each row's newest token */
    float *stored;            /* [rows, 2 kv_heads, room, dim]: the key-value cache */
    float *out;               /* [rows, heads, dim] */
    const int64_t *positions; /* [rows]: where the newest token goes */
    int64_t rows, heads, kv_heads, dim, room, window;
    const float *bias; /* as in Attention */
    int64_t reach;
} Step;

typedef struct {
    float *scores;              /* [sentences, beams, vocabulary]: of the next tokens; banned ones are overwritten */
    const float *before;        /* [sentences, beams]: each hypothesis's log-probability */
    const int64_t *banned;      /* the tokens that may not come next, row after row */
    const int64_t *ban_offsets; /* [sentences * beams + 1]: where each row's start */
    float *totals;              /* [sentences, count]: the best sums of `before` and a token's log-probability */
    int64_t *places;            /* [sentences, count]: beam * vocabulary + token */
    int64_t sentences, beams, vocabulary, count;
    int are_logits; /* the scores still need a log-softmax, which comes before the bans */
} Candidates;

typedef struct {
    const float *at;
    int64_t row_step, column_step;
} Strided;

typedef struct {
    Strided a, b;      /* [rows, depth] and [depth, columns]; one step of each is 1 */
    const float *bias; /* [columns], or NULL */
    float *c;          /* [rows, columns] */
    float *row_sums;   /* [rows]: receives the sum of each row of a transposed a; or NULL */
    int64_t rows, depth, columns;
    int a_is_transposed;
    int add; /* to what c and row_sums hold */
} Product;

typedef struct {
    float *weight, *momentum; /* [rows, columns], like the gradient */
    const float *grad;
    int64_t rows, columns;
} MuonMatrix;

typedef struct {
    const MuonMatrix *matrices;
    int64_t count;
    float quintic[3], rate, decay, momentum; /* as in muon.py */
    int iterations;
} Muon;

typedef struct {
    int (*matmul)(const Product *, int threads);      /* returns 0, or something else without memory */
    int (*attention)(const Attention *, int threads); /* returns 0, or -1 without memory */
    void (*attention_step)(const Step *, int threads);
    void (*best_candidates)(const Candidates *, int threads);
    void (*rotate)(const float *x, float *out, const float *angles, int64_t rows, int64_t width, int64_t heads,
                   int64_t dim, float sign, int threads);
    void (*dropout_add)(const float *x, const float *residual, float *out, int64_t rows, int64_t width,
                        Dropout dropout, int threads);
    void (*activate)(const float *x, const float *grad, float *out, int64_t rows, int64_t width, int kind,
                     int gated, int threads);
    void (*cross_entropy)(float *logits, const int64_t *targets, float *losses, float *leads, int64_t rows,
                          int64_t width, int with_gradient, int threads);
    void (*rms_norm)(const float *x, const float *gain, const float *grad, float *out, float *grad_gains,
                     int64_t rows, int64_t width, int64_t normed, int64_t dim, float epsilon, int threads);
    void (*linear)(const float *x, const float *weight, const float *bias, float *out, int64_t rows, int64_t depth,
                   int64_t width, int threads);
    int (*muon)(const Muon *, int threads); /* returns 0, or something else without memory */
} Kernels;

/* The kernels built for an instruction set, or NULL if this CPU cannot run them. */
const Kernels *kernels_for(const char *instructions);

/* Start a team with more OpenMP threads than there are cores, which then sleep. See idle_threads.py. */
void start_idle_team(void);

#endif
