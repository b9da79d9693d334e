/* Any model on packed weights, in double arithmetic but with few instructions to a product.
 *
 * A thread decodes 32 elements of its own row of the weights, and multiplies them by up to 16
 * routes' tokens, which the block has decoded into shared memory. */
#include "cuda/exact.cuh"
#include "cuda/gemm.cuh"
#include "cuda/run_bounds.cuh"

namespace moebit
{

constexpr int tile_routes = 16;
constexpr int piece_cols = 32;
constexpr int staged_cols = 4 * piece_cols;
constexpr int16_t zero_exponent = -10000; /* so that a product of zero is never the largest */

struct alignas(16) factors {
    double values[piece_cols];
    uint32_t exponents[piece_cols / 2]; /* two to a word */
};

/* Over the words first, first + stride, ... of the exponents. */
template <int words, int stride = 1>
static __device__ __forceinline__ int largest_exponent(const factors &a, const factors &b,
                                                       int first)
{
    uint32_t pair = 0x80008000u;
#pragma unroll
    for (int i = 0; i < words; i++)
        pair = __viaddmax_s16x2(a.exponents[first + i * stride], b.exponents[first + i * stride],
                                pair);
    return max(static_cast<int>(pair) >> 16, int{static_cast<int16_t>(pair)});
}

/* moebit_mma_step(). Terms of each sign are added toward zero to a number whose last bit is the
 * grid's, which cuts them; infinities and NaN take care of themselves. */
class step_sum
{
    double above, below;

  public:
    __device__ step_sum(const moebit_mma_model &model, int top, float c)
    {
        top = max(top, c != 0 ? moebit_align_exponent(c, -126) : model.least_exponent);
        above = moebit_pow2_double(top - model.grid_bits + 52);
        below = -above;
        add(c, 1);
    }

    __device__ __forceinline__ void add(double a, double b)
    {
        asm("{\n.reg .pred negative;\nsetp.ne.b32 negative, %4, 0;\n"
            "@!negative fma.rz.f64 %0, %2, %3, %0;\n@negative fma.rz.f64 %1, %2, %3, %1;\n}"
            : "+d"(above), "+d"(below)
            : "d"(a), "d"(b), "r"((__double2hiint(a) ^ __double2hiint(b)) & MOEBIT_SIGN_BIT));
    }

    __device__ float cut(const moebit_mma_model &model) const
    {
        const double sum = above + below;
        if (!(fabs(sum) < 0x1p128))
            return moebit_canonical(static_cast<float>(sum));
        const uint32_t bits = moebit_bits(__double2float_rz(sum));
        return moebit_float(bits & ~0u << (23 - model.result_bits)) + 0.0f;
    }
};

template <int words, int stride = 1>
static __device__ __forceinline__ float step(const moebit_mma_model &model, const factors &a,
                                             const factors &b, int first, float c)
{
    step_sum sum(model, largest_exponent<words, stride>(a, b, first), c);
#pragma unroll
    for (int i = 0; i < 2 * words; i++) {
        const int k = 2 * (first + i / 2 * stride) + i % 2;
        sum.add(a.values[k], b.values[k]);
    }
    return sum.cut(model);
}

/* A chain takes its pieces in turn; `second` tells which of a span's two. */
template <moebit_reading reading_, int products> struct model_chain {
    static constexpr moebit_reading reading = reading_;
    float sum;

    __device__ __forceinline__ void add(const moebit_mma_model &model, const factors &a,
                                        const factors &b, bool)
    {
        if constexpr (reading == MOEBIT_READ_AS_FP16) {
            sum += step<8, 2>(model, a, b, 1, step<8, 2>(model, a, b, 0, 0));
        } else {
#pragma unroll
            for (int k = 0; k < piece_cols; k += products)
                sum = step<products / 2>(model, a, b, k / 2, sum);
        }
    }

    template <typename Exact> __device__ float end(Exact) const
    {
        return sum;
    }
};

struct grouped_chain {
    static constexpr moebit_reading reading = MOEBIT_READ_GROUPED;
    double held[2]; /* the first piece's terms */
    int held_top;
    float sum;

    __device__ __forceinline__ void add(const moebit_mma_model &model, const factors &a,
                                        const factors &b, bool second)
    {
        double terms[2] = {};
#pragma unroll
        for (int k = 0; k < piece_cols; k++)
            terms[k / MOEBIT_FP4_GROUP] =
                fma(a.values[k], b.values[k], terms[k / MOEBIT_FP4_GROUP]);
        const int top = largest_exponent<piece_cols / 2>(a, b, 0);
        if (!second) {
            *this = {{terms[0], terms[1]}, top, sum};
            return;
        }
        step_sum total(model, max(top, held_top), sum);
        for (const double term : {held[0], held[1], terms[0], terms[1]})
            total.add(term, 1);
        sum = total.cut(model);
    }

    template <typename Exact> __device__ float end(Exact) const
    {
        return sum;
    }
};

struct interval_chain {
    static constexpr moebit_reading reading = MOEBIT_READ_NATIVE;
    interval sum;

    __device__ __forceinline__ void add(const moebit_mma_model &, const factors &a,
                                        const factors &b, bool)
    {
#pragma unroll
        for (int k = 0; k < piece_cols; k++)
            sum.add_product(a.values[k], b.values[k]);
    }

    template <typename Exact> __device__ float end(Exact way_back) const
    {
        return sum.decides() ? round_exact_sum(sum.upper) : way_back();
    }
};

static __device__ __forceinline__ void put(double *values, uint32_t *exponents, int k,
                                           moebit_factor factor)
{
    const uint32_t exponent =
        static_cast<uint16_t>(factor.value == 0 ? zero_exponent : factor.exponent);
    values[k] = factor.value;
    exponents[k / 2] = k % 2 == 0 ? exponent : exponents[k / 2] | exponent << 16;
}

/* From column `first` of a chunk. */
static __device__ __forceinline__ void decode_weights(packing layout, moebit_reading reading,
                                                      const uint8_t *chunk, row_place place,
                                                      int first, factors &piece)
{
    with_packing(layout, [&](packing known) {
        /* A later piece lies as the first does, further on. */
        const int later = has_nibbles(known) ? code_word_offset(0, 0, first / step_cols)
                                             : element_offset(known, {}, first);
        const float scales[] = {chunk_block_scale(known, chunk, place, first),
                                chunk_block_scale(known, chunk, place, first + step_cols)};
#pragma unroll
        for (int k = 0; k < piece_cols; k++)
            put(piece.values, piece.exponents, k,
                moebit_make_factor(format_of(known), reading,
                                   chunk_element(known, chunk + later, place, k),
                                   scales[k / step_cols]));
    });
}

/* A thread takes eight columns of a route at a time. */
static __device__ __forceinline__ void decode_tokens(const moebit_gemm_job &job,
                                                     moebit_reading reading, const int64_t *rows,
                                                     int routes, int first,
                                                     factors (*tokens)[staged_cols / piece_cols])
{
    constexpr int lanes = staged_cols / vector_size;
    const int k = static_cast<int>(threadIdx.x) % lanes * vector_size;
    with_known_format(job.a, [&](const moebit_operand &a) {
#pragma unroll 1
        for (int i = static_cast<int>(threadIdx.x) / lanes; i < routes; i += group_rows / lanes) {
            const scaled_vector given =
                first + k < job.plan.depth ? load_scaled(a, rows[i], first + k) : scaled_vector{};
            factors &piece = tokens[i][k / piece_cols];
#pragma unroll
            for (int at = 0; at < vector_size; at++)
                put(piece.values + k % piece_cols, piece.exponents + k % piece_cols / 2, at,
                    moebit_make_factor(a.format, reading, given.elements.at[at], given.scale));
        }
    });
}

/* Expert e's tiles are numbered from this, which leaves it enough of them. */
static __device__ int64_t first_tile(const moebit_gemm_job &job, int64_t expert)
{
    return moebit_gemm_offset(&job, expert) / tile_routes + expert;
}

template <typename Chain>
static __global__ void __launch_bounds__(group_rows, 4)
    emulating_kernel(const __grid_constant__ moebit_gemm_job job)
{
    __shared__ factors tokens[tile_routes][staged_cols / piece_cols];
    __shared__ int64_t own_routes[tile_routes], a_rows[tile_routes];
    __shared__ float token_scales[tile_routes];
    const packed_shape shape(job.b);
    const int64_t tile = blockIdx.x / shape.groups;
    const int64_t expert =
        last_expert_that(job, [&](int64_t e) { return first_tile(job, e) <= tile; });
    const int64_t position =
        moebit_gemm_offset(&job, expert) + (tile - first_tile(job, expert)) * tile_routes;
    const int routes = static_cast<int>(
        moebit_least(moebit_gemm_offset(&job, expert + 1) - position, tile_routes));
    if (routes <= 0)
        return;
    const int thread = static_cast<int>(threadIdx.x);
    if (thread < routes) {
        own_routes[thread] = moebit_gemm_route(&job, position + thread);
        a_rows[thread] = own_routes[thread] / job.routes_per_row;
    }
    const row_place place = place_of(0, false, blockIdx.x % shape.groups * group_rows + thread);
    const int64_t col = row_at(job.b.rows, job.b.gated, place);
    const uint8_t *chunks = chunk_at(job.b, expert, place.unit, 0);
    const int width = chunk_width(shape.layout), depth = static_cast<int>(job.plan.depth);

    Chain chains[tile_routes];
    moebit_dot_totals totals[tile_routes];
#pragma unroll 1
    for (int i = 0; i < routes; i++) {
        chains[i] = {};
        totals[i] = {};
    }
    int chain_start = 0;
#pragma unroll 1
    for (int first = 0; first < moebit_round_up(depth, MOEBIT_DOT_SPAN); first += piece_cols) {
        const int64_t chunk_stride = group_units * shape.unit_bytes;
        const uint8_t *chunk = chunks + first / width * chunk_stride;
        if (first + 4 * width < depth && 128 * lane_index() < shape.unit_bytes)
            prefetch_to_l2(chunk + 4 * chunk_stride + 128 * lane_index());
        if (first % staged_cols == 0) {
            __syncthreads();
            decode_tokens(job, Chain::reading, a_rows, routes, first, tokens);
            if (thread < routes)
                token_scales[thread] =
                    job.plan.promoted ? moebit_operand_interval_scale(&job.a, a_rows[thread], first)
                                      : 1.0f;
            __syncthreads();
        }
        factors weights;
        decode_weights(shape.layout, Chain::reading, chunk, place, first % width, weights);
        const bool second = first % MOEBIT_DOT_SPAN != 0;
#pragma unroll 1
        for (int i = 0; i < routes; i++) {
            Chain chain = chains[i];
            chain.add(job.plan.model, tokens[i][first % staged_cols / piece_cols], weights, second);
            chains[i] = chain;
        }
        const int end = min(first + piece_cols, depth);
        if (!second || !moebit_dot_ends_chain(&job.plan, end))
            continue;
        const float weight_scale = chunk_interval_scale(shape.layout, chunk, place);
#pragma unroll 1
        for (int i = 0; i < routes && col < job.b.rows; i++) {
            const float chain = chains[i].end(
                [&] { return exact_chain(job, a_rows[i], expert, col, chain_start, end); });
            moebit_dot_add_chain(&job.plan, &totals[i], chain, end,
                                 {token_scales[i], weight_scale});
            chains[i] = {};
        }
        chain_start = end;
    }
#pragma unroll 1
    for (int i = 0; i < routes && col < job.b.rows; i++)
        job.d[own_routes[i] * job.d_stride + col] = moebit_canonical(totals[i].slices);
}

using emulation = void (*)(moebit_gemm_job);

static emulation choose_kernel(const moebit_dot_plan &plan)
{
    const auto is = [&](moebit_reading reading, int products, int term_products = 1) {
        return plan.reading == reading && plan.model.products == products &&
               plan.model.term_products == term_products;
    };
    if (plan.accumulate == MOEBIT_ACCUMULATE_EXACT)
        return emulating_kernel<interval_chain>;
    if (is(MOEBIT_READ_GROUPED, MOEBIT_DOT_SPAN, MOEBIT_FP4_GROUP))
        return emulating_kernel<grouped_chain>;
    if (is(MOEBIT_READ_AS_BF16, 8))
        return emulating_kernel<model_chain<MOEBIT_READ_AS_BF16, 8>>;
    if (is(MOEBIT_READ_AS_BF16, 16))
        return emulating_kernel<model_chain<MOEBIT_READ_AS_BF16, 16>>;
    if (is(MOEBIT_READ_NATIVE, 16))
        return emulating_kernel<model_chain<MOEBIT_READ_NATIVE, 16>>;
    if (is(MOEBIT_READ_NATIVE, 32))
        return emulating_kernel<model_chain<MOEBIT_READ_NATIVE, 32>>;
    if (is(MOEBIT_READ_AS_FP16, 32))
        return emulating_kernel<model_chain<MOEBIT_READ_AS_FP16, 32>>;
    return nullptr;
}

bool emulate_gemm(moebit_context *context, const moebit_gemm_job &job)
{
    const emulation kernel = choose_kernel(job.plan);
    const int64_t blocks = (job.routes / tile_routes + job.b.experts) * packed_shape(job.b).groups;
    if (!kernel || blocks > INT32_MAX || job.plan.depth > INT32_MAX / 2)
        return false;
    launch(context, kernel, {blocks, group_rows}, job);
    return true;
}

} // namespace moebit
