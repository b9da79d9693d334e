/* The quantizers, a formula for each recipe. Scales are linear. */
#include "tests/oracle/oracle.h"

#include <float.h>
#include <math.h>

#define SIXTH (1.0f / 6)

/* A block of elements, or all that share an FP8 scale. */
typedef struct block {
    const moebit_quantize_args *args;
    moebit_recipe recipe;
    int64_t row, rows, col, cols;
} block;

typedef struct global_scale {
    float encode, decode, row_amax;
} global_scale;

typedef uint32_t (*encoder)(float);

static bool flushes(const block *b)
{
    return b->args->format == MOEBIT_FORMAT_FP8_BLOCK
               ? IS_ONE_OF(b->recipe, MOEBIT_RECIPE_TRTLLM, MOEBIT_RECIPE_TRTLLM_GEMM)
               : is_flashinfer_recipe(b->recipe);
}

static float kept(const block *b, float value)
{
    return flushes(b) ? flushed(value) : value;
}

static float mul(const block *b, float x, float y)
{
    return kept(b, kept(b, x) * kept(b, y));
}

static float quotient(const block *b, float x, float y)
{
    return kept(b, kept(b, x) / kept(b, y));
}

static float input(const block *b, int64_t i)
{
    int64_t col = b->col + i % b->cols;
    return col < cols_of(b->args->x) ? kept(b, get(b->args->x, b->row + i / b->cols, col)) : 0;
}

/* A NaN is ignored. Maxima over more than a block start from 0, and others from an element. */
static float amax(const block *b)
{
    bool fp32_scales = moebit_format_describe(b->args->format)->scale_dtype == MOEBIT_DTYPE_F32;
    float largest = fp32_scales || b->cols > 32 ? 0 : NAN;
    for (int64_t i = 0; i < b->rows * b->cols; i++)
        largest = fmaxf(largest, fabsf(input(b, i)));
    return largest;
}

static uint32_t e2m1(float y)
{
    return encode(&E2M1, y);
}

static uint32_t e2m1_lt(float y)
{
    return y == 0 ? 0 : e2m1(y);
}

static uint32_t e2m1_ties_down(float y)
{
    return e2m1(nextafterf(fabsf(y), 0));
}

static uint32_t e2m1_le(float y)
{
    return e2m1_ties_down(y) | (y <= 0 ? 8 : 0);
}

static uint32_t e2m1_nz(float y)
{
    return e2m1_ties_down(y) | (y < 0 && e2m1_ties_down(y) ? 8 : 0);
}

static uint32_t e4m3(float y)
{
    return encode(&E4M3, y);
}

static uint32_t e4m3_sat(float y)
{
    return e4m3(fmaxf(-448, fminf(y, 448)));
}

/* Writes the codes of x * multiplier / divisor, one of the two being 1. */
static void emit(const block *b, encoder code, float multiplier, float divisor)
{
    moebit_tensor data = b->args->data;
    for (int64_t i = 0; i < b->rows * b->cols; i++) {
        uint32_t q = code(mul(b, input(b, i), multiplier) / divisor);
        int64_t row = b->row + i / b->cols, col = b->col + i % b->cols;
        if (data.dtype == MOEBIT_DTYPE_U8)
            set_nibble(data, row, col, q);
        else if (col < cols_of(data))
            set_code(data, row, col, q);
    }
}

static float four_over_six_error(const block *b, const global_scale *g, float scale, float r,
                                 float d)
{
    const moebit_numerics *n = b->args->numerics;
    float halves[2] = {0, 0};
    for (int i = 0; i < 16; i++) {
        float x = input(b, i), p = round_to(&E2M1, mul(b, x, r)) * scale, difference;
        float range = n->scale_max == MOEBIT_SCALE_MAX_256 ? 6 * 256 : 6 * 448;
        if (n->error_domain == MOEBIT_ERROR_DOMAIN_SCALED)
            difference = p - mul(b, x, g->encode);
        else if (g->row_amax > 0)
            difference = quotient(b, mul(b, p, g->row_amax), range) - x;
        else
            difference = mul(b, p, d) - x;
        halves[n->error_sum == MOEBIT_ERROR_SUM_HALVES && i >= 8] +=
            n->error_metric == MOEBIT_ERROR_METRIC_MSE ? mul(b, difference, difference)
                                                       : fabsf(flushed(difference));
    }
    return halves[0] + halves[1];
}

static uint32_t zero_code(float y)
{
    (void)y;
    return 0;
}

static float four_over_six(const block *b, const global_scale *g)
{
    bool ieee = b->recipe == MOEBIT_RECIPE_FLASHINFER_IEEE_4OVER6;
    float a = amax(b);
    if (a == 0) {
        emit(b, zero_code, 1, 1);
        return 0;
    }
    float t = mul(b, g->encode, ieee ? quotient(b, a, 6) : mul(b, a, SIXTH));
    float d = ieee ? quotient(b, 1, g->encode) : rcp_approx(g->encode);
    float scale[2] = {round_to(&E4M3, t), round_to(&E4M3, t * 1.5f)}, r[2], error[2];
    for (int i = 0; i < 2; i++) {
        float unit = mul(b, scale[i], d);
        r[i] = ieee ? fminf(quotient(b, 1, unit), FLT_MAX) : rcp_approx(unit);
        error[i] = four_over_six_error(b, g, scale[i], r[i], d);
    }
    int best = error[1] < error[0];
    emit(b, e2m1, r[best], 1);
    return scale[best];
}

static float inverse_or_zero(float v)
{
    return v == 0 ? 0 : 1 / v;
}

static uint32_t e2m1_no_minus_zero(float y)
{
    return e2m1(fabsf(y)) == 0 ? 0 : e2m1(y);
}

/* Writes the codes and returns the scale. */
static float nvfp4_block(const block *b, const global_scale *global)
{
    float a = amax(b), g = global->encode, s = round_to(&E4M3, mul(b, g, mul(b, a, SIXTH)));
    switch (b->recipe) {
    case MOEBIT_RECIPE_FLASHINFER:
        emit(b, e2m1, a != 0 ? rcp_approx(s * rcp_approx(g)) : 0, 1);
        return s;
    case MOEBIT_RECIPE_VLLM:
    case MOEBIT_RECIPE_VLLM_NORM:
        emit(b, b->recipe == MOEBIT_RECIPE_VLLM ? e2m1 : e2m1_lt,
             s != 0 ? rcp_approx(s * rcp_approx(g)) : 0, 1);
        return s;
    case MOEBIT_RECIPE_FLASHINFER_IEEE:
        s = round_to(&E4M3, a != 0 ? mul(b, a, mul(b, g, SIXTH)) : 0);
        emit(b, e2m1, a != 0 ? fminf(quotient(b, 1, mul(b, s, quotient(b, 1, g))), FLT_MAX) : 0, 1);
        return s;
    case MOEBIT_RECIPE_VLLM_REF:
        emit(b, e2m1_lt, inverse_or_zero(s * inverse_or_zero(g)), 1);
        return s;
    case MOEBIT_RECIPE_MODELOPT:
        s = a / (6 * global->decode);
        s = round_to(&E4M3, s == 0 ? 1 : s < 0x1p-9f ? 0x1p-9f : s);
        emit(b, e2m1_lt, 1, s * global->decode);
        return s;
    case MOEBIT_RECIPE_TORCHAO:
        s = round_to(&E4M3, fminf(fmaxf((a / 6) / global->decode, 1.0f / 64), 448));
        emit(b, e2m1, (1 / global->decode) / s, 1);
        return s;
    case MOEBIT_RECIPE_COMPRESSED_TENSORS:
        s = round_to(&E4M3, g * round_to(element_type_of(b->args->x.dtype), a / 6));
        s = s == 0 ? 0.125f : s;
        emit(b, e2m1_lt, 1, s / g);
        return s;
    case MOEBIT_RECIPE_CUTEDSL:
        emit(b, e2m1, fminf(rcp_approx(s) * g, FLT_MAX), 1);
        return s;
    case MOEBIT_RECIPE_CUTEDSL_WIRE:
        emit(b, e2m1, s == 0 ? 0 : fminf(g * rcp_approx(s), FLT_MAX), 1);
        return s;
    case MOEBIT_RECIPE_MEGAMOE:
        s = round_to(&E4M3, fmaxf(a * SIXTH * g, 0x1p-9f));
        emit(b, e2m1_no_minus_zero, 1, s / g);
        return s;
    case MOEBIT_RECIPE_DEEPGEMM:
        g = global->decode == 0 ? 0 : rcp_approx(global->decode);
        s = round_to(&E4M3, fmaxf(a * SIXTH * g, 0x1p-9f));
        emit(b, e2m1, g * rcp_approx(s), 1);
        return s;
    case MOEBIT_RECIPE_TRTLLM:
        s = round_to(&E4M3, fabsf(a * g) * SIXTH);
        for (int64_t i = 0; i < b->cols; i++)
            set_nibble(b->args->data, b->row, b->col + i,
                       e2m1(flushed(flushed(input(b, i)) * (s == 0 ? 0 : rcp_approx(s))) * g));
        return s;
    case MOEBIT_RECIPE_FLASHINFER_NORM:
        s = round_to(&E4M3, fminf((g * a) * SIXTH, 448));
        emit(b, e2m1, (s == 0 ? 0 : rcp_approx(s)) * g, 1);
        return s;
    case MOEBIT_RECIPE_FLASHINFER_4OVER6:
    case MOEBIT_RECIPE_FLASHINFER_IEEE_4OVER6:
        return four_over_six(b, global);
    case MOEBIT_RECIPE_RCEIL:
    case MOEBIT_RECIPE_OCP:
    case MOEBIT_RECIPE_CEIL:
    case MOEBIT_RECIPE_EVEN:
    case MOEBIT_RECIPE_TRTLLM_GEMM:
    case MOEBIT_RECIPE_BATCH_INVARIANT:
    case MOEBIT_RECIPE_VLLM_FUSED:
    case MOEBIT_RECIPE_VLLM_TRITON:
        break;
    }
    oracle_unknown("recipe", (int)b->recipe);
}

static global_scale tensor_scale(const block *whole)
{
    const moebit_quantize_args *args = whole->args;
    const element_type *type = element_type_of(args->x.dtype);
    float g = args->global_scale.dtype ? get(args->global_scale, 0, 0) : 1;
    if (args->global_decode_scale.dtype ||
        (whole->recipe == MOEBIT_RECIPE_MODELOPT && !args->global_scale.dtype)) {
        float d = args->global_decode_scale.dtype ? get(args->global_decode_scale, 0, 0)
                                                  : amax(whole) / 2688;
        return (global_scale){1 / d, d, 0};
    }
    if (whole->recipe == MOEBIT_RECIPE_COMPRESSED_TENSORS && !args->global_scale.dtype) {
        float range = fmaxf(amax(whole), ldexpf(1, least_exponent(type)));
        g = round_to(type, round_to(type, 1 / range) * 2688);
        g = isfinite(g) ? g : 1;
    }
    return (global_scale){g, 1 / g, 0};
}

static global_scale token_scale(const block *row)
{
    float a = fmaxf(amax(row), 0), base = row->args->per_token_base;
    bool ieee = row->recipe == MOEBIT_RECIPE_FLASHINFER_IEEE;
    if (!ieee && row->recipe != MOEBIT_RECIPE_FLASHINFER_IEEE_4OVER6)
        return (global_scale){rcp_approx(mul(row, a, base)), mul(row, a, base), a};
    if (a == 0)
        return (global_scale){ieee ? FLT_MAX : 0, 0, a};
    float g = fminf(quotient(row, 1 / base, a), FLT_MAX);
    g = g == 0 ? 1 : g;
    return (global_scale){g, quotient(row, 1, g), a};
}

static void nvfp4(const block *whole)
{
    const moebit_quantize_args *args = whole->args;
    global_scale global = tensor_scale(whole);
    fill(args->global_scale_out, global.encode);
    fill(args->global_decode_scale_out, global.decode);
    for (int64_t row = 0; row < whole->rows; row++) {
        if (args->per_token_base != 0) {
            global = token_scale(&(block){args, whole->recipe, row, 1, 0, whole->cols});
            set(args->token_scale, 0, row, global.decode);
        }
        for (int64_t col = 0; col < whole->cols; col += 16) {
            float scale = nvfp4_block(&(block){args, whole->recipe, row, 1, col, 16}, &global);
            set_code(args->scale, row, col / 16, e4m3(scale));
        }
    }
}

/* Writes the codes and returns the scale byte. */
static uint32_t mx_block(const block *b)
{
    bool fp4 = b->args->format == MOEBIT_FORMAT_MXFP4;
    encoder code = fp4 ? e2m1 : e4m3;
    float a = amax(b);
    int field = (int)(bits_of(a) >> 23), headroom = fp4 ? 2 : 8;
    int e = (int)encode_e8m0_up(mul(b, a, fp4 ? SIXTH : 1.0f / 448));
    if (b->recipe == MOEBIT_RECIPE_FLASHINFER) {
        emit(b, fp4 ? e2m1 : e4m3_sat, e == 0 || e >= 254 ? 0 : ldexpf(1, 127 - e), 1);
        return (uint32_t)e;
    }
    if (b->recipe == MOEBIT_RECIPE_OCP) {
        e = field - headroom;
    } else if (b->recipe == MOEBIT_RECIPE_CEIL) {
        e = field + (a > ldexpf(1, field - 127)) - headroom;
    } else if (b->recipe == MOEBIT_RECIPE_EVEN) {
        /* The exponent that the maximum has once it is rounded to an element's precision. */
        e = field + (rintf(ldexpf(a, (fp4 ? 128 : 130) - field)) == (fp4 ? 4.0f : 16.0f)) -
            headroom;
    } else if (b->recipe == MOEBIT_RECIPE_COMPRESSED_TENSORS) {
        e = field + ((bits_of(a) & 0x7fffff) >= 0x600000) - headroom;
        code = fp4 ? e2m1_lt : e4m3;
    } else if (b->recipe == MOEBIT_RECIPE_MODELOPT) {
        e = (int)encode_e8m0_up(a / 6);
        code = e2m1_le;
    } else if (b->recipe == MOEBIT_RECIPE_DEEPGEMM) {
        e = (int)encode_e8m0_up(fmaxf(a, 1e-4f) / (fp4 ? 6 : 448));
        code = fp4 ? e2m1_nz : e4m3;
    }
    e = e < 0 ? 0 : e;
    emit(b, code, ldexpf(1, 127 - e), 1);
    return (uint32_t)e;
}

static float power_of_two_scale(const block *b, float scale)
{
    if (b->args->numerics->scale_type != MOEBIT_SCALE_TYPE_UE8M0)
        return scale;
    uint32_t e = encode_e8m0_up(b->recipe == MOEBIT_RECIPE_VLLM ? fmaxf(scale, 1e-10f) : scale);
    return decode_e8m0(e < 1 ? 1 : e > 254 ? 254 : e);
}

/* Writes the codes and returns the scale. */
static float fp8_block(const block *b)
{
    const moebit_quantize_args *args = b->args;
    float a = amax(b), s;
    if (b->recipe == MOEBIT_RECIPE_TORCHAO) {
        const bool rows = args->format == MOEBIT_FORMAT_FP8_TOKEN;
        s = round_to(element_type_of(args->x.dtype),
                     fminf(a, rows ? args->amax_limit : INFINITY) / 448);
        s = args->global_scale.dtype                  ? 1 / get(args->global_scale, 0, 0)
            : args->global_decode_scale.dtype         ? get(args->global_decode_scale, 0, 0)
            : args->format == MOEBIT_FORMAT_FP8_BLOCK ? power_of_two_scale(b, s)
                                                      : s;
        emit(b, e4m3, 1, s == 0 ? 1 : s);
    } else if (args->format == MOEBIT_FORMAT_FP8_TENSOR && args->global_scale.dtype) {
        s = 1 / get(args->global_scale, 0, 0);
        emit(b, e4m3_sat, get(args->global_scale, 0, 0), 1);
    } else if (args->format == MOEBIT_FORMAT_FP8_TENSOR) {
        s = args->global_decode_scale.dtype ? get(args->global_decode_scale, 0, 0) : a / 448;
        emit(b, e4m3_sat, 1 / s, 1);
    } else if (args->format == MOEBIT_FORMAT_FP8_TOKEN) {
        s = fmaxf(fminf(a, args->amax_limit) / 448, 1.0f / 229376);
        emit(b, e4m3_sat, 1, s);
    } else if (b->recipe == MOEBIT_RECIPE_DEEPGEMM) {
        s = power_of_two_scale(b, fmaxf(a, 1e-4f) / 448);
        emit(b, e4m3, 1 / s, 1);
    } else if (b->recipe == MOEBIT_RECIPE_TRTLLM_GEMM) {
        float e = 448 * rcp_approx(fmaxf(a, 1.3165538e-36f));
        s = power_of_two_scale(b, rcp_approx(e));
        emit(b, e4m3, args->numerics->scale_type == MOEBIT_SCALE_TYPE_UE8M0 ? 1 / s : e, 1);
    } else if (b->recipe == MOEBIT_RECIPE_BATCH_INVARIANT) {
        s = power_of_two_scale(b, fmaxf(a / 448, 1e-12f));
        emit(b, e4m3, 1 / s, 1);
    } else if (b->recipe == MOEBIT_RECIPE_VLLM_FUSED) {
        s = power_of_two_scale(b, fmaxf(a / 448, 1.0f / (448 * 512)));
        emit(b, e4m3_sat, 1, s);
    } else if (b->recipe == MOEBIT_RECIPE_VLLM_TRITON) {
        s = power_of_two_scale(b, fmaxf(a, 1e-10f) * (1.0f / 448));
        emit(b, e4m3_sat, rcp_approx(s), 1);
    } else if (b->recipe == MOEBIT_RECIPE_TRTLLM) {
        s = power_of_two_scale(b, fmaxf(a * rcp_approx(448), FLT_MIN));
        emit(b, e4m3, rcp_approx(s), 1);
    } else {
        s = b->recipe == MOEBIT_RECIPE_VLLM ? fmaxf(a, 1e-10f) / 448 : fmaxf(a / 448, 1e-12f);
        s = power_of_two_scale(b, s);
        emit(b, e4m3_sat, 1, s);
    }
    return s;
}

/* Writes the codes and returns the scale. */
static float int4_group(const block *b)
{
    const moebit_quantize_args *args = b->args;
    const element_type *own = element_type_of(args->x.dtype),
                       *stored = element_type_of(args->scale.dtype);
    bool flashinfer = b->recipe == MOEBIT_RECIPE_FLASHINFER;
    float reach = 0;
    for (int64_t col = b->col; col < b->col + b->cols; col++) {
        float x = get(args->x, b->row, col);
        reach = fmaxf(reach, flashinfer && x > 0 ? x * (8.0f / 7) : fabsf(x));
    }
    float s = flashinfer ? reach / 8 : round_to(stored, round_to(own, reach / 7.5f));
    if (s == 0)
        s = flashinfer ? 1 : ldexpf(1, -stored->fraction_bits);
    for (int64_t col = b->col; col < b->col + b->cols; col++) {
        float x = get(args->x, b->row, col);
        float q = flashinfer ? x * (1 / s) : round_to(own == stored ? own : &F32, x / s);
        set_nibble(args->data, b->row, col,
                   isnan(q) ? 8 : (uint32_t)(fminf(fmaxf(nearbyintf(q), -8), 7) + 8));
    }
    return s;
}

void oracle_quantize(const moebit_quantize_args *args)
{
    oracle_require_numerics(args->numerics);
    oracle_require("format", (int)args->format);
    moebit_format format = args->format;
    const moebit_format_traits *traits = moebit_format_describe(format);
    bool mx = format == MOEBIT_FORMAT_MXFP4 || format == MOEBIT_FORMAT_MXFP8;
    block whole = {args, args->numerics->recipe,
                   0,    rows_of(args->x),
                   0,    cols_of(args->data) * traits->packing};
    if (!whole.recipe)
        whole.recipe = format == MOEBIT_FORMAT_NVFP4 ? MOEBIT_RECIPE_FLASHINFER_IEEE
                       : is_int4(format)             ? MOEBIT_RECIPE_COMPRESSED_TENSORS
                       : mx                          ? MOEBIT_RECIPE_RCEIL
                                                     : MOEBIT_RECIPE_VLLM;
    if (format == MOEBIT_FORMAT_NVFP4) {
        nvfp4(&whole);
        return;
    }
    int64_t height = format == MOEBIT_FORMAT_FP8_TENSOR ? whole.rows : args->block_rows;
    int64_t width = traits->block ? traits->block : whole.cols;
    for (int64_t row = 0; row < whole.rows; row += height) {
        for (int64_t col = 0; col < whole.cols; col += width) {
            int64_t rows = whole.rows - row < height ? whole.rows - row : height;
            block b = {args, whole.recipe, row, rows, col, width};
            if (mx)
                set_code(args->scale, row, col / width, mx_block(&b));
            else if (is_int4(format))
                set(args->scale, row, col / width, int4_group(&b));
            else
                set(args->scale, row / height, col / width, fp8_block(&b));
        }
    }
}
