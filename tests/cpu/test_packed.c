/* The GEMMs on packed weights, on data that takes each fast path and each way back from it. */
#include "tests/cpu/dots.h"

#include "common/numerics/bits.h"
#include "common/options/formats.h"

#include <math.h>

#define ROUTES 7
#define COLS 20

typedef enum data_kind {
    GAUSSIAN,
    PRODUCTS,   /* of three Gaussians, as after an activation: many values are small */
    OUTLIERS,   /* of 1,000 */
    SPREAD,     /* runs of 32 up to 2^12 apart */
    WIDE,       /* single elements up to 2^40 apart */
    GROWING,    /* all positive, so sums pass every limit */
    FALLING,    /* large products that cancel, after small ones whose sum they cut */
    CANCELLING, /* the second half takes the first back */
    SATURATED,  /* the largest significand throughout, which overflows a step's 32 bits */
    SPARSE,     /* most elements and some whole blocks are zero */
    MASKED,     /* the same runs of every token are zero, as in a warp's part of a GEMM */
    SHIFTED,    /* rows anywhere in the range of fp32 */
    DATA_KINDS,
} data_kind;

static float draw(data_kind kind, bool weights, int64_t k, int64_t depth, const float *before,
                  float run, int row_exponent)
{
    const float value = random_normal();
    switch (kind) {
    case PRODUCTS:
        return weights ? value : value * random_normal() * random_normal();
    case OUTLIERS:
        return k % 97 == 5 && !weights ? 1000 * value : value;
    case SPREAD:
        return value * run;
    case WIDE:
        return ldexpf(value, -random_between(0, 40));
    case GROWING:
        return fabsf(value) * (k < 32 ? 64 : 1) / (weights ? 1 : 1 + (float)k * run);
    case FALLING:
        if (k < depth - 32)
            return ldexpf(value, -row_exponent % 7 - 6);
        return k % 2 == 0 ? 4 * value : weights ? -before[k - 1] : before[k - 1];
    case CANCELLING:
        return k < depth / 2 ? value : weights ? -before[k - depth / 2] : before[k - depth / 2];
    case SATURATED:
        return row_exponent % 2 ? 255.0f / 128 : 1.875f;
    case SPARSE:
        return run < 0x1p-8f || random_bits() % 8 ? 0 * value : value;
    case MASKED:
        return weights || k / 32 % 3 == 1 || k / 32 % 7 == 5 ? value : 0;
    case SHIFTED:
        return ldexpf(value, row_exponent);
    case GAUSSIAN:
    case DATA_KINDS:
        break;
    }
    return value;
}

static matrix quantized(moebit_tensor x, moebit_format format)
{
    const moebit_format_traits *traits = moebit_format_describe(format);
    if (traits->block == 0)
        return (matrix){format, converted(x, traits->dtype), ABSENT};
    moebit_quantize_args args;
    moebit_quantize_defaults(&args, sizeof args);
    args.format = format;
    args.x = x;
    args.data = new_matrix(traits->dtype, rows_of(x), cols_of(x) / traits->packing);
    args.scale = new_matrix(traits->scale_dtype, rows_of(x),
                            (cols_of(x) + traits->block - 1) / traits->block);
    if (moebit_has_global_scale(format))
        args.global_scale = scalar_of(16);
    assert_int_equal(moebit_quantize(context, &args), MOEBIT_OK);
    return (matrix){format, args.data, args.scale};
}

static matrix drawn(moebit_format format, data_kind kind, bool weights, int64_t rows, int64_t depth)
{
    const moebit_tensor x = new_matrix(MOEBIT_DTYPE_F32, rows, depth);
    const int shared_exponent = random_between(-70, 45);
    for (int64_t row = 0; row < rows; row++) {
        float *values = (float *)x.data + row * depth, run = 1;
        const int exponent =
            weights ? shared_exponent + random_between(0, 1) : random_between(-140, 60);
        for (int64_t k = 0; k < depth; k++) {
            run = k % 32 == 0 ? ldexpf(1, -random_between(0, 12)) : run;
            values[k] = draw(kind, weights, k, depth, values, run, exponent);
        }
    }
    return quantized(x, format);
}

typedef struct pairing {
    moebit_format weights, tokens;
    const char *plan;
} pairing;

#define PAIR(weights, tokens, plan)                           \
    {                                                         \
        MOEBIT_FORMAT_##weights, MOEBIT_FORMAT_##tokens, plan \
    }

/* One for each method, decoder and length of a step. */
static const pairing pairings[] = {
    PAIR(MXFP4, MXFP4, "exact"),
    PAIR(MXFP4, MXFP4, "hopper"),
    PAIR(MXFP4, MXFP4, "blackwell"),
    PAIR(MXFP4, MXFP4, "blackwell instruction=mxf8f6f4"),
    PAIR(MXFP4, MXFP4, "blackwell split_k=2"),
    PAIR(NVFP4, NVFP4, "hopper split_k=3"),
    PAIR(NVFP4, NVFP4, "exact split_k=2"),
    PAIR(MXFP4, MXFP8, "exact"),
    PAIR(MXFP4, MXFP8, "hopper"),
    PAIR(MXFP4, MXFP8, "blackwell"),
    PAIR(MXFP4, BF16, "exact"),
    PAIR(MXFP4, BF16, "hopper"),
    PAIR(MXFP4, BF16, "accumulate=sm80"),
    PAIR(NVFP4, BF16, "exact split_k=2"),
    PAIR(NVFP4, BF16, "hopper"),
    PAIR(INT4, BF16, "exact"),
    PAIR(INT4, BF16, "hopper"),
    PAIR(INT4_G128, BF16, "accumulate=sm80"),
    PAIR(INT4_G128_FP16, BF16, "exact"),
    PAIR(INT4_G128_FP16, MXFP8, "blackwell"),
    PAIR(MXFP8, MXFP8, "exact"),
    PAIR(MXFP8, MXFP8, "blackwell"),
    PAIR(MXFP8, MXFP4, "blackwell split_k=3"),
    PAIR(FP8_BLOCK, FP8_BLOCK, "exact"),
    PAIR(FP8_BLOCK, FP8_BLOCK, "hopper"),
    PAIR(FP8_BLOCK, FP8_BLOCK, "hopper instruction=mma_sync"),
    PAIR(E4M3, E5M2, "blackwell instruction=mma_sync"),
    PAIR(E4M3, E4M3, "blackwell"),
    PAIR(E4M3, E5M2, "accumulate=sm89"),
    PAIR(BF16, BF16, "exact"),
    PAIR(BF16, FP32, "exact"),
    PAIR(BF16, BF16, "hopper"),
    PAIR(BF16, FP16, "accumulate=sm80"),
};

static int64_t least_depth(moebit_format format)
{
    return moebit_scaling_of(format) == MOEBIT_SCALING_BLOCK ? moebit_format_block(format) : 1;
}

TEST(every_kind_of_data)
{
    for (const pairing *pair = pairings; pair < pairings + COUNT(pairings); pair++) {
        for (int kind = 0; kind < DATA_KINDS; kind++) {
            const int64_t depth =
                moebit_round_up(32 * (int64_t)random_between(9, 20), least_depth(pair->weights));
            describe("pairing %d, data %d, K %d", (int)(pair - pairings), kind, (int)depth);
            const matrix a = drawn(pair->tokens, (data_kind)kind, false, ROUTES, depth);
            assert_dots_agree(
                dot_of(a, drawn(pair->weights, (data_kind)kind, true, COLS, depth), pair->plan));
        }
    }
}

/* 64 rows are whole strips, so they are packed for any number of routes. */
TEST(sizes_around_the_tiles_and_spans)
{
    static const int64_t sizes[][3] = {{1, 64, 512}, {2, 64, 512}, {3, 64, 512},
                                       {50, 3, 64},  {5, 70, 1},   {4, 9, 525}};
    for (const pairing *pair = pairings; pair < pairings + COUNT(pairings); pair++) {
        const int64_t block = moebit_most(least_depth(pair->weights), least_depth(pair->tokens));
        for (int i = 0; i < COUNT(sizes); i++) {
            describe("pairing %d, size %d", (int)(pair - pairings), i);
            const int64_t depth = moebit_round_up(sizes[i][2], block);
            const matrix a = drawn(pair->tokens, PRODUCTS, false, sizes[i][0], depth);
            assert_dots_agree(
                dot_of(a, drawn(pair->weights, GAUSSIAN, true, sizes[i][1], depth), pair->plan));
        }
    }
}

/* One element or scale of a row gets the code of a NaN, an infinity or the least number. */
static void spoil(matrix target, int64_t row)
{
    static const uint64_t codes[] = {0x7F, 0xFF, 0xFE, 0x7C, 1, 0, 0x7F80, 0xFFC0};
    const bool scale = target.scale.dtype != MOEBIT_DTYPE_NONE && random_bits() % 2;
    const moebit_tensor part = scale ? target.scale : target.data;
    const int shift = part.dtype == MOEBIT_DTYPE_F32 ? 16 : 0;
    set_code(part, row, random_between(0, (int)cols_of(part) - 1),
             codes[random_bits() % COUNT(codes)] << shift);
}

TEST(nan_and_infinity_stay_in_their_rows)
{
    for (const pairing *pair = pairings; pair < pairings + COUNT(pairings); pair++) {
        for (int round = 0; round < 6; round++) {
            describe("pairing %d, round %d", (int)(pair - pairings), round);
            const data_kind kind = round % 2 ? SPARSE : GAUSSIAN;
            const matrix a = drawn(pair->tokens, kind, false, ROUTES, 128);
            const matrix b = drawn(pair->weights, kind, true, 80, 128);
            for (int64_t row = 0; row < ROUTES; row += 2)
                spoil(a, row);
            spoil(b, random_between(0, 79));
            assert_dots_agree(dot_of(a, b, pair->plan));
        }
    }
}

/* 1 + 2^-24 is a tie, which a last product decides that no double can add to it. */
TEST(exact_sums_that_a_double_rounds_wrongly)
{
    static const moebit_format formats[] = {MOEBIT_FORMAT_BF16, MOEBIT_FORMAT_MXFP8,
                                            MOEBIT_FORMAT_MXFP4};
    const moebit_tensor x = new_matrix(MOEBIT_DTYPE_F32, 100, 96),
                        w = new_matrix(MOEBIT_DTYPE_F32, 3, 96);
    fill(x, 0), fill(w, 1);
    for (int row = 0; row < 100; row++)
        set(x, row, 0, 1), set(x, row, 1, 0x1p-24f), set(x, row, 95, ldexpf(1, -25 - row));
    for (int i = 0; i < COUNT(formats); i++) {
        const moebit_tensor d = assert_dots_agree(
            dot_of(quantized(x, MOEBIT_FORMAT_BF16), quantized(w, formats[i]), "exact"));
        assert_bits(get(d, 99, 2), 1 + 0x1p-23f);
    }
}

/* Two products of each size cancel, and from 2^19 on the step's grid cuts the third. */
TEST(large_products_cut_a_small_one)
{
    const moebit_tensor x = new_matrix(MOEBIT_DTYPE_F32, 24, 16);
    const matrix w = {MOEBIT_FORMAT_NVFP4, new_matrix(MOEBIT_DTYPE_U8, 1, 8),
                      new_matrix(MOEBIT_DTYPE_U8, 1, 1)};
    fill(x, 0), fill(w.data, 0);
    set_code(w.data, 0, 0, 0xF7), set_code(w.data, 0, 1, 0x01); /* 6, -6 and 0.5 */
    set_code(w.scale, 0, 0, 0x3F);                              /* 1.875 */
    for (int row = 0; row < 24; row++)
        set(x, row, 0, ldexpf(1, row)), set(x, row, 1, ldexpf(1, row)), set(x, row, 2, 1);
    const moebit_tensor d =
        assert_dots_agree(dot_of(quantized(x, MOEBIT_FORMAT_BF16), w, "hopper"));
    assert_bits(get(d, 18, 0), 0.9375f);
    assert_bits(get(d, 19, 0), 0.875f);
}

/* Row r has the rth significand as its scale, and every code twice. */
static matrix every_int4_weight(moebit_format format, int64_t significands, uint64_t one)
{
    const matrix b = {format, new_matrix(MOEBIT_DTYPE_U8, significands, 16),
                      new_matrix(moebit_format_describe(format)->scale_dtype, significands, 1)};
    for (int64_t row = 0; row < significands; row++) {
        set_code(b.scale, row, 0, one + (uint64_t)row);
        for (uint64_t pair = 0; pair < 16; pair++)
            set_code(b.data, row, (int64_t)pair, (0x10 + 0x22 * (pair % 8)));
    }
    return b;
}

TEST(a_model_rounds_every_int4_weight_to_bf16)
{
    const moebit_tensor x = new_matrix(MOEBIT_DTYPE_F32, 16, 32);
    fill(x, 0);
    for (int row = 0; row < 16; row++)
        set(x, row, row, 1);
    const matrix a = quantized(x, MOEBIT_FORMAT_BF16);
    assert_dots_agree(dot_of(a, every_int4_weight(MOEBIT_FORMAT_INT4, 128, 0x3F80), "hopper"));
    assert_dots_agree(
        dot_of(a, every_int4_weight(MOEBIT_FORMAT_INT4_FP16, 1024, 0x3C00), "hopper"));
}

/* Sixteen of the largest products need the accumulator's help to pass 2^31 units of the grid. */
TEST(a_step_of_16_products_may_overflow_32_bits)
{
    const moebit_tensor x = new_matrix(MOEBIT_DTYPE_F32, 4, 32);
    fill(x, 0);
    for (int i = 0; i < 4 * 17; i++)
        set(x, i / 17, 15 + i % 17, (i / 17 % 2 ? -255.0f : 255.0f) / (i % 17 ? 128 : 256));
    const matrix b = every_int4_weight(MOEBIT_FORMAT_INT4, 128, 0x3F80);
    memset(b.data.data, 0x99, (size_t)128 * 16);
    const moebit_tensor d =
        assert_dots_agree(dot_of(quantized(x, MOEBIT_FORMAT_BF16), b, "hopper"));
    assert_bits(get(d, 0, 127), 16.5f * 255 * 255 / (128 * 128));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_kind_of_data),
        cmocka_unit_test(sizes_around_the_tiles_and_spans),
        cmocka_unit_test(nan_and_infinity_stay_in_their_rows),
        cmocka_unit_test(exact_sums_that_a_double_rounds_wrongly),
        cmocka_unit_test(a_model_rounds_every_int4_weight_to_bf16),
        cmocka_unit_test(a_step_of_16_products_may_overflow_32_bits),
        cmocka_unit_test(large_products_cut_a_small_one),
    };
    return RUN_AGAINST_REF(tests);
}
