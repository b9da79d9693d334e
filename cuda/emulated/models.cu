/* Any model, in double arithmetic but with few instructions to a product, and the choice of a
 * kernel. A thread decodes a piece of its own row, and multiplies it by each route's. */
#include "cuda/emulated/kernel.cuh"
#include "cuda/step_grid.cuh"

namespace moebit::emulated
{

struct alignas(16) factors {
    double values[piece_cols];
    uint32_t exponents[piece_cols / 2]; /* two to a word */
    uint32_t negative, nonzero;         /* a bit for each column */
};

/* The columns come in order. */
static __device__ __forceinline__ void put_factor(factors &to, int k, moebit_factor factor)
{
    const uint32_t exponent = factor.value == 0 ? zero_exponent : factor.exponent;
    to.values[k] = factor.value;
    to.exponents[k / 2] =
        k % 2 == 0 ? exponent : __byte_perm(to.exponents[k / 2], exponent, 0x5410);
    to.negative |= static_cast<uint32_t>(__double2hiint(factor.value)) >> 31 << k;
    to.nonzero |= factor.value == 0 ? 0 : 1u << k;
}

/* Over the words first, first + stride, ... of the exponents. */
template <int words, int stride = 1>
static __device__ __forceinline__ int largest_exponent(const factors &a, const factors &b,
                                                       int first)
{
    uint32_t pairs[2] = {0x80008000u, 0x80008000u};
#pragma unroll
    for (int i = 0; i < words; i++)
        pairs[i % 2] = __viaddmax_s16x2(a.exponents[first + i * stride],
                                        b.exponents[first + i * stride], pairs[i % 2]);
    const uint32_t pair = __vimax3_s16x2(pairs[0], pairs[1], pairs[1]);
    return max(static_cast<int>(pair) >> 16, int{static_cast<int16_t>(pair)});
}

/* Adding a term downward to a sum whose last bit is the grid's cuts it, but leaves a negative one a
 * unit too low unless it lies on the grid. Times `nudge` none does, and none passes a point of the
 * grid. So a unit is added for each negative term, and a product takes one instruction. */
constexpr double nudge = 1 + 0x1p-40;

/* `a` has been nudged. */
template <int words, int stride = 1>
static __device__ __forceinline__ float step(const moebit_mma_model &model, const factors &a,
                                             const factors &b, int first, float c)
{
    const auto column = [&](int i) { return 2 * (first + i / 2 * stride) + i % 2; };
    const step_grid grid(model, largest_exponent<words, stride>(a, b, first), c);
    uint32_t columns = 0;
#pragma unroll
    for (int i = 0; i < 2 * words; i++)
        columns |= 1u << column(i);
    const int negatives =
        __popc((a.negative ^ b.negative) & a.nonzero & b.nonzero & columns) + (c < 0);
    const int middle = __double2hiint(grid.rounder) + (1 << 19); /* of its binade */
    const double base = __hiloint2double(middle, 0);
    double sums[2] = {__hiloint2double(middle, negatives), __fma_rd(c, nudge, base)};
#pragma unroll
    for (int i = 0; i < 2 * words; i++) /* two sums, so that neither waits for itself */
        sums[i % 2] = __fma_rd(a.values[column(i)], b.values[column(i)], sums[i % 2]);
    return cut_sum(model, fma(base, -2.0, sums[0]) + sums[1]);
}

template <moebit_reading reading_, int products> struct model_chain {
    static constexpr moebit_reading reading = reading_;
    float sum;

    __device__ __forceinline__ void add(const moebit_dot_plan &plan, const factors &a,
                                        const factors &b, int)
    {
        if constexpr (reading == MOEBIT_READ_AS_FP16) {
            sum += step<8, 2>(plan.model, a, b, 1, step<8, 2>(plan.model, a, b, 0, 0));
        } else {
#pragma unroll
            for (int k = 0; k < piece_cols; k += products)
                sum = step<products / 2>(plan.model, a, b, k / 2, sum);
        }
    }
};

/* A step spans two pieces or three, whose terms wait for the last. */
struct grouped_chain {
    static constexpr moebit_reading reading = MOEBIT_READ_GROUPED;
    double terms[MOEBIT_LONG_STEP / MOEBIT_FP4_GROUP];
    int count, top;
    float sum;

    __device__ __forceinline__ void add(const moebit_dot_plan &plan, const factors &a,
                                        const factors &b, int first)
    {
        double own[2] = {};
#pragma unroll
        for (int k = 0; k < piece_cols; k++)
            own[k / MOEBIT_FP4_GROUP] = fma(a.values[k], b.values[k], own[k / MOEBIT_FP4_GROUP]);
        top = max(largest_exponent<piece_cols / 2>(a, b, 0), count == 0 ? zero_exponent : top);
        terms[count++] = own[0];
        terms[count++] = own[1];
        if (first + piece_cols < fp4_step_end(plan, first))
            return;
        const step_grid grid(plan.model, top, sum);
        double total = grid.cut(sum);
        while (count > 0)
            total += grid.cut(terms[--count]);
        sum = cut_sum(plan.model, total);
    }
};

static __device__ __forceinline__ void read_row(packing known, const piece &at, row_place place,
                                                float *elements, float *scales)
{
    if (at.is_slab(known)) {
        const slab_row own(known, at, place);
#pragma unroll
        for (int k = 0; k < piece_cols; k += 2) {
            const float2 pair = own.pair(k);
            elements[k] = pair.x, elements[k + 1] = pair.y;
        }
        scales[0] = own.block_scale(0), scales[1] = own.block_scale(step_cols);
        return;
    }
    const row_piece own(known, at.chunk, place, at.in_chunk);
#pragma unroll
    for (int k = 0; k < piece_cols; k++)
        elements[k] = own.element(k);
    scales[0] = own.scales[0], scales[1] = own.scales[1];
}

template <typename Chain> struct row_chains {
    static constexpr moebit_reading reading = Chain::reading;
    static constexpr bool splits = reading != MOEBIT_READ_GROUPED;
    static constexpr int routes = 32, unrolled = 4, blocks = 3;

    struct window {
        factors pieces[routes][window_pieces];
    };

    Chain chains[routes];

    static __device__ __forceinline__ int route(int i)
    {
        return i;
    }

    static __device__ __forceinline__ row_place place(int)
    {
        return place_of(0, false, lane_index());
    }

    static __device__ __forceinline__ void put(window &tokens, int route, int k,
                                               const moebit_factor (&given)[vector_size])
    {
        factors &to = tokens.pieces[route][k / piece_cols];
        k %= piece_cols;
        factors own = {};
#pragma unroll
        for (int i = 0; i < vector_size; i++) {
            put_factor(own, i, given[i]);
            to.values[k + i] = own.values[i] * (reading == MOEBIT_READ_GROUPED ? 1 : nudge);
        }
        *reinterpret_cast<uint4 *>(to.exponents + k / 2) = {own.exponents[0], own.exponents[1],
                                                            own.exponents[2], own.exponents[3]};
        reinterpret_cast<uint8_t *>(&to.negative)[k / vector_size] =
            static_cast<uint8_t>(own.negative);
        reinterpret_cast<uint8_t *>(&to.nonzero)[k / vector_size] =
            static_cast<uint8_t>(own.nonzero);
    }

    __device__ __forceinline__ void start(int i)
    {
        chains[i] = {};
    }

    __device__ __forceinline__ void add(const moebit_dot_plan &plan, const window &tokens,
                                        const piece &at)
    {
        factors weights;
        with_packing(at.layout, [&](packing known) {
            float elements[piece_cols], scales[piece_cols / step_cols];
            read_row(known, at, place(0), elements, scales);
            weights.negative = weights.nonzero = 0;
#pragma unroll
            for (int k = 0; k < piece_cols; k++)
                put_factor(weights, k,
                           moebit_make_factor(format_of(known), reading, elements[k],
                                              scales[k / step_cols]));
        });
        float next = chains[0].sum; /* read ahead, since the chains are in local memory */
#pragma unroll 1
        for (int i = 0; i < at.routes; i++) {
            const float sum = next;
            next = chains[(i + 1) % routes].sum;
            chains[i].sum = sum;
            chains[i].add(plan, tokens.pieces[i][at.index()], weights, at.first);
        }
    }

    template <typename WayBack> __device__ __forceinline__ float end(int i, WayBack)
    {
        const float chain = chains[i].sum;
        start(i);
        return chain;
    }
};

template <moebit_reading reading, int products>
static void run_steps(moebit_context *context, const moebit_gemm_job &job)
{
    run<row_chains<model_chain<reading, products>>>(
        context, job,
        reading == MOEBIT_READ_AS_FP16 ? path::emulated_lowered : path::emulated_steps);
}

static void run_groups(moebit_context *context, const moebit_gemm_job &job)
{
    run<row_chains<grouped_chain>>(context, job,
                                   job.plan.tile ? path::emulated_long : path::emulated_groups);
}

} // namespace moebit::emulated

namespace moebit
{

gemm_kernel *emulation_of(const moebit_context *context, const moebit_gemm_job &job)
{
    using namespace emulated;
    const moebit_dot_plan &plan = job.plan;
    const bool whole = job.split.warps == 0;
    const auto is = [&](moebit_reading reading, int products) {
        return plan.reading == reading && plan.model.products == products &&
               plan.model.term_products == 1 && plan.model.grid_bits <= 25;
    };
    if ((job.routes / 16 + job.b.experts) * packed_shape(job.b).groups > INT32_MAX ||
        plan.depth > INT32_MAX / 2 || (!whole && plan.slice < plan.depth))
        return nullptr;
    if (plan.accumulate == MOEBIT_ACCUMULATE_EXACT)
        return whole ? run_exact : nullptr;
    if (plan.reading == MOEBIT_READ_GROUPED)
        return whole ? run_groups : nullptr;
    /* The lanes of the FP8 layout hold columns of both of Ampere's steps. */
    if (is_own_16_bit_model(context, plan, MOEBIT_READ_AS_BF16) &&
        (plan.model.products == step_cols || packing_of(job.b) != packing::fp8))
        return run_own;
    if (plan.reading == MOEBIT_READ_AS_FP16 && state_of(context)->uses_sm90 &&
        packing_of(job.b) == packing::fp8)
        return run_own_lowered;
    return is(MOEBIT_READ_AS_BF16, 8)    ? run_steps<MOEBIT_READ_AS_BF16, 8>
           : is(MOEBIT_READ_AS_BF16, 16) ? run_steps<MOEBIT_READ_AS_BF16, 16>
           : is(MOEBIT_READ_NATIVE, 16)  ? run_steps<MOEBIT_READ_NATIVE, 16>
           : is(MOEBIT_READ_NATIVE, 32)  ? run_steps<MOEBIT_READ_NATIVE, 32>
           : is(MOEBIT_READ_AS_FP16, 32) ? run_steps<MOEBIT_READ_AS_FP16, 32>
                                         : nullptr;
}

} // namespace moebit
