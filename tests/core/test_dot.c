/* Dot products: every format pair and model against the oracle, and values worked by hand. */
#include "tests/oracle/oracle.h"
#include "tests/support/samples.h"

#include <float.h>
#include <math.h>
#include <stdio.h>

typedef enum operand_kind {
    OPERAND_MODERATE,
    OPERAND_CANCELLING, /* the second run of 16 undoes the first, and both are large */
    OPERAND_TINY,       /* results are subnormal, where the formats reach that far */
    OPERAND_ANY_FINITE,
    OPERAND_ANY_CODE,
    OPERAND_KINDS,
} operand_kind;

static const moebit_format formats[] = {
    MOEBIT_FORMAT_NVFP4,     MOEBIT_FORMAT_MXFP4, MOEBIT_FORMAT_MXFP8,
    MOEBIT_FORMAT_FP8_BLOCK, MOEBIT_FORMAT_BF16,  MOEBIT_FORMAT_FP16,
    MOEBIT_FORMAT_E4M3,      MOEBIT_FORMAT_E5M2,  MOEBIT_FORMAT_FP32,
};

static const char *const models[] = {"exact", "sm80", "sm89", "sm90", "sm100", "sm120"};

static moebit_tensor new_elements(moebit_format format, int64_t rows, int64_t depth,
                                  operand_kind kind)
{
    const moebit_format_traits *traits = moebit_format_describe(format);
    const element_type *type = element_type_of(traits->dtype);
    moebit_tensor data = random_codes(new_matrix(traits->dtype, rows, depth / traits->packing));
    for (int64_t i = 0; type && i < rows * depth; i++) {
        int tiny = least_exponent(type) < -100 ? -72 : least_exponent(type);
        int exponent = kind == OPERAND_TINY ? tiny + random_between(-3, 1) : random_between(-6, 3);
        bool special = !isfinite(get(data, 0, i));
        if (kind <= OPERAND_TINY || (special && (kind == OPERAND_ANY_FINITE || i % 8)))
            set(data, 0, i, ldexpf(random_normal(), exponent));
    }
    return data;
}

static moebit_tensor new_scales(moebit_format format, int64_t rows, int64_t depth,
                                operand_kind kind)
{
    const moebit_format_traits *traits = moebit_format_describe(format);
    if (!traits->block)
        return ABSENT;
    moebit_tensor scale = new_matrix(traits->scale_dtype, rows, (depth - 1) / traits->block + 1);
    if (format == MOEBIT_FORMAT_FP8_BLOCK)
        return normal(scale, kind == OPERAND_TINY ? 0x1p-64f : 3);
    int spread = kind == OPERAND_ANY_FINITE ? 70 : 12, centre = kind == OPERAND_TINY ? 50 : 127;
    for (int64_t i = 0; i < rows * cols_of(scale); i++) {
        int code = format == MOEBIT_FORMAT_NVFP4 ? random_between(0, 0x7e)
                                                 : centre + random_between(-spread, spread);
        set_code(scale, 0, i, kind == OPERAND_ANY_CODE ? random_bits() : (uint32_t)code);
    }
    return scale;
}

/* Elements 32 to 63 repeat the first 32, negated if asked, under the same large scale. */
static void repeat_first_elements(moebit_format format, moebit_tensor data, moebit_tensor scale,
                                  bool negate)
{
    for (int64_t row = 0; row < rows_of(data); row++) {
        for (int k = 0; k < 32; k++) {
            if (data.dtype == MOEBIT_DTYPE_U8) {
                set_nibble(data, row, 32 + k, get_nibble(data, row, k) ^ (negate ? 8 : 0));
                continue;
            }
            set(data, row, k, get(data, row, k) * 1024);
            set(data, row, 32 + k, negate ? -get(data, row, k) : get(data, row, k));
        }
        for (int k = 0; scale.dtype == MOEBIT_DTYPE_U8 && k < 64; k += 16)
            set_code(scale, row, k / moebit_format_describe(format)->block,
                     format == MOEBIT_FORMAT_NVFP4 ? 0x7e : 150);
    }
}

static moebit_dot_args new_dot(moebit_format a, moebit_format b, int64_t depth, operand_kind kind)
{
    enum {
        M = 3,
        N = 5
    };
    moebit_dot_args args;
    moebit_dot_defaults(&args, sizeof args);
    args.a_format = a;
    args.b_format = b;
    args.a = new_elements(a, M, depth, kind);
    args.a_scale = new_scales(a, M, depth, kind);
    args.b = new_elements(b, N, depth, kind);
    args.b_scale = new_scales(b, N, depth, kind);
    if (kind == OPERAND_CANCELLING) {
        repeat_first_elements(a, args.a, args.a_scale, true);
        repeat_first_elements(b, args.b, args.b_scale, false);
    }
    args.d = new_matrix(MOEBIT_DTYPE_F32, M, N);
    if (random_between(0, 1))
        args.c = normal(new_like(args.d), kind == OPERAND_TINY ? 0x1p-140f : 1);
    return args;
}

static moebit_tensor computed(moebit_dot_args args, const char *numerics)
{
    args.numerics = numerics_of(numerics);
    args.d = new_like(args.d);
    assert_ok(moebit_dot(context, &args));
    return args.d;
}

static void assert_matches_oracle(moebit_dot_args args, const char *numerics)
{
    args.numerics = numerics_of(numerics);
    oracle_dot(&args);
    assert_same("d", computed(args, numerics), args.d);
}

static void check_every_pair(const char *options, int64_t depth, operand_kind last_kind)
{
    for (int m = 0; m < COUNT(models); m++) {
        char numerics[128];
        snprintf(numerics, sizeof numerics, "accumulate=%s %s", models[m], options);
        for (int pair = 0; pair < COUNT(formats) * COUNT(formats); pair++) {
            moebit_format a = formats[pair / COUNT(formats)], b = formats[pair % COUNT(formats)];
            for (operand_kind kind = 0; kind <= last_kind; kind++) {
                describe("%s x %s, %s, kind %d", moebit_choice_name("format", (int)a),
                         moebit_choice_name("format", (int)b), numerics, kind);
                assert_matches_oracle(new_dot(a, b, depth, kind), numerics);
            }
        }
    }
}

TEST(every_pair_and_model_matches_the_oracle)
{
    check_every_pair("", 64, OPERAND_ANY_CODE);
    check_every_pair("", 288, OPERAND_ANY_CODE);
}

TEST(options_of_the_chain_match_the_oracle)
{
    check_every_pair("promotion=128", 288, OPERAND_CANCELLING);
    check_every_pair("instruction=mxf8f6f4", 96, OPERAND_CANCELLING);
    check_every_pair("instruction=mma_sync", 96, OPERAND_ANY_CODE);
    check_every_pair("split_k=2 promotion=128", 544, OPERAND_MODERATE);
    check_every_pair("instruction=k96", 480, OPERAND_CANCELLING);
    check_every_pair("split_k=7", 416, OPERAND_MODERATE);
    check_every_pair("split_k=2 tile_k=256 scale_order=input_first", 544, OPERAND_MODERATE);
    check_every_pair("split_k=2 tile_k=512 scale_order=weight_first", 544, OPERAND_MODERATE);
}

TEST(a_short_last_step_is_padded_with_zeros)
{
    for (int64_t depth = 0; depth < 40; depth++) {
        describe("K = %d", (int)depth);
        moebit_format format = depth % 2 ? MOEBIT_FORMAT_BF16 : MOEBIT_FORMAT_E4M3;
        assert_matches_oracle(new_dot(format, format, depth, OPERAND_MODERATE), "accumulate=sm90");
    }
}

TEST(strides_pairing_and_accumulating_in_place_change_no_bit)
{
    moebit_dot_args args = new_dot(MOEBIT_FORMAT_MXFP8, MOEBIT_FORMAT_MXFP4, 96, OPERAND_MODERATE);
    args.c = normal(new_like(args.d), 1);
    moebit_tensor plain = computed(args, "blackwell");

    args.numerics = numerics_of("blackwell");
    args.a = strided(args.a), args.a_scale = strided(args.a_scale);
    args.b = strided(args.b), args.b_scale = strided(args.b_scale);
    moebit_dot_args in_place = args;
    in_place.c = in_place.d = strided(args.c);
    assert_ok(moebit_dot(context, &in_place));
    assert_same("d", in_place.d, plain);

    args.pairing = MOEBIT_PAIRING_ROWS;
    args.b = slice(args.b, 0, 3), args.b_scale = slice(args.b_scale, 0, 3);
    moebit_tensor c = args.c;
    args.c = args.d = new_vector(MOEBIT_DTYPE_F32, 3);
    for (int i = 0; i < 3; i++)
        set(args.c, 0, i, get(c, i, i));
    assert_ok(moebit_dot(context, &args));
    for (int i = 0; i < 3; i++)
        assert_bits(get(args.d, 0, i), get(plain, i, i));
}

TEST(fp8_block_scales_may_cover_128_rows)
{
    moebit_format format = MOEBIT_FORMAT_FP8_BLOCK;
    moebit_dot_args args = new_dot(format, format, 256, OPERAND_MODERATE);
    args.b = new_elements(format, 130, 256, OPERAND_MODERATE);
    args.b_scale = new_scales(format, 2, 256, OPERAND_MODERATE);
    args.c = ABSENT;
    args.d = new_matrix(MOEBIT_DTYPE_F32, 3, 130);
    assert_matches_oracle(args, "accumulate=sm90");
}

static float bf16_dot(const char *numerics, float c, int count, const float *a, const float *b)
{
    moebit_dot_args args;
    moebit_dot_defaults(&args, sizeof args);
    args.a_format = args.b_format = MOEBIT_FORMAT_BF16;
    args.a = matrix_of(MOEBIT_DTYPE_BF16, 1, count, a);
    args.b = matrix_of(MOEBIT_DTYPE_BF16, 1, count, b);
    args.c = args.d = matrix_of(MOEBIT_DTYPE_F32, 1, 1, &c);
    return get(computed(args, numerics), 0, 0);
}

static const float ones[] = {1, 1, 1, 1};

TEST(the_grid_cuts_small_terms)
{
    const float a[] = {-0x1p12f, -0.5f, -0.25f, -0.125f}, b[] = {0x1p11f, 1, 1, 1};
    assert_bits(bf16_dot("", 0x1p23f, 4, a, b), -0.875f);
    assert_bits(bf16_dot("accumulate=sm90", 0x1p23f, 4, a, b), -0.75f);
    assert_bits(bf16_dot("accumulate=sm80", 0x1p23f, 4, a, b), -0.5f);

    moebit_dot_args args;
    moebit_dot_defaults(&args, sizeof args);
    args.a_format = args.b_format = MOEBIT_FORMAT_E5M2;
    args.a = matrix_of(MOEBIT_DTYPE_E5M2, 1, 4, a);
    args.b = matrix_of(MOEBIT_DTYPE_E5M2, 1, 4, b);
    args.c = args.d = matrix_of(MOEBIT_DTYPE_F32, 1, 1, VALUES(0x1p23f));
    assert_bits(get(computed(args, "accumulate=sm90"), 0, 0), 0);
}

/* Reported from a B300: 2^16 + 2^-16 - 2^16, at k = 0, 16 and 64. */
TEST(a_step_of_96_keeps_what_two_steps_lose)
{
    moebit_dot_args args;
    moebit_dot_defaults(&args, sizeof args);
    args.a = new_matrix(MOEBIT_DTYPE_U8, 1, 128), args.b = new_like(args.a);
    args.a_scale = args.b_scale = new_matrix(MOEBIT_DTYPE_U8, 1, 16);
    args.d = new_matrix(MOEBIT_DTYPE_F32, 1, 1);
    fill(args.a, 0), fill(args.b, 0x22), fill(args.a_scale, 0x78); /* ones; scales of 2^8 */
    set(args.a_scale, 0, 1, 0x02);
    set_nibble(args.a, 0, 0, 2), set_nibble(args.a, 0, 16, 2), set_nibble(args.a, 0, 64, 10);
    assert_int_equal(get_code(computed(args, "blackwell instruction=k96"), 0, 0), 0x37800000);
    assert_int_equal(get_code(computed(args, "blackwell"), 0, 0), 0);
}

/* Reported from an RTX 5090 and a Jetson Thor. */
TEST(an_empty_nvfp4_group_does_not_set_the_grid)
{
    moebit_dot_args args;
    moebit_dot_defaults(&args, sizeof args);
    args.a = new_matrix(MOEBIT_DTYPE_U8, 1, 32), args.b = new_like(args.a);
    for (int k = 0; k < 64; k++) {
        set_nibble(args.a, 0, k, k / 16 == 1 ? 0 : 2);
        set_nibble(args.b, 0, k, 2);
    }
    args.a_scale = matrix_of(MOEBIT_DTYPE_U8, 1, 4, VALUES(0x38, 0x7e, 0x38, 0x38));
    args.b_scale = matrix_of(MOEBIT_DTYPE_U8, 1, 4, VALUES(0x38, 0x38, 0x38, 0x38));
    args.c = args.d = matrix_of(MOEBIT_DTYPE_F32, 1, 1, VALUES(-3e-10f));
    assert_int_equal(get_code(computed(args, "accumulate=sm120"), 0, 0), 0x423fffff);
}

TEST(the_exact_sum_rounds_once)
{
    assert_bits(bf16_dot("", 1, 1, VALUES(0x1p-24f), ones), 1);
    assert_bits(bf16_dot("", 1, 2, VALUES(0x1p-24f, 0x1p-133f), VALUES(1, 0x1p-133f)),
                1 + 0x1p-23f);
    assert_bits(bf16_dot("", 0, 3, VALUES(0x1p127f, 0x1p-100f, -0x1p127f),
                         VALUES(0x1p127f, 0x1p-49f, 0x1p127f)),
                0x1p-149f);
    assert_bits(bf16_dot("", 0, 1, VALUES(0x1p-75f), VALUES(0x1p-75f)), 0);
    assert_bits(bf16_dot("", 0, 1, VALUES(0x1p-75f), VALUES(0x3p-75f)), 0x1p-148f);
    assert_bits(bf16_dot("", FLT_MAX, 1, VALUES(0x1p103f), ones), INFINITY);
    assert_bits(bf16_dot("", FLT_MAX, 2, VALUES(0x1p103f, -0x1p-100f), ones), FLT_MAX);
}

TEST(special_values_follow_the_same_rules_in_every_model)
{
    for (int m = 0; m < COUNT(models); m++) {
        char numerics[32];
        snprintf(numerics, sizeof numerics, "accumulate=%s", models[m]);
        describe("%s", numerics);
        assert_bits(bf16_dot(numerics, 0, 1, VALUES(INFINITY), VALUES(0)), NAN);
        assert_bits(bf16_dot(numerics, -INFINITY, 1, VALUES(INFINITY), ones), NAN);
        assert_bits(bf16_dot(numerics, 1, 2, VALUES(-INFINITY, 0x1p127f), ones), -INFINITY);
        assert_bits(bf16_dot(numerics, 0, 2, VALUES(0x1p127f, 0x1p127f), ones), INFINITY);
        assert_bits(bf16_dot(numerics, 1, 1, VALUES(-1), ones), 0);
    }
    assert_bits(bf16_dot("accumulate=sm90", -0.0f, 1, VALUES(-0.0f), ones), 0);
}

TEST(presets_choose_the_documented_models)
{
    moebit_dot_args args = new_dot(MOEBIT_FORMAT_E4M3, MOEBIT_FORMAT_E4M3, 512, OPERAND_MODERATE);
    moebit_tensor hopper = computed(args, "hopper");
    assert_same("hopper", hopper, computed(args, "accumulate=sm90 promotion=128"));
    assert_false(same_bits(hopper, computed(args, "accumulate=sm90")));
    const char *const blackwell[] = {"blackwell", "trtllm", "cutedsl", "cutlass"};
    for (int i = 0; i < COUNT(blackwell); i++)
        assert_same(blackwell[i], computed(args, blackwell[i]), computed(args, "accumulate=sm100"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_pair_and_model_matches_the_oracle),
        cmocka_unit_test(options_of_the_chain_match_the_oracle),
        cmocka_unit_test(a_short_last_step_is_padded_with_zeros),
        cmocka_unit_test(strides_pairing_and_accumulating_in_place_change_no_bit),
        cmocka_unit_test(fp8_block_scales_may_cover_128_rows),
        cmocka_unit_test(the_grid_cuts_small_terms),
        cmocka_unit_test(an_empty_nvfp4_group_does_not_set_the_grid),
        cmocka_unit_test(a_step_of_96_keeps_what_two_steps_lose),
        cmocka_unit_test(the_exact_sum_rounds_once),
        cmocka_unit_test(special_values_follow_the_same_rules_in_every_model),
        cmocka_unit_test(presets_choose_the_documented_models),
    };
    return RUN_ON_HOST_BACKENDS(tests);
}
