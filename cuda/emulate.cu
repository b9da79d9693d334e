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
/* In place of exponents: a product of zero is never the largest, and one that is not finite is. */
constexpr int zero_exponent = -5000, special_exponent = 16000;

struct alignas(16) factors {
    double values[piece_cols];
    uint32_t exponents[piece_cols / 2]; /* two to a word */
    uint32_t signs;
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

/* One step of moebit_mma_step(). Adding a magnitude toward zero to `rounder`, whose last bit is the
 * grid's, cuts it and leaves its units in the low bits. */
struct step_grid {
    double rounder;

    __device__ step_grid(const moebit_mma_model &model, int top, float c)
    {
        top = max(top, c != 0 ? moebit_align_exponent(c, -126) : model.least_exponent);
        rounder = moebit_pow2_double(top - model.grid_bits + 52);
    }

    __device__ __forceinline__ double cut(double term) const
    {
        return copysign(__dadd_rz(fabs(term), rounder) - rounder, term);
    }

    __device__ __forceinline__ uint32_t units_of(double a, double b) const
    {
        return __double2loint(__fma_rz(fabs(a), fabs(b), rounder));
    }

    __device__ __forceinline__ double difference(uint32_t above, uint32_t below) const
    {
        const int high = __double2hiint(rounder);
        return __hiloint2double(high, above) - __hiloint2double(high, below);
    }
};

static __device__ __forceinline__ float cut_sum(const moebit_mma_model &model, double sum)
{
    if (!(fabs(sum) < 0x1p128))
        return moebit_canonical(static_cast<float>(sum));
    const uint32_t bits = moebit_bits(__double2float_rz(sum));
    return moebit_float(bits & ~0u << (23 - model.result_bits)) + 0.0f;
}

/* With 25 bits of grid or fewer, 32 products have fewer than 2^32 units. */
template <int words, int stride = 1>
static __device__ __forceinline__ float step(const moebit_mma_model &model, const factors &a,
                                             const factors &b, int first, float c)
{
    const auto column = [&](int i) { return 2 * (first + i / 2 * stride) + i % 2; };
    const int top = largest_exponent<words, stride>(a, b, first);
    if (top > special_exponent / 2) {
        double special = c;
#pragma unroll
        for (int i = 0; i < 2 * words; i++)
            special = fma(a.values[column(i)], b.values[column(i)], special);
        return cut_sum(model, special);
    }
    const step_grid grid(model, top, c);
    const uint32_t negative = a.signs ^ b.signs;
    uint32_t all = 0, below = 0;
#pragma unroll
    for (int i = 0; i < 2 * words; i++) {
        const uint32_t units = grid.units_of(a.values[column(i)], b.values[column(i)]);
        all += units;
        asm("{\n.reg .pred negative;\nsetp.ne.b32 negative, %2, 0;\n@negative add.u32 %0, %0, "
            "%1;\n}"
            : "+r"(below)
            : "r"(units), "r"(negative & 1u << column(i)));
    }
    return cut_sum(model, grid.difference(all - below, below) + grid.cut(c));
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
        const int largest = max(top, held_top); /* any grid leaves what is not finite as it is */
        const step_grid grid(model, largest > special_exponent / 2 ? 0 : largest, sum);
        sum = cut_sum(model, grid.cut(sum) + grid.cut(held[0]) + grid.cut(held[1]) +
                                 grid.cut(terms[0]) + grid.cut(terms[1]));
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

/* Element k of a run that starts at an even column. Returns its bit of the signs. */
static __device__ __forceinline__ uint32_t put(double *values, uint32_t *exponents, int k,
                                               moebit_factor factor)
{
    const int32_t high = __double2hiint(factor.value), magnitude = high & INT32_MAX;
    const uint32_t exponent = static_cast<uint16_t>(magnitude == 0            ? zero_exponent
                                                    : magnitude >= 0x7FF00000 ? special_exponent
                                                                              : factor.exponent);
    values[k] = factor.value;
    exponents[k / 2] = k % 2 == 0 ? exponent : exponents[k / 2] | exponent << 16;
    return static_cast<uint32_t>(high) >> 31 << k;
}

/* 32 columns of one row of a chunk, read 16 bytes at a time and moved to where row 0 has them. */
struct row_piece {
    const packing layout;
    uint4 words[MOEBIT_WARP + 4];
    int own_half;

    __device__ __forceinline__ row_piece(packing known, const uint8_t *chunk, row_place place,
                                         int first)
        : layout(known)
    {
        const int half = place.half;
        place.half = 0;
        const auto *from = reinterpret_cast<const uint4 *>(
            chunk + (has_nibbles(layout) ? code_word_offset(place.strip, 4 * place.line, 0)
                                         : element_offset(layout, place, first)));
#pragma unroll
        for (int i = 0; i < (layout == packing::bf16 ? 8 : 4); i++) {
            const int at = i / 4 * MOEBIT_WARP + i % 4;
            uint4 bits = __ldg(from + at);
            if (has_nibbles(layout) && first != 0)
                bits = {bits.z, bits.w, 0, 0};
            if (layout == packing::mxfp8)
                bits = {bits.x >> 8 * half, bits.y >> 8 * half, bits.z >> 8 * half,
                        bits.w >> 8 * half};
            if ((layout == packing::bf16 || layout == packing::fp8) && half != 0)
                bits = {bits.y, 0, bits.w, 0};
            words[at] = bits;
        }
        own_half = has_nibbles(layout) ? half : 0; /* their halves share a word in no simple way */
    }

    __device__ __forceinline__ float element(int k) const
    {
        return chunk_element(layout, reinterpret_cast<const uint8_t *>(words), {0, 0, 0, own_half},
                             k);
    }
};

/* From column `first` of a chunk. */
static __device__ __forceinline__ void decode_weights(packing layout, moebit_reading reading,
                                                      const uint8_t *chunk, row_place place,
                                                      int first, factors &piece)
{
    with_packing(layout, [&](packing known) {
        const row_piece own(known, chunk, place, first);
        const float scales[] = {chunk_block_scale(known, chunk, place, first),
                                chunk_block_scale(known, chunk, place, first + step_cols)};
        piece.signs = 0;
#pragma unroll
        for (int k = 0; k < piece_cols; k++)
            piece.signs |= put(piece.values, piece.exponents, k,
                               moebit_make_factor(format_of(known), reading, own.element(k),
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
            uint32_t signs = 0;
#pragma unroll
            for (int at = 0; at < vector_size; at++)
                signs |=
                    put(piece.values + k % piece_cols, piece.exponents + k % piece_cols / 2, at,
                        moebit_make_factor(a.format, reading, given.elements.at[at], given.scale));
            reinterpret_cast<uint8_t *>(&piece.signs)[k % piece_cols / vector_size] =
                static_cast<uint8_t>(signs);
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
               plan.model.term_products == term_products &&
               (term_products > 1 || plan.model.grid_bits <= 25);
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
