/* Dot products: the exact one in MPFR, and the tensor cores' term by term in doubles, which hold
 * every product and every step's sum exactly. */
#include "tests/oracle/oracle.h"

#include <math.h>
#include <mpfr.h>

/* Products of MX elements and scales lie between 2^-272 and 2^272, those of fp32 from 2^-298. */
#define EXACT_BITS 700

typedef struct operand {
    moebit_format format;
    const element_type *type;
    const float *values;
    const float *scales;       /* one for each element */
    const float *group_scales; /* fp8_block: one for each 128 elements */
} operand;

typedef struct tensor_core {
    int step;       /* products in one instruction */
    int group;      /* products in one term */
    int kept_bits;  /* below the largest exponent */
    int precision;  /* fraction bits of the result */
    int least_unit; /* the floor of the largest exponent */
    const element_type *widened_to;
} tensor_core;

static const element_type *type_of(moebit_format format)
{
    const moebit_format_traits *traits = moebit_format_describe(format);
    if (is_int4(format))
        return &BF16; /* the least type that a tensor core takes it as */
    return traits->packing == 2 ? &E2M1 : element_type_of(traits->dtype);
}

float oracle_element(moebit_format format, moebit_tensor data, int64_t row, int64_t col)
{
    if (is_int4(format))
        return (float)get_nibble(data, row, col) - 8;
    return type_of(format) == &E2M1 ? decode(&E2M1, get_nibble(data, row, col))
                                    : get(data, row, col);
}

float oracle_block_scale(moebit_format format, moebit_tensor scale, int64_t row, int64_t col)
{
    if (format == MOEBIT_FORMAT_NVFP4)
        return decode(&E4M3, get_code(scale, row, col / 16) & 0x7f);
    if (format == MOEBIT_FORMAT_MXFP4 || format == MOEBIT_FORMAT_MXFP8)
        return decode_e8m0((uint32_t)get_code(scale, row, col / 32));
    if (is_int4(format))
        return get(scale, row, col / moebit_format_describe(format)->block);
    return 1;
}

static bool is_mx(const operand *x)
{
    return x->format == MOEBIT_FORMAT_MXFP4 || x->format == MOEBIT_FORMAT_MXFP8;
}

static bool is_fp8(const operand *x)
{
    return (x->type == &E4M3 || x->type == &E5M2) && !is_mx(x);
}

static double product(const operand *a, const operand *b, int64_t k)
{
    return (double)a->values[k] * b->values[k] * a->scales[k] * b->scales[k];
}

static float exact_sum(const operand *a, const operand *b, int64_t first, int64_t end, float c)
{
    MPFR_DECL_INIT(sum, EXACT_BITS);
    mpfr_set_flt(sum, c, MPFR_RNDN);
    for (int64_t k = first; k < end; k++)
        assert_int_equal(mpfr_add_d(sum, sum, product(a, b, k), MPFR_RNDN), 0);
    return mpfr_zero_p(sum) ? 0 : mpfr_get_flt(sum, MPFR_RNDN);
}

static int exponent_in(const element_type *type, float x)
{
    return x != 0 && ilogbf(x) > least_exponent(type) ? ilogbf(x) : least_exponent(type);
}

static int scale_exponent(const operand *x, int64_t k)
{
    return x->format == MOEBIT_FORMAT_NVFP4 ? exponent_in(&E4M3, x->scales[k])
                                            : ilogbf(x->scales[k]);
}

static float widened(const element_type *type, const operand *x, int64_t k)
{
    return round_to(type, x->values[k] * x->scales[k]);
}

static double cut(double value, int unit)
{
    return ldexp(trunc(ldexp(value, -unit)), unit);
}

/* The term of the products k to end. Returns false if it takes no part. */
static bool term_at(const tensor_core *core, const operand *a, const operand *b, int64_t k,
                    int64_t end, double *value, int *exponent)
{
    if (core->widened_to) {
        float x = widened(core->widened_to, a, k), y = widened(core->widened_to, b, k);
        *value = (double)x * y;
        if (isfinite(*value))
            *exponent = exponent_in(core->widened_to, x) + exponent_in(core->widened_to, y);
        return *value != 0;
    }
    bool any = false;
    *value = 0;
    for (int64_t i = k; i < k + core->group && i < end; i++) {
        *value += product(a, b, i);
        any |= product(a, b, i) != 0;
    }
    if (any && isfinite(*value)) {
        *exponent = scale_exponent(a, k) + scale_exponent(b, k);
        if (core->group == 1)
            *exponent += exponent_in(a->type, a->values[k]) + exponent_in(b->type, b->values[k]);
    }
    return any;
}

/* Only the elements whose k % 4 is a set bit of `lanes` take part. */
static float step(const tensor_core *core, const operand *a, const operand *b, int64_t first,
                  int64_t end, unsigned lanes, float c)
{
    double terms[33] = {c}, unaligned = c;
    int count = 1, top = core->least_unit;
    if (c != 0 && isfinite(c))
        top = exponent_in(&F32, c);
    for (int64_t k = first; k < end; k += core->group) {
        int exponent = top;
        if (!(lanes >> (k % 4) & 1) || !term_at(core, a, b, k, end, &terms[count], &exponent))
            continue;
        top = exponent > top ? exponent : top;
        unaligned += terms[count++];
    }
    if (!isfinite(unaligned))
        return (float)unaligned;
    double sum = 0;
    for (int i = 0; i < count; i++)
        sum += cut(terms[i], top - core->kept_bits);
    if (sum == 0 || fabs(sum) >= 0x1p128)
        return sum == 0 ? 0 : (float)copysign(INFINITY, sum);
    return (float)(cut(sum, (ilogb(sum) > -126 ? ilogb(sum) : -126) - core->precision) + 0.0);
}

static tensor_core core_for(const moebit_numerics *numerics, const operand *a, const operand *b)
{
    moebit_accumulate model = numerics->accumulate;
    bool blackwell = IS_ONE_OF(model, MOEBIT_ACCUMULATE_SM100, MOEBIT_ACCUMULATE_SM120);
    bool fp8 = is_fp8(a) && is_fp8(b), mx = is_mx(a) && is_mx(b);
    bool fp4 = a->type == &E2M1 && a->format == b->format;
    if (blackwell && fp4 && !(mx && numerics->instruction == MOEBIT_INSTRUCTION_MXF8F6F4))
        return (tensor_core){64, 16, 35, 23, -139, NULL};
    if (blackwell && (fp8 || mx))
        return (tensor_core){32, 1, 25, 23, -133, NULL};
    if (fp8 && model == MOEBIT_ACCUMULATE_SM90)
        return (tensor_core){32, 1, 13, 13, -133, NULL};
    if (fp8 && model == MOEBIT_ACCUMULATE_SM89)
        return (tensor_core){16, 1, 13, 13, -132, NULL};
    const element_type *type = a->type == &F16 && b->type == &F16 ? &F16 : &BF16;
    if (IS_ONE_OF(model, MOEBIT_ACCUMULATE_SM80, MOEBIT_ACCUMULATE_SM89))
        return (tensor_core){8, 1, 24, 23, -132, type};
    return (tensor_core){16, 1, 25, 23, -133, type};
}

static int64_t lesser(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

static bool is_b300_pair(const moebit_numerics *numerics, const operand *a, const operand *b)
{
    return IS_ONE_OF(numerics->accumulate, MOEBIT_ACCUMULATE_SM100, MOEBIT_ACCUMULATE_SM120) &&
           a->format == MOEBIT_FORMAT_NVFP4 && b->format == MOEBIT_FORMAT_NVFP4;
}

static float chain(const moebit_numerics *numerics, const operand *a, const operand *b,
                   int64_t first, int64_t end, float c)
{
    moebit_accumulate model = numerics->accumulate;
    if (IS_ONE_OF(model, 0, MOEBIT_ACCUMULATE_EXACT) || a->type == &F32 || b->type == &F32)
        return exact_sum(a, b, first, end, c);
    bool lowered = numerics->instruction == MOEBIT_INSTRUCTION_MMA_SYNC && is_fp8(a) && is_fp8(b) &&
                   (model == MOEBIT_ACCUMULATE_SM90 || model == MOEBIT_ACCUMULATE_SM100);
    tensor_core core =
        lowered ? (tensor_core){32, 1, 25, 23, -133, &F16} : core_for(numerics, a, b);
    bool long_steps =
        numerics->instruction == MOEBIT_INSTRUCTION_K96 && is_b300_pair(numerics, a, b);
    for (int64_t k = first; k < end; k += core.step) {
        if (long_steps) /* 96, 96, 64 in a tile of 256, and 96, 96, 96, 96, 64, 64 in one of 512 */
            core.step =
                (numerics->tile_k == MOEBIT_TILE_K_512 ? k % 512 < 384 : k % 256 < 192) ? 96 : 64;
        int64_t stop = lesser(k + core.step, end);
        if (lowered)
            c = step(&core, a, b, k, stop, 0xc, step(&core, a, b, k, stop, 0x3, 0)) + c;
        else
            c = step(&core, a, b, k, stop, 0xf, c);
    }
    return c;
}

static float promoted_chain(const moebit_numerics *numerics, const operand *a, const operand *b,
                            int64_t first, int64_t end, float c)
{
    bool scaled = a->group_scales || b->group_scales;
    if (!scaled && !(numerics->promotion == MOEBIT_PROMOTION_128 && is_fp8(a) && is_fp8(b)))
        return chain(numerics, a, b, first, end, c);
    for (int64_t k = first; k < end; k += 128) {
        float sa = a->group_scales ? a->group_scales[k / 128] : 1;
        float sb = b->group_scales ? b->group_scales[k / 128] : 1;
        float part = chain(numerics, a, b, k, lesser(k + 128, end), 0);
        if (numerics->scale_order == MOEBIT_SCALE_ORDER_INPUT_FIRST)
            c = fmaf(part * sa, sb, c);
        else if (numerics->scale_order == MOEBIT_SCALE_ORDER_WEIGHT_FIRST)
            c = fmaf(part * sb, sa, c);
        else
            c = fmaf(sa * sb, part, c);
    }
    return c;
}

static float dot(const moebit_numerics *numerics, const operand *a, const operand *b, int64_t depth,
                 float c)
{
    int64_t parts = numerics->split_k > 1 ? numerics->split_k : 1;
    int64_t tile = numerics->tile_k == MOEBIT_TILE_K_512   ? 512
                   : numerics->tile_k == MOEBIT_TILE_K_256 ? 256
                                                           : 128;
    if (tile == 128 && numerics->instruction == MOEBIT_INSTRUCTION_K96 &&
        is_b300_pair(numerics, a, b))
        tile = 256;
    int64_t length = (depth + parts * tile - 1) / (parts * tile) * tile;
    float sum = promoted_chain(numerics, a, b, 0, lesser(length, depth), c);
    for (int64_t k = length; k < depth; k += length)
        sum += promoted_chain(numerics, a, b, k, lesser(k + length, depth), 0);
    return sum;
}

static operand *load(moebit_format format, moebit_tensor data, moebit_tensor scale, int64_t depth)
{
    operand *rows = scratch((size_t)rows_of(data) * sizeof *rows);
    for (int64_t row = 0; row < rows_of(data); row++) {
        float *values = scratch(2 * (size_t)depth * sizeof *values), *scales = values + depth;
        for (int64_t k = 0; k < depth; k++) {
            values[k] = oracle_element(format, data, row, k);
            scales[k] = oracle_block_scale(format, scale, row, k);
        }
        rows[row] = (operand){format, type_of(format), values, scales, NULL};
        if (format == MOEBIT_FORMAT_FP8_BLOCK)
            rows[row].group_scales =
                get_row(scale, rows_of(scale) == rows_of(data) ? row : row / 128);
    }
    return rows;
}

void oracle_dot(const moebit_dot_args *args)
{
    oracle_require_numerics(args->numerics);
    oracle_require("format", (int)args->a_format);
    oracle_require("format", (int)args->b_format);
    oracle_require("pairing", (int)args->pairing);
    int64_t depth = cols_of(args->a) * moebit_format_describe(args->a_format)->packing;
    const operand *a = load(args->a_format, args->a, args->a_scale, depth);
    const operand *b = load(args->b_format, args->b, args->b_scale, depth);
    for (int64_t m = 0; m < rows_of(args->d); m++) {
        for (int64_t n = 0; n < cols_of(args->d); n++) {
            float c = args->c.dtype ? get(args->c, m, n) : 0;
            const operand *left = &a[args->pairing == MOEBIT_PAIRING_ROWS ? n : m];
            set(args->d, m, n, dot(args->numerics, left, &b[n], depth, c));
        }
    }
}
