/* The GEMM for any formats and plan. */
#include "tests/cpu/dots.h"

#include "tests/support/samples.h"

#include <math.h>

static const moebit_format formats[] = {
    MOEBIT_FORMAT_NVFP4,     MOEBIT_FORMAT_MXFP4, MOEBIT_FORMAT_MXFP8,
    MOEBIT_FORMAT_FP8_BLOCK, MOEBIT_FORMAT_BF16,  MOEBIT_FORMAT_FP16,
    MOEBIT_FORMAT_E4M3,      MOEBIT_FORMAT_E5M2,  MOEBIT_FORMAT_FP32};

static const char *const plans[] = {"exact",
                                    "exact split_k=2",
                                    "exact promotion=128",
                                    "accumulate=sm80",
                                    "accumulate=sm89",
                                    "hopper",
                                    "hopper promotion=none split_k=3",
                                    "hopper instruction=mma_sync",
                                    "blackwell",
                                    "blackwell instruction=mxf8f6f4"};

static matrix sampled(moebit_format format, int64_t rows, int64_t depth, sample_kind kind)
{
    const moebit_format_traits *traits = moebit_format_describe(format);
    matrix made = {format, new_matrix(traits->dtype, rows, depth / traits->packing), ABSENT};
    if (traits->packing == 2)
        random_codes(made.data);
    else
        sample(made.data, kind);
    if (traits->block == 0)
        return made;
    made.scale = new_matrix(traits->scale_dtype, rows, (depth + traits->block - 1) / traits->block);
    if (format == MOEBIT_FORMAT_FP8_BLOCK)
        sample(made.scale, kind);
    else if (kind >= SAMPLE_EXTREME)
        random_codes(made.scale);
    else
        uniform(made.scale, kind == SAMPLE_SPREAD ? 90 : 122, 126);
    return made;
}

TEST(every_pair_and_plan)
{
    for (int pair = 0; pair < COUNT(formats) * COUNT(formats); pair++) {
        for (int plan = 0; plan < COUNT(plans); plan++) {
            const sample_kind kind = (sample_kind)random_between(0, SAMPLE_KINDS - 1);
            const moebit_format a = formats[pair / COUNT(formats)],
                                b = formats[pair % COUNT(formats)];
            const int64_t depth = 32 * (int64_t)random_between(1, 9);
            describe("formats %d and %d, %s, sample %d", a, b, plans[plan], kind);
            const matrix first = sampled(a, 3, depth, kind);
            moebit_dot_args args = dot_of(first, sampled(b, 17, depth, kind), plans[plan]);
            if (random_bits() % 2)
                args.c = fenced(sample(new_like(args.d), kind));
            assert_dots_agree(args);
        }
    }
}

TEST(sizes_around_the_blocks)
{
    static const int64_t sizes[][3] = {{1, 1, 0},    {1, 1, 1},    {19, 3, 7},   {131, 18, 33},
                                       {2, 530, 65}, {11, 5, 129}, {140, 270, 9}};
    for (int i = 0; i < COUNT(sizes); i++) {
        for (int plan = 0; plan < COUNT(plans); plan++) {
            describe("size %d, %s", i, plans[plan]);
            const moebit_format format = plan % 2 ? MOEBIT_FORMAT_E4M3 : MOEBIT_FORMAT_BF16;
            matrix a = sampled(format, sizes[i][0], sizes[i][2], SAMPLE_SPREAD);
            const matrix b = sampled(format, sizes[i][1], sizes[i][2], SAMPLE_SPREAD);
            a.data = strided(a.data);
            moebit_dot_args args = dot_of(a, b, plans[plan]);
            args.c = fenced(normal(new_like(args.d), 1));
            args.d = strided(args.d);
            assert_dots_agree(args);
        }
    }
}

TEST(paired_rows)
{
    for (int i = 0; i < COUNT(formats); i++) {
        for (int plan = 0; plan < COUNT(plans); plan++) {
            describe("format %d, %s", formats[i], plans[plan]);
            const matrix a = sampled(formats[i], 37, 160, SAMPLE_SPREAD);
            moebit_dot_args args =
                dot_of(a, sampled(formats[i], 37, 160, SAMPLE_SPREAD), plans[plan]);
            args.pairing = MOEBIT_PAIRING_ROWS;
            args.d = new_vector(MOEBIT_DTYPE_F32, 37);
            args.c = fenced(normal(new_like(args.d), 1));
            assert_dots_agree(args);
        }
    }
}

static matrix bf16_rows(int64_t rows, int64_t depth, float value)
{
    const matrix made = {MOEBIT_FORMAT_BF16, new_matrix(MOEBIT_DTYPE_BF16, rows, depth), ABSENT};
    fill(made.data, value);
    return made;
}

/* 1 + 2^-24 is a tie, which a last term of any size decides, as a product or as c. */
TEST(exact_sums_that_a_double_rounds_wrongly)
{
    const matrix a = bf16_rows(1, 300, 1), b = bf16_rows(100, 300, 0);
    const moebit_tensor c = new_matrix(MOEBIT_DTYPE_F32, 1, 100);
    for (int row = 0; row < 100; row++) {
        set(b.data, row, 0, 1), set(b.data, row, 1, 0x1p-24f);
        set(c, 0, row, ldexpf(1, -25 - row));
    }
    moebit_dot_args args = dot_of(a, b, "exact");
    args.c = c;
    assert_bits(get(assert_dots_agree(args), 0, 99), 1 + 0x1p-23f);
    for (int row = 0; row < 100; row++)
        set(b.data, row, 299, get(c, 0, row));
    assert_bits(get(assert_dots_agree(dot_of(a, b, "exact")), 0, 99), 1 + 0x1p-23f);
}

/* Large terms swallow a small one and then cancel. */
TEST(exact_sums_that_a_double_loses)
{
    const matrix a = bf16_rows(1, 300, 1), b = bf16_rows(100, 300, 0);
    for (int row = 0; row < 100; row++) {
        set(b.data, row, 0, ldexpf(1, row)), set(b.data, row, 200, -ldexpf(1, row));
        set(b.data, row, 1, 1 + 0x1p-7f);
    }
    assert_bits(get(assert_dots_agree(dot_of(a, b, "exact")), 0, 99), 1 + 0x1p-7f);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_pair_and_plan),
        cmocka_unit_test(sizes_around_the_blocks),
        cmocka_unit_test(paired_rows),
        cmocka_unit_test(exact_sums_that_a_double_rounds_wrongly),
        cmocka_unit_test(exact_sums_that_a_double_loses),
    };
    return RUN_AGAINST_REF(tests);
}
