/* The chains that this GPU's tensor cores can compute: its own 16-bit one, and exact sums, which
 * its FP64 instruction rounds down and up. */
#include "cuda/emulated/kernel.cuh"
#include "cuda/tiled/multiply.cuh"

namespace moebit::emulated
{

/* A thread's sums are in the instruction's order, by eight routes and then by strip. */
template <int n> struct fragment_sums {
    static constexpr int routes = n, unrolled = n;

    static __device__ __forceinline__ int route(int i)
    {
        return i / 8 * 8 + 2 * (lane_index() % 4) + i % 2;
    }

    static __device__ __forceinline__ row_place place(int i)
    {
        return {0, i / 4 % 2, lane_index() / 4, i / 2 % 2};
    }
};

template <typename Act>
static __device__ __forceinline__ void each_slab_pair(packing known, const piece &at, Act act)
{
#pragma unroll
    for (int i = 0; i < 2 * unit_strips; i++) {
        const int strip = i / 2, half = i % 2;
        const slab_row own(known, at, {0, strip, lane_index() / 4, half});
#pragma unroll
        for (int pair = 0; pair < lane_piece::pairs; pair++) {
            const float2 both = own.pair(lane_piece::column(known, lane_index() % 4, pair));
            act(strip, half, pair, both.x, both.y, own.block_scale(pair / 2 * step_cols));
        }
    }
}

/* Calls act(strip, half, pair, first, second, scale) for each of the lane's pairs of elements. */
template <typename Act> static __device__ __forceinline__ void each_pair(const piece &at, Act act)
{
    with_packing(at.layout, [&](packing known) {
        if (at.is_slab(known))
            return each_slab_pair(known, at, act);
#pragma unroll
        for (int strip = 0; strip < unit_strips; strip++) {
            const lane_piece own(known, at.chunk, strip, at.in_chunk);
#pragma unroll
            for (int i = 0; i < 2 * lane_piece::pairs; i++) {
                const int half = i % 2, pair = i / 2;
                const int block = chunk_blocks(known) == chunk_steps ? pair / 2 * step_cols : 0;
                act(strip, half, pair, own.element(half, pair, 0), own.element(half, pair, 1),
                    chunk_block_scale(known, at.chunk, {0, strip, lane_index() / 4, half},
                                      at.in_chunk + block));
            }
        }
    });
}

/* Of the token that meets a lane's pair, in its window. */
static __device__ __forceinline__ int token_column(const piece &at, int pair)
{
    return at.index() * piece_cols + lane_piece::column(at.layout, lane_index() % 4, pair);
}

/* A lowered step is two FP16 ones from zero. In the FP8 layout they take a lane's pairs in turn. */
template <moebit_reading reading_> struct own_chains : fragment_sums<32> {
    static constexpr moebit_reading reading = reading_;
    static constexpr bool splits = true, lowered = reading == MOEBIT_READ_AS_FP16;
    static constexpr int blocks = 2;

    struct alignas(16) window {
        uint32_t pairs[routes][window_cols / 2 + 4]; /* the spare ones spread it over the banks */
    };

    float sums[routes];

    static __device__ __forceinline__ void put(window &tokens, int route, int k,
                                               const moebit_factor (&factors)[vector_size])
    {
        vector values;
#pragma unroll
        for (int i = 0; i < vector_size; i++)
            values.at[i] = static_cast<float>(factors[i].value);
        *reinterpret_cast<uint4 *>(&tokens.pairs[route][k / 2]) =
            lowered ? pack_f16(values) : pack_bf16(values);
    }

    __device__ __forceinline__ void start(int i)
    {
        sums[i] = 0;
    }

    __device__ __forceinline__ void add(const moebit_dot_plan &, const window &tokens,
                                        const piece &at)
    {
        const auto in_steps = [](int pair) { return lowered ? pair % 2 * 2 + pair / 2 : pair; };
        piece known = at;
        known.layout = lowered ? packing::fp8 : at.layout;
        fragment a[unit_strips][2];
        each_pair(
            known, [&](int strip, int half, int pair, float first, float second, float scale) {
                a[strip][in_steps(pair) / 2].registers[in_steps(pair) % 2 * 2 + half] =
                    lowered ? f16_pair(first, second) : bf16_pair(first * scale, second * scale);
            });
#pragma unroll
        for (int j = 0; j < routes / 8; j++) {
            if (j > 0 && 8 * j >= at.routes)
                break;
            uint32_t b[lane_piece::pairs];
#pragma unroll
            for (int pair = 0; pair < lane_piece::pairs; pair++)
                b[in_steps(pair)] =
                    tokens.pairs[8 * j + lane_index() / 4][token_column(known, pair) / 2];
            float step[8] = {};
#pragma unroll
            for (int i = 0; i < 2 * unit_strips; i++)
                mma<lowered>((lowered ? step : &sums[8 * j]) + i % 2 * 4, a[i % 2][i / 2],
                             &b[i / 2 * 2]);
            if constexpr (lowered)
#pragma unroll
                for (int i = 0; i < 8; i++)
                    sums[8 * j + i] += step[i];
        }
    }

    template <typename WayBack> __device__ __forceinline__ float end(int i, WayBack)
    {
        const float chain = sums[i];
        start(i);
        return chain;
    }
};

#if __CUDA_ARCH__ >= 900
#define MOEBIT_DMMA(rounding, bound)                                                         \
    asm("mma.sync.aligned.m16n8k4.row.col" rounding ".f64.f64.f64.f64 {%0, %1, %2, %3}, "    \
        "{%4, %5}, {%6}, {%0, %1, %2, %3};"                                                  \
        : "+d"(sums[0].bound), "+d"(sums[1].bound), "+d"(sums[2].bound), "+d"(sums[3].bound) \
        : "d"(upper_row), "d"(lower_row), "d"(token))
#else
#define MOEBIT_DMMA(rounding, bound)                                                         \
    asm("mma.sync.aligned.m8n8k4.row.col" rounding ".f64.f64.f64.f64 {%0, %1}, {%4}, {%6}, " \
        "{%0, %1};\nmma.sync.aligned.m8n8k4.row.col" rounding ".f64.f64.f64.f64 {%2, %3}, "  \
        "{%5}, {%6}, {%2, %3};"                                                              \
        : "+d"(sums[0].bound), "+d"(sums[1].bound), "+d"(sums[2].bound), "+d"(sums[3].bound) \
        : "d"(upper_row), "d"(lower_row), "d"(token))
#endif

/* Four columns of a strip, by eight routes. */
static __device__ __forceinline__ void add_products(interval *sums, double upper_row,
                                                    double lower_row, double token)
{
    MOEBIT_DMMA(".rm", lower);
    MOEBIT_DMMA(".rp", upper);
}

struct exact_chains : fragment_sums<16> {
    static constexpr moebit_reading reading = MOEBIT_READ_NATIVE;
    static constexpr bool splits = false;
    static constexpr int blocks = 2;

    struct window {
        double2 pairs[routes][window_cols / 2 + 4];
    };

    interval sums[routes];

    static __device__ __forceinline__ void put(window &tokens, int route, int k,
                                               const moebit_factor (&factors)[vector_size])
    {
#pragma unroll
        for (int i = 0; i < vector_size; i += 2)
            tokens.pairs[route][(k + i) / 2] = {factors[i].value, factors[i + 1].value};
    }

    __device__ __forceinline__ void start(int i)
    {
        sums[i] = {};
    }

    __device__ __forceinline__ void add(const moebit_dot_plan &, const window &tokens,
                                        const piece &at)
    {
        double2 a[unit_strips][2][lane_piece::pairs];
        each_pair(at, [&](int strip, int half, int pair, float first, float second, float scale) {
            a[strip][half][pair] = {double{first} * scale, double{second} * scale};
        });
#pragma unroll
        for (int j = 0; j < routes / 8; j++) {
            if (j > 0 && 8 * j >= at.routes)
                break;
#pragma unroll
            for (int pair = 0; pair < lane_piece::pairs; pair++) {
                const double2 b =
                    tokens.pairs[8 * j + lane_index() / 4][token_column(at, pair) / 2];
#pragma unroll
                for (int i = 0; i < 2 * unit_strips; i++) {
                    const auto of = [&](double2 both) { return i / 2 == 0 ? both.x : both.y; };
                    add_products(&sums[8 * j + i % 2 * 4], of(a[i % 2][0][pair]),
                                 of(a[i % 2][1][pair]), of(b));
                }
            }
        }
    }

    template <typename WayBack> __device__ __forceinline__ float end(int i, WayBack way_back)
    {
        const interval chain = sums[i];
        start(i);
        return chain.decides() ? round_exact_sum(chain.upper) : way_back();
    }
};

void run_own(moebit_context *context, const moebit_gemm_job &job)
{
    run<own_chains<MOEBIT_READ_AS_BF16>>(context, job, path::emulated_own);
}

void run_own_lowered(moebit_context *context, const moebit_gemm_job &job)
{
    run<own_chains<MOEBIT_READ_AS_FP16>>(context, job, path::emulated_lowered);
}

void run_exact(moebit_context *context, const moebit_gemm_job &job)
{
    run<exact_chains>(context, job, path::emulated_exact);
}

} // namespace moebit::emulated
