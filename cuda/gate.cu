/* The router's gate: tokens times a few rows of weights, both as the caller has them. */
#include "cuda/exact.cuh"
#include "cuda/gemm.cuh"
#include "cuda/tiled/multiply.cuh"

namespace moebit
{

constexpr int chain_tokens = 32, chain_rows = 16, chain_threads = 128;
constexpr int chain_stages = 4, stage_bytes = 512; /* of each row */

struct chain_stage {
    /* The weights' rows, then the tokens'. Padding spreads them over the banks. */
    uint8_t rows[chain_rows + chain_tokens][stage_bytes + 16];
};

/* A warp takes 16 tokens by 8 rows along all of K, so that the chain is the model's. */
template <bool fp16>
static __global__ void __launch_bounds__(chain_threads)
    chain_kernel(const __grid_constant__ moebit_gemm_job job, unsigned row_tiles)
{
    extern __shared__ __align__(16) uint8_t memory[];
    auto *stages = reinterpret_cast<chain_stage *>(memory);
    let_next_kernel_start();
    const int64_t first_token = int64_t{blockIdx.x / row_tiles} * chain_tokens;
    const int64_t first_row = int64_t{blockIdx.x % row_tiles} * chain_rows;
    const int tokens = static_cast<int>(moebit_least(job.routes - first_token, chain_tokens));
    const int rows = static_cast<int>(moebit_least(job.b.rows - first_row, chain_rows));
    const uint8_t *weights = job.b.plain.data + first_row * job.b.plain.data_stride;
    const uint8_t *x = job.a.data + first_token * job.a.data_stride;
    const int bytes = 2 * static_cast<int>(job.plan.depth);
    const int warp = static_cast<int>(threadIdx.x) / MOEBIT_WARP, lane = lane_index();

    const auto fetch = [&](int stage) {
        const int at = stage * stage_bytes + 16 * lane;
        const auto copy = [&](int first, int count, const uint8_t *from, int64_t stride) {
            for (int row = warp; row < count; row += chain_threads / MOEBIT_WARP)
                copy_16_bytes(
                    shared_address(stages[stage % chain_stages].rows[first + row] + 16 * lane),
                    from + row * stride + (at < bytes ? at : 0), at >= bytes);
        };
        if (stage * stage_bytes < bytes) {
            copy(0, rows, weights, job.b.plain.data_stride);
            copy(chain_rows, tokens, x, job.a.data_stride);
        }
        asm volatile("cp.async.commit_group;" ::: "memory");
    };
#pragma unroll 1
    for (int stage = 0; stage < chain_stages - 1; stage++)
        fetch(stage);
    if (first_token == 0) /* few tokens would wait for memory at every stage */
        for (int at = (chain_stages - 1) * stage_bytes + 128 * (threadIdx.x % 8); at < bytes;
             at += 1024)
            prefetch_to_l2(
                weights +
                min(static_cast<int>(threadIdx.x) / 8, rows - 1) * job.b.plain.data_stride + at);

    float sums[4] = {};
    const int own_token = 16 * (warp / 2), own_row = 8 * (warp % 2);
#pragma unroll 1
    for (int stage = 0; stage * stage_bytes < bytes; stage++) {
        asm volatile("cp.async.wait_group %0;" ::"n"(chain_stages - 2) : "memory");
        __syncthreads();
        fetch(stage + chain_stages - 1);
        if (own_token >= tokens)
            continue;
        const chain_stage &held = stages[stage % chain_stages];
        const uint32_t a =
            shared_address(held.rows[chain_rows + own_token + lane % 16] + lane / 16 * 16);
        const uint32_t b = shared_address(held.rows[own_row + lane % 8] + lane / 8 * 16);
#pragma unroll
        for (int at = 0; at < stage_bytes; at += 64) {
            const fragment two_steps = load_token_fragments(b + at);
            mma<fp16>(sums, load_token_fragments(a + at), two_steps.registers);
            mma<fp16>(sums, load_token_fragments(a + at + 32), two_steps.registers + 2);
        }
    }
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const int token = own_token + lane / 4 + i / 2 * 8, row = own_row + lane % 4 * 2 + i % 2;
        if (token < tokens && row < rows)
            job.d[(first_token + token) * job.d_stride + first_row + row] = sums[i];
    }
}

constexpr int exact_warps = 16;

/* Two sums of an 8 x 8 tile, on the tensor cores' double arithmetic. */
static __device__ __forceinline__ void add_products(interval (&sums)[2], double a, double b)
{
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64.rm {%0, %1}, {%4}, {%5}, {%0, %1};\n"
        "mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64.rp {%2, %3}, {%4}, {%5}, {%2, %3};"
        : "+d"(sums[0].lower), "+d"(sums[1].lower), "+d"(sums[0].upper), "+d"(sums[1].upper)
        : "d"(a), "d"(b));
}

/* Eight elements of any float type, as they are loaded. */
struct raw_vector {
    uint4 parts[2] = {};

    __device__ __forceinline__ void load(const moebit_operand &matrix, int64_t row, int first)
    {
        const bool wide = matrix.format == MOEBIT_FORMAT_FP32;
        const uint4 *from = reinterpret_cast<const uint4 *>(matrix.data + row * matrix.data_stride +
                                                            first * (wide ? 4 : 2));
        parts[0] = __ldg(from);
        if (wide)
            parts[1] = __ldg(from + 1);
    }

    __device__ __forceinline__ vector widen(moebit_format format) const
    {
        if (format == MOEBIT_FORMAT_FP32)
            return *reinterpret_cast<const vector *>(parts);
        return format == MOEBIT_FORMAT_BF16 ? unpack_bf16(parts[0]) : unpack_f16(parts[0]);
    }
};

/* A block has 8 `side` tokens by as many rows. An exact sum has no order, so its warps share K. */
template <int side>
static __global__ void __launch_bounds__(exact_warps *MOEBIT_WARP)
    exact_kernel(const __grid_constant__ moebit_gemm_job job, unsigned row_tiles)
{
    extern __shared__ __align__(16) uint8_t memory[];
    auto *parts = reinterpret_cast<interval(*)[8 * side][8 * side]>(memory);
    let_next_kernel_start();
    const int64_t first_token = int64_t{blockIdx.x / row_tiles} * 8 * side;
    const int64_t first_row = int64_t{blockIdx.x % row_tiles} * 8 * side;
    const int warp = static_cast<int>(threadIdx.x) / MOEBIT_WARP, line = lane_index() / 4;
    constexpr int warp_cols = 4 * vector_size;
    struct operands {
        raw_vector a[side], b[side];
    };
    const auto load = [&](int first) {
        operands next;
        first += lane_index() % 4 * vector_size;
#pragma unroll
        for (int i = 0; i < side && first < job.plan.depth; i++) {
            next.a[i].load(job.a, moebit_least(first_token + 8 * i + line, job.routes - 1), first);
            next.b[i].load(job.b.plain, moebit_least(first_row + 8 * i + line, job.b.rows - 1),
                           first);
        }
        return next;
    };
    if (first_token == 0 && job.b.plain.format == MOEBIT_FORMAT_FP32)
        for (int first = (warp + exact_warps) * warp_cols; first < job.plan.depth;
             first += exact_warps * warp_cols)
            prefetch_to_l2(job.b.plain.data +
                           moebit_least(first_row + lane_index() % (8 * side), job.b.rows - 1) *
                               job.b.plain.data_stride +
                           4 * first);
    interval sums[side][side][2] = {};
    operands next = load(warp * warp_cols);
#pragma unroll 1
    for (int first = warp * warp_cols; first < job.plan.depth; first += exact_warps * warp_cols) {
        vector a[side], b[side];
#pragma unroll
        for (int i = 0; i < side; i++) {
            a[i] = next.a[i].widen(job.a.format);
            b[i] = next.b[i].widen(job.b.plain.format);
        }
        next = load(first + exact_warps * warp_cols);
#pragma unroll
        for (int k = 0; k < vector_size; k++)
#pragma unroll
            for (int i = 0; i < side * side; i++)
                add_products(sums[i / side][i % side], a[i / side].at[k], b[i % side].at[k]);
    }
#pragma unroll
    for (int i = 0; i < 2 * side * side; i++)
        parts[warp][i / 2 / side * 8 + line][i / 2 % side * 8 + lane_index() % 4 * 2 + i % 2] =
            sums[i / 2 / side][i / 2 % side][i % 2];
    __syncthreads();
    const int y = threadIdx.x / (8 * side), x = threadIdx.x % (8 * side);
    if (y >= 8 * side || first_token + y >= job.routes || first_row + x >= job.b.rows)
        return;
    interval sum = {};
#pragma unroll
    for (int part = 0; part < exact_warps; part++)
        sum.add(parts[part][y][x]);
    job.d[(first_token + y) * job.d_stride + first_row + x] =
        sum.decides() ? round_exact_sum(sum.upper)
                      : exact_chain(job, first_token + y, 0, first_row + x, 0, job.plan.depth);
}

static bool is_aligned_float(const moebit_operand &matrix)
{
    return (matrix.format == MOEBIT_FORMAT_BF16 || matrix.format == MOEBIT_FORMAT_FP16 ||
            matrix.format == MOEBIT_FORMAT_FP32) &&
           aligned(matrix.data, matrix.data_stride);
}

bool gate_gemm(moebit_context *context, const moebit_gemm_job &job)
{
    const moebit_dot_plan &plan = job.plan;
    if (job.b.packed || job.paired || job.c || job.offsets || job.routes_per_row != 1 ||
        !is_aligned_float(job.a) || !is_aligned_float(job.b.plain) || plan.slice < plan.depth ||
        plan.depth % vector_size != 0 || plan.depth > INT32_MAX / 8 ||
        moebit_ceil_div(job.routes, 8) * moebit_ceil_div(job.b.rows, 8) > INT32_MAX)
        return false;
    const auto run = [&](auto kernel, int tokens, int rows, int threads, size_t shared_bytes) {
        const int64_t row_tiles = moebit_ceil_div(job.b.rows, rows);
        launch(context, kernel,
               {row_tiles * moebit_ceil_div(job.routes, tokens), threads, shared_bytes}, job,
               static_cast<unsigned>(row_tiles));
        state_of(context)->after_gate = true;
        return true;
    };
    if (plan.accumulate == MOEBIT_ACCUMULATE_EXACT) {
        const int side =
            job.routes * job.b.rows <= 128 * state_of(context)->multiprocessors ? 8 : 16;
        return run(side == 8 ? exact_kernel<1> : exact_kernel<2>, side, side,
                   exact_warps * MOEBIT_WARP, exact_warps * side * side * sizeof(interval));
    }
    const bool fp16 = job.a.format == MOEBIT_FORMAT_FP16;
    return job.a.format == job.b.plain.format &&
           is_own_16_bit_model(context, plan, fp16 ? MOEBIT_READ_NATIVE : MOEBIT_READ_AS_BF16) &&
           run(fp16 ? chain_kernel<true> : chain_kernel<false>, chain_tokens, chain_rows,
               chain_threads, chain_stages * sizeof(chain_stage));
}

} // namespace moebit
