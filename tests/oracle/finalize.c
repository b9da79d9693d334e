/* The finalize variants, a function each. Subnormals are kept, and `y` is required. */
#include "tests/oracle/oracle.h"

#include <float.h>
#include <math.h>

/* One token on one rank: its live slots, in order. */
typedef struct routes {
    const moebit_finalize_args *args;
    int count;
    struct route {
        float *row;
        float weight, arrival;
    } at[MOEBIT_MAX_SLOTS];
} routes;

static float rn(const moebit_finalize_args *args, float value)
{
    return round_to(element_type_of(args->y.dtype), value);
}

static moebit_norm_args norm_of(const moebit_finalize_args *args, moebit_tensor x,
                                moebit_tensor weight, float eps, moebit_tensor y)
{
    moebit_norm_args norm;
    moebit_norm_defaults(&norm, sizeof norm);
    norm.numerics = args->numerics;
    norm.x = x, norm.weight = weight, norm.eps = eps, norm.y = y;
    norm.gain_center = args->gain_center;
    norm.weight_before_norm = args->weight_before_norm;
    return norm;
}

static float arrival_of(const moebit_finalize_args *args, int64_t token, int slot, float row)
{
    if (args->arrival.dtype)
        return get(args->arrival, token, slot);
    if (args->numerics->atomic_order == MOEBIT_ATOMIC_ORDER_SLOT_REVERSED)
        return (float)-slot;
    return args->numerics->atomic_order == MOEBIT_ATOMIC_ORDER_SLOT ? (float)slot : row;
}

static void send_home(moebit_combine_dtype dtype, float *row, int64_t count)
{
    bool fp4 = dtype == MOEBIT_COMBINE_DTYPE_NVFP4;
    int64_t width = fp4 ? 16 : 32;
    for (float *block = row; (fp4 || dtype == MOEBIT_COMBINE_DTYPE_MXFP8) && block < row + count;
         block += width) {
        float *end = block + width < row + count ? block + width : row + count, a = NAN;
        for (float *x = block; x < end; x++)
            a = fmaxf(a, fabsf(*x));
        float s =
            fp4 ? round_to(&BF16, a) * (1.0f / 6) : decode_e8m0(encode_e8m0_up(a * (1.0f / 448)));
        float r = fminf(rcp_approx(s), FLT_MAX) * fminf(s * 1e30f, 1);
        for (float *x = block; x < end; x++)
            *x = round_to(fp4 ? &E2M1 : &E4M3, *x * r) * s;
    }
}

static void gather(routes *r, int64_t rank, int64_t token)
{
    const moebit_finalize_args *args = r->args;
    int64_t rank_rows = args->rows.shape[args->rows.rank - 2], hidden = cols_of(args->y);
    r->count = 0;
    for (int slot = 0; slot < cols_of(args->row_map); slot++) {
        float row = get(args->row_map, rank * rows_of(args->y) + token, slot);
        if (row < 0 || row >= (float)rank_rows)
            continue;
        float *values = get_row(args->rows, rank * rank_rows + (int64_t)row);
        if (args->variant == MOEBIT_FINALIZE_EXPERT_NORM) {
            moebit_tensor wide = moebit_tensor_2d(values, MOEBIT_DTYPE_F32, 1, hidden);
            moebit_norm_args norm = norm_of(args, wide, args->norm_weight, args->eps, wide);
            oracle_norm(&norm);
        } else {
            send_home(args->numerics->combine_dtype, values, hidden);
        }
        float weight = args->weights.dtype ? get(args->weights, token, slot) : 1;
        r->at[r->count++] = (struct route){values, weight, arrival_of(args, token, slot, row)};
    }
}

static void sort_by_arrival(routes *r)
{
    for (int i = 1; i < r->count; i++) {
        for (int j = i; j > 0 && r->at[j].arrival < r->at[j - 1].arrival; j--) {
            struct route later = r->at[j - 1];
            r->at[j - 1] = r->at[j];
            r->at[j] = later;
        }
    }
}

static bool is_atomic(const moebit_finalize_args *args)
{
    return args->variant == MOEBIT_FINALIZE_CUTEDSL_ATOMIC ||
           (args->variant == MOEBIT_FINALIZE_TRTLLM &&
            args->numerics->combine == MOEBIT_COMBINE_ATOMIC);
}

static float partial_sum(const routes *r, int64_t col, float shared)
{
    const moebit_finalize_args *args = r->args;
    bool scales_weights = args->variant == MOEBIT_FINALIZE_CUTEDSL_ALLREDUCE;
    float a = args->variant == MOEBIT_FINALIZE_BOUNDARY && r->count ? -0.0f : 0;
    for (int k = 0; k < r->count; k++) {
        float x = r->at[k].row[col], w = r->at[k].weight;
        if (is_atomic(args) || args->variant == MOEBIT_FINALIZE_TRTLLM_ALLREDUCE)
            a = rn(args, a + rn(args, x * w));
        else if (args->variant == MOEBIT_FINALIZE_TRTLLM &&
                 args->numerics->combine == MOEBIT_COMBINE_ROUNDED)
            a += rn(args, x * w);
        else if (args->variant == MOEBIT_FINALIZE_TRTLLM &&
                 args->numerics->combine == MOEBIT_COMBINE_UNFUSED)
            a += x * w;
        else if (!scales_weights)
            a = fmaf(x, w, a);
        else if (w != 0 || args->numerics->rank_sum != MOEBIT_RANK_SUM_SWITCH)
            a = fmaf(x, w * args->routed_scale, a);
    }
    if (!scales_weights)
        a = rn(args, rn(args, a) * args->routed_scale);
    return rn(args, a + shared);
}

/* The sums over slots and ranks, before their last rounding. */
static moebit_tensor sums(const moebit_finalize_args *args)
{
    int64_t tokens = rows_of(args->y), hidden = cols_of(args->y);
    int64_t ranks = args->rows.rank == 3 ? args->rows.shape[0] : 1;
    bool cutedsl = args->variant == MOEBIT_FINALIZE_CUTEDSL_ALLREDUCE;
    bool mailed = finalizes_over_ranks(args->variant);
    moebit_tensor result = new_matrix(MOEBIT_DTYPE_F32, tokens, hidden);
    routes *r = scratch((size_t)ranks * sizeof *r);
    for (int64_t token = 0; token < tokens; token++) {
        for (int64_t rank = 0; rank < ranks; rank++) {
            r[rank].args = args;
            gather(&r[rank], rank, token);
            if (is_atomic(args) || (args->variant == MOEBIT_FINALIZE_TRTLLM &&
                                    args->numerics->combine == MOEBIT_COMBINE_SORTED))
                sort_by_arrival(&r[rank]);
        }
        for (int64_t col = 0; col < hidden; col++) {
            float lanes[2] = {mailed ? 0 : -0.0f, -0.0f};
            for (int64_t rank = 0; rank < ranks; rank++) {
                float shared = args->shared_output.dtype
                                   ? get(args->shared_output, rank * tokens + token, col)
                                   : -0.0f;
                float *lane =
                    &lanes[cutedsl && args->numerics->rank_sum == MOEBIT_RANK_SUM_TWO_LANES
                               ? rank % 2
                               : 0];
                *lane += partial_sum(&r[rank], col, shared);
                if (args->variant == MOEBIT_FINALIZE_TRTLLM_ALLREDUCE)
                    *lane = rn(args, *lane);
            }
            set(result, token, col, lanes[0] + lanes[1]);
        }
    }
    return result;
}

static void boundary(const moebit_finalize_args *args)
{
    if (args->post_eps >= 0) {
        moebit_norm_args post = norm_of(args, args->y, args->post_weight, args->post_eps, args->y);
        oracle_norm(&post);
    }
    for (int64_t i = 0; i < rows_of(args->residual) * cols_of(args->y); i++)
        set(args->residual_out, 0, i,
            rn(args, get(args->y, 0, i) * args->branch_scale) +
                rn(args, get(args->residual, 0, i) * args->residual_scale));
    if (args->next_eps >= 0) {
        moebit_norm_args next =
            norm_of(args, args->residual_out, args->next_weight, args->next_eps, args->norm_out);
        oracle_norm(&next);
    }
}

static void all_reduce_tail(const moebit_finalize_args *args, moebit_tensor sum)
{
    if (args->numerics->rank_sum == MOEBIT_RANK_SUM_SWITCH)
        sum = args->y;
    for (int64_t i = 0; i < rows_of(sum) * cols_of(sum); i++)
        set(args->residual_out, 0, i, get(sum, 0, i) + get(args->residual, 0, i));
    moebit_norm_args norm =
        norm_of(args, args->residual_out, args->norm_weight, args->eps, args->norm_out);
    oracle_norm(&norm);
}

void oracle_finalize(const moebit_finalize_args *args)
{
    oracle_require_numerics(args->numerics);
    oracle_require("finalize_variant", (int)args->variant);
    moebit_tensor sum = sums(args);
    for (int64_t i = 0; i < rows_of(sum) * cols_of(sum); i++)
        set(args->y, 0, i, get(sum, 0, i));
    if (args->variant == MOEBIT_FINALIZE_BOUNDARY) {
        boundary(args);
    } else if (args->variant == MOEBIT_FINALIZE_TRTLLM_ALLREDUCE ||
               args->variant == MOEBIT_FINALIZE_CUTEDSL_ALLREDUCE) {
        all_reduce_tail(args, sum);
    } else if (args->norm_out.dtype) {
        moebit_norm_args norm =
            norm_of(args, args->y, args->norm_weight, args->eps, args->norm_out);
        norm.variant = args->norm_variant;
        norm.residual = args->residual, norm.residual_out = args->residual_out;
        norm.residual_rounding = args->residual_rounding;
        oracle_norm(&norm);
    }
}
