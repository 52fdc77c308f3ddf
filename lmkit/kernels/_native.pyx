"""Wrappers for the C kernels of csrc/ that check every shape and index. `native.py` is the only caller."""

cimport cython
from libc.stdint cimport int64_t, uint32_t, uintptr_t

from torch import float32

cdef extern from "kernels.h" nogil:
    enum: GELU, GELU_TANH, RELU, RELU_SQUARED, SILU
    enum: NORM_ROWS

    ctypedef struct Dropout:
        const uint32_t* keys
        uint32_t site, threshold
        float scale

    ctypedef struct Attention:
        const float* q
        const float* kv
        int64_t q_step, kv_step
        float* out
        float* log_sums
        const float* grad_out
        float* grad_q
        float* grad_kv
        const int64_t* offsets
        const int64_t* key_offsets
        int64_t sequences, heads, kv_heads, dim
        int causal
        int64_t window
        const int64_t* shared
        Dropout dropout
        const float* bias
        float* grad_bias
        int64_t reach

    ctypedef struct Step:
        const float* qkv
        float* stored
        float* out
        const int64_t* positions
        int64_t rows, heads, kv_heads, dim, room, window
        const float* bias
        int64_t reach

    ctypedef struct Candidates:
        float* scores
        const float* before
        const int64_t* banned
        const int64_t* ban_offsets
        float* totals
        int64_t* places
        int64_t sentences, beams, vocabulary, count
        int are_logits

    ctypedef struct Strided:
        const float* at
        int64_t row_step, column_step

    ctypedef struct Product:
        Strided a, b
        const float* bias
        float* c
        float* row_sums
        int64_t rows, depth, columns
        int a_is_transposed, add

    ctypedef struct MuonMatrix:
        float* weight
        float* momentum
        const float* grad
        int64_t rows, columns

    ctypedef struct Muon:
        const MuonMatrix* matrices
        int64_t count
        float quintic[3]
        float rate, decay, momentum
        int iterations

    ctypedef struct Kernels:
        int (*muon)(const Muon*, int) noexcept nogil
        int (*matmul)(const Product*, int) noexcept nogil
        int (*attention)(const Attention*, int) noexcept nogil
        void (*attention_step)(const Step*, int) noexcept nogil
        void (*best_candidates)(const Candidates*, int) noexcept nogil
        void (*rotate)(const float*, float*, const float*, int64_t, int64_t, int64_t, int64_t, float, int) noexcept nogil
        void (*dropout_add)(const float*, const float*, float*, int64_t, int64_t, Dropout, int) noexcept nogil
        void (*activate)(const float*, const float*, float*, int64_t, int64_t, int, int, int) noexcept nogil
        void (*cross_entropy)(float*, const int64_t*, float*, float*, int64_t, int64_t, int, int) noexcept nogil
        void (*rms_norm)(
            const float*, const float*, const float*, float*, float*, int64_t, int64_t, int64_t, int64_t, float, int
        ) noexcept nogil
        void (*linear)(const float*, const float*, const float*, float*, int64_t, int64_t, int64_t, int) noexcept nogil

    const Kernels* kernels_for(const char*)
    void start_idle_team()

ROWS_OF_A_GAIN_GRADIENT = NORM_ROWS
ACTIVATIONS = {"gelu": GELU, "gelu_tanh": GELU_TANH, "relu": RELU, "relu_squared": RELU_SQUARED, "silu": SILU}

cdef float nowhere  # stands for the memory of an empty tensor, since NULL means that an argument is absent


def instruction_sets():
    """Return the names of the kernel builds that this CPU can run, the widest vectors first."""
    return [name for name in ("avx512", "avx2", "baseline") if kernels_for(name.encode()) != NULL]


def start_spare_team():
    """Start more OpenMP threads than there are cores. They sleep until the calling thread ends."""
    with nogil:
        start_idle_team()


cdef int require(bint fits) except -1:
    if not fits:
        raise ValueError("the shapes or indices of a kernel's arguments do not fit one another")
    return 0


cdef float* address(tensor, tuple shape) except? NULL:
    """Return where a contiguous float32 tensor of this shape lies, or NULL for None.

    A NumPy view would take ten times as long, and would forbid FSDP to free a parameter by resizing its storage.
    """
    if tensor is None:
        return NULL
    if tensor.dtype is not float32 or not tensor.is_cpu or not tensor.is_contiguous():
        raise ValueError(f"a kernel takes contiguous float32 tensors on the CPU, not {tensor.dtype} on {tensor.device}")
    require(tensor.shape == shape)
    cdef uintptr_t at = tensor.data_ptr()
    require(at != 0 or 0 in shape)
    return <float*>at if at else &nowhere


cdef Dropout dropout_of(state, int64_t rows) except *:
    """`state` is None or (keys, site, threshold, scale), and keeps the keys alive."""
    cdef const uint32_t[::1] keys
    if state is None:
        return Dropout(NULL, 0, 0, 1)
    keys = state[0]
    require(keys.shape[0] == rows)
    return Dropout(&keys[0], state[1], state[2], state[3])


cdef Strided strided(tensor, int64_t rows, int64_t columns, bint is_transposed) except *:
    """Describe a [rows, columns] matrix, which is `tensor` or its transpose."""
    if is_transposed:
        return Strided(address(tensor, (columns, rows)), 1, rows)
    return Strided(address(tensor, (rows, columns)), columns, 1)


@cython.final
cdef class Native:
    """One build of the kernels. Floats come as tensors, and integers as NumPy arrays."""

    cdef const Kernels* kernels

    def __cinit__(self, str instructions):
        self.kernels = kernels_for(instructions.encode())
        if self.kernels == NULL:
            raise ValueError(f"this CPU cannot run the {instructions} kernels")

    def matmul(self, a not None, bint transpose_a, b not None, bint transpose_b, bias, out, row_sums, bint add, int threads):
        cdef int64_t rows, columns, depth = a.shape[not transpose_a]
        cdef int failed
        rows, columns = out.shape
        require(rows and depth and columns and (bias is None or not add) and (row_sums is None or transpose_a))
        cdef Product job = Product(
            strided(a, rows, depth, transpose_a), strided(b, depth, columns, transpose_b), address(bias, (columns,)),
            address(out, (rows, columns)), address(row_sums, (rows,)), rows, depth, columns, transpose_a, add,
        )
        with nogil:
            failed = self.kernels.matmul(&job, threads)
        if failed:
            raise MemoryError("no memory for a matrix product's buffers")

    def attention(
        self, qkv, out not None, log_sums not None, grad_out, grad_qkv, bias, grad_bias,
        const int64_t[::1] offsets not None, int64_t heads, int64_t kv_heads, bint causal, state, int64_t window,
        const int64_t[::1] shared not None, int threads
    ):
        cdef int64_t rows, width, sequences = offsets.shape[0] - 1, reach = 0 if bias is None else bias.shape[1] // 2
        cdef int64_t index, dim
        rows, width = qkv.shape
        require(kv_heads > 0 and heads > 0 and heads % kv_heads == 0 and 0 <= window <= rows)
        dim = width // (heads + 2 * kv_heads)
        require(dim > 0 and width == (heads + 2 * kv_heads) * dim)
        require((grad_out is None) == (grad_qkv is None) and (grad_bias is None or bias is not None))
        require(sequences >= 0 and offsets[0] == 0 and offsets[sequences] == rows and shared.shape[0] == sequences)
        for index in range(sequences):
            require(0 <= shared[index] <= offsets[index + 1] - offsets[index] and not (causal and shared[index]))
            require(bias is None or (not shared[index] and offsets[index + 1] - offsets[index] <= reach + 1))
        cdef float* q = address(qkv, (rows, width))
        cdef float* grad_q = address(grad_qkv, (rows, width))
        cdef float* grad_kv = NULL
        if grad_q:
            grad_kv = grad_q + heads * dim
        cdef Attention job = Attention(
            q, q + heads * dim, width, width, address(out, (rows, heads * dim)), address(log_sums, (rows, heads)),
            address(grad_out, (rows, heads * dim)), grad_q, grad_kv,
            &offsets[0], &offsets[0], sequences, heads, kv_heads, dim, causal, window, &shared[0],
            dropout_of(state, rows), address(bias, (heads, 2 * reach + 1)),
            address(grad_bias, (sequences * heads, 2 * reach + 1)), reach,
        )
        self.run_attention(&job, threads)

    def cross_attention(
        self, q, kv, out not None, log_sums not None, grad_out, grad_q, grad_kv, const int64_t[::1] offsets not None,
        const int64_t[::1] key_offsets not None, int64_t heads, state, int threads
    ):
        cdef int64_t rows, width, keys = kv.shape[0], pairs = offsets.shape[0] - 1, index
        rows, width = q.shape
        require(heads > 0 and width > 0 and width % heads == 0)
        require((grad_out is None) == (grad_q is None) == (grad_kv is None))
        require(pairs >= 0 and key_offsets.shape[0] == pairs + 1)
        require(offsets[0] == 0 and offsets[pairs] == rows and key_offsets[0] == 0 and key_offsets[pairs] == keys)
        for index in range(pairs):
            require(offsets[index] <= offsets[index + 1] and key_offsets[index] <= key_offsets[index + 1])
            require(offsets[index] == offsets[index + 1] or key_offsets[index] < key_offsets[index + 1])
        like_q, like_kv = (rows, width), (keys, 2 * width)
        cdef Attention job = Attention(
            address(q, like_q), address(kv, like_kv), width, 2 * width, address(out, like_q),
            address(log_sums, (rows, heads)), address(grad_out, like_q), address(grad_q, like_q),
            address(grad_kv, like_kv), &offsets[0], &key_offsets[0], pairs, heads, heads, width // heads,
            False, rows + keys, NULL, dropout_of(state, rows), NULL, NULL, 0,
        )
        self.run_attention(&job, threads)

    cdef int run_attention(self, const Attention* job, int threads) except -1:
        cdef int failed
        with nogil:
            failed = self.kernels.attention(job, threads)
        if failed:
            raise MemoryError("no memory for attention's buffers")
        return 0

    def attention_step(
        self, qkv not None, stored, out not None, bias, const int64_t[::1] positions not None, int64_t heads,
        int64_t window, int threads
    ):
        cdef int64_t rows, stored_heads, room, dim, row, reach = 0 if bias is None else bias.shape[1] // 2
        rows, stored_heads, room, dim = stored.shape
        cdef int64_t kv_heads = stored_heads // 2
        require(rows > 0 and dim > 0 and kv_heads > 0 and heads > 0 and heads % kv_heads == 0 and window >= 0)
        require(positions.shape[0] == rows)
        for row in range(rows):
            require(0 <= positions[row] < room and (bias is None or positions[row] <= reach))
        cdef Step job = Step(
            address(qkv, (rows, (heads + 2 * kv_heads) * dim)), address(stored, (rows, 2 * kv_heads, room, dim)),
            address(out, (rows, heads * dim)), &positions[0], rows, heads, kv_heads, dim, room, window,
            address(bias, (heads, 2 * reach + 1)), reach,
        )
        with nogil:
            self.kernels.attention_step(&job, threads)

    def block_step(
        self, x, out not None, angles, stored, const int64_t[::1] positions not None, tuple weights not None,
        int64_t heads, int64_t window, str activation, bint gated, float epsilon, int threads
    ):
        """Run a pre-norm block on each row's newest token. `BlockStep` gives the order of the `weights`."""
        cdef int64_t rows, width, stored_heads, room, dim, index, ffn_width = weights[7].shape[1]
        rows, width = x.shape
        _, stored_heads, room, dim = stored.shape
        cdef int64_t kv_heads = stored_heads // 2, inner = heads * dim, qkv_width = (heads + 2 * kv_heads) * dim
        cdef int64_t up_width = ffn_width * (1 + gated), widest = max(width, qkv_width, up_width)
        cdef int kind = ACTIVATIONS[activation]
        require(rows > 0 and dim > 0 and kv_heads > 0 and heads > 0 and heads % kv_heads == 0 and window >= 0)
        require(positions.shape[0] == rows and (angles is None or dim % 2 == 0))
        for index in range(rows):
            require(0 <= positions[index] < room)
        for index in (0, 1, 4, 5, 6):
            require(weights[index] is not None)

        cdef const float* attention_gain = address(weights[0], (width,))
        cdef const float* qkv_weight = address(weights[1], (qkv_width, width))
        cdef const float* qkv_bias = address(weights[2], (qkv_width,))
        cdef const float* head_gains = address(weights[3], (heads + kv_heads, dim))
        cdef const float* out_weight = address(weights[4], (width, inner))
        cdef const float* ffn_gain = address(weights[5], (width,))
        cdef const float* up_weight = address(weights[6], (up_width, width))
        cdef const float* down_weight = address(weights[7], (width, ffn_width))
        cdef const float* angles_at = address(angles, (rows, dim))
        cdef const float* x_at = address(x, (rows, width))
        cdef float* residual = address(out, (rows, width))
        cdef float* cache = address(stored, (rows, 2 * kv_heads, room, dim))
        scratch = x.new_empty(2, rows * widest)
        cdef float* a = address(scratch, (2, rows * widest))  # each kernel reads one of the two, and writes the other
        cdef float* b = a + rows * widest
        cdef const Kernels* k = self.kernels
        cdef Step step

        with nogil:
            k.rms_norm(x_at, attention_gain, NULL, a, NULL, rows, width, width, width, epsilon, threads)
            k.linear(a, qkv_weight, qkv_bias, b, rows, width, qkv_width, threads)
            if head_gains:
                k.rms_norm(b, head_gains, NULL, a, NULL, rows, qkv_width, inner + kv_heads * dim, dim, epsilon, threads)
                a, b = b, a
            if angles_at:
                k.rotate(b, a, angles_at, rows, qkv_width, heads + kv_heads, dim, 1, threads)
                a, b = b, a
            step = Step(b, cache, a, &positions[0], rows, heads, kv_heads, dim, room, window, NULL, 0)
            k.attention_step(&step, threads)
            k.linear(a, out_weight, NULL, b, rows, inner, width, threads)
            for index in range(rows * width):
                residual[index] = x_at[index] + b[index]

            k.rms_norm(residual, ffn_gain, NULL, a, NULL, rows, width, width, width, epsilon, threads)
            k.linear(a, up_weight, NULL, b, rows, width, up_width, threads)
            k.activate(b, NULL, a, rows, ffn_width, kind, gated, threads)
            k.linear(a, down_weight, NULL, b, rows, ffn_width, width, threads)
            for index in range(rows * width):
                residual[index] += b[index]

    def best_candidates(
        self, scores, const float[:, ::1] before not None, const int64_t[::1] banned not None,
        const int64_t[::1] ban_offsets not None, float[:, ::1] totals not None, int64_t[:, ::1] places not None,
        bint are_logits, int threads
    ):
        cdef int64_t sentences = before.shape[0], beams = before.shape[1], rows = sentences * beams
        cdef int64_t vocabulary = scores.shape[1], count = totals.shape[1], index
        require(vocabulary > 0 and count > 0 and totals.shape[0] == sentences)
        require(places.shape[0] == sentences and places.shape[1] == count and ban_offsets.shape[0] == rows + 1)
        require(ban_offsets[0] == 0 and ban_offsets[rows] == banned.shape[0])
        for index in range(rows):
            require(ban_offsets[index] <= ban_offsets[index + 1])
        for index in range(banned.shape[0]):
            require(0 <= banned[index] < vocabulary)
        cdef Candidates job = Candidates(
            address(scores, (rows, vocabulary)), &before[0, 0], &banned[0], &ban_offsets[0], &totals[0, 0],
            &places[0, 0], sentences, beams, vocabulary, count, are_logits,
        )
        with nogil:
            self.kernels.best_candidates(&job, threads)

    def rotate(self, x, out not None, angles, int64_t heads, float sign, int threads):
        cdef int64_t rows, width, dim = angles.shape[1]
        rows, width = x.shape
        require(dim % 2 == 0 and 0 <= heads * dim <= width)
        cdef const float* x_at = address(x, (rows, width))
        cdef const float* angles_at = address(angles, (rows, dim))
        cdef float* out_at = address(out, (rows, width))
        with nogil:
            self.kernels.rotate(x_at, out_at, angles_at, rows, width, heads, dim, sign, threads)

    def dropout_add(self, x, residual, out not None, tuple state not None, int threads):
        cdef int64_t rows, width
        rows, width = x.shape
        cdef const float* x_at = address(x, (rows, width))
        cdef const float* residual_at = address(residual, (rows, width))
        cdef float* out_at = address(out, (rows, width))
        cdef Dropout dropout = dropout_of(state, rows)
        with nogil:
            self.kernels.dropout_add(x_at, residual_at, out_at, rows, width, dropout, threads)

    def activate(self, x, grad, out not None, str name, bint gated, int threads):
        cdef int64_t rows = x.shape[0], width = x.shape[1] // (1 + gated)
        cdef int kind = ACTIVATIONS[name]
        like_x = (rows, width * (1 + gated))
        cdef const float* x_at = address(x, like_x)
        cdef const float* grad_at = address(grad, (rows, width))
        cdef float* out_at = address(out, (rows, width) if grad is None else like_x)
        with nogil:
            self.kernels.activate(x_at, grad_at, out_at, rows, width, kind, gated, threads)

    def cross_entropy(
        self, logits, const int64_t[::1] targets not None, losses not None, leads not None, bint with_gradient,
        int threads
    ):
        cdef int64_t rows, width, row
        rows, width = logits.shape
        require(targets.shape[0] == rows)
        for row in range(rows):
            if not 0 <= targets[row] < width:
                raise IndexError(f"the target {targets[row]} is outside the vocabulary of {width}")
        cdef float* logits_at = address(logits, (rows, width))
        cdef float* losses_at = address(losses, (rows,))
        cdef float* leads_at = address(leads, (rows,))
        with nogil:
            self.kernels.cross_entropy(logits_at, &targets[0], losses_at, leads_at, rows, width, with_gradient, threads)

    def rms_norm(self, x, gain, grad, out not None, grad_gains, int64_t dim, float epsilon, int threads):
        cdef int64_t rows, width, normed = gain.shape[0]
        rows, width = x.shape
        require(dim > 0 and normed % dim == 0 and normed <= width and (grad is None) == (grad_gains is None))
        cdef const float* x_at = address(x, (rows, width))
        cdef const float* gain_at = address(gain, (normed,))
        cdef const float* grad_at = address(grad, (rows, width))
        cdef float* out_at = address(out, (rows, width))
        cdef float* parts_at = address(grad_gains, ((rows + NORM_ROWS - 1) // NORM_ROWS, normed))
        with nogil:
            self.kernels.rms_norm(x_at, gain_at, grad_at, out_at, parts_at, rows, width, normed, dim, epsilon, threads)

    def linear(self, x, weight, bias, out not None, int threads):
        cdef int64_t rows = x.shape[0], width, depth
        width, depth = weight.shape
        cdef const float* x_at = address(x, (rows, depth))
        cdef const float* weight_at = address(weight, (width, depth))
        cdef const float* bias_at = address(bias, (width,))
        cdef float* out_at = address(out, (rows, width))
        with nogil:
            self.kernels.linear(x_at, weight_at, bias_at, out_at, rows, depth, width, threads)

    def muon(self, list tensors, tuple quintic, float rate, float decay, float momentum, int iterations, int threads):
        """`tensors` has the weight, the momentum and the gradient of each matrix."""
        memory = bytearray(len(tensors) * sizeof(MuonMatrix))
        cdef MuonMatrix* matrices = <MuonMatrix*><char*>memory
        cdef int failed
        for index, (weight, average, grad) in enumerate(tensors):
            rows, columns = shape = tuple(weight.shape)
            require(rows > 0 and columns > 0 and average is not None and grad is not None)
            matrices[index] = MuonMatrix(address(weight, shape), address(average, shape), address(grad, shape), rows, columns)
        cdef Muon job
        job.matrices, job.count, job.quintic, job.iterations = matrices, len(tensors), quintic, iterations
        job.rate, job.decay, job.momentum = rate, decay, momentum
        with nogil:
            failed = self.kernels.muon(&job, threads)
        if failed:
            raise MemoryError("no memory for Muon's buffers")
