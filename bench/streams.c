/* The operations that memory bandwidth bounds. Their baseline is a copy that moves as much. */
#include "bench/session.h"

static void make_tokens(bench_session *session)
{
    const int64_t hidden = session->options->shape.hidden;
    session->x.data = bench_tokens(session, hidden);
    const moebit_tensor gain = bench_gaussian(session, 1, hidden, 1, false);
    session->gain.data = moebit_tensor_1d(gain.data, gain.dtype, hidden);
}

/* The norm's weight and the quantizer's encode multiplier. */
static void prepare(bench_session *session, bench_side *side)
{
    const moebit_format format = session->options->act_format;
    const float encode = 1 / bench_decode_scale(format, bench_token_amax(session));
    side->constants[0] = bench_upload(session, side, session->gain.data);
    if (moebit_has_global_scale(format))
        side->constants[1] =
            bench_upload(session, side, moebit_tensor_1d(&encode, MOEBIT_DTYPE_F32, 1));
}

static void allocate_quantized(bench_session *session, bench_side *side)
{
    const bench_matrix out =
        bench_quantized_shape(session, side->context, session->options->act_format, side->tokens,
                              session->options->shape.hidden, 1);
    side->outputs[0] = out.data;
    side->outputs[1] = out.scale;
}

static void weigh_rows(bench_session *session, const bench_side *side, int64_t input_rows,
                       bench_yardstick *yardstick)
{
    yardstick->bytes = (double)(side->tokens * input_rows * bench_row_bytes(&session->x.data) +
                                bench_bytes(&side->outputs[0]) + bench_bytes(&side->outputs[1]));
    bench_copy_baseline(session, yardstick);
}

static void weigh_quantizer(bench_session *session, const bench_side *side,
                            bench_yardstick *yardstick)
{
    weigh_rows(session, side, 1, yardstick);
}

static void bind_quantize(bench_session *session, bench_side *side)
{
    moebit_quantize_args *args = &side->args.quantize;
    moebit_quantize_defaults(args, sizeof *args);
    allocate_quantized(session, side);
    args->numerics = &session->options->numerics;
    args->format = session->options->act_format;
    args->x = bench_upload_tokens(session, side, session->x.data);
    args->global_scale = side->constants[1];
    args->data = side->outputs[0];
    args->scale = side->outputs[1];
}

static moebit_status call_quantize(const bench_side *side)
{
    return moebit_quantize(side->context, &side->args.quantize);
}

const bench_workload bench_quantize = {make_tokens, prepare, bind_quantize, call_quantize,
                                       weigh_quantizer};

static void bind_norm(bench_session *session, bench_side *side)
{
    moebit_norm_args *args = &side->args.norm;
    moebit_norm_defaults(args, sizeof *args);
    allocate_quantized(session, side);
    args->numerics = &session->options->numerics;
    args->format = session->options->act_format;
    args->x = bench_upload_tokens(session, side, session->x.data);
    args->weight = side->constants[0];
    args->global_scale = side->constants[1];
    args->y = side->outputs[0];
    args->y_scale = side->outputs[1];
}

static moebit_status call_norm(const bench_side *side)
{
    return moebit_norm(side->context, &side->args.norm);
}

const bench_workload bench_norm_quantize = {make_tokens, prepare, bind_norm, call_norm,
                                            weigh_quantizer};

/* The tokens are the residual, and `logits` the routing weights. */
static void make_expert_rows(bench_session *session)
{
    const moebit_shape *shape = &session->options->shape;
    make_tokens(session);
    session->rows.data = bench_tokens(session, (int64_t)shape->top_k * shape->hidden);
    session->logits.data =
        bench_gaussian(session, session->options->most_tokens, shape->top_k, 0.25f, false);
}

static moebit_tensor identity_map(bench_session *session, const bench_side *side, int64_t slots)
{
    const moebit_tensor map =
        bench_tensor(session, session->host, MOEBIT_DTYPE_I32, side->tokens, slots);
    for (int64_t route = 0; route < side->tokens * slots && bench_ok(session); route++)
        ((int32_t *)map.data)[route] = (int32_t)route;
    return bench_upload(session, side, map);
}

static void bind_finalize(bench_session *session, bench_side *side)
{
    const moebit_shape *shape = &session->options->shape;
    moebit_finalize_args *args = &side->args.finalize;
    moebit_finalize_defaults(args, sizeof *args);
    args->numerics = &session->options->numerics;
    args->norm_variant = MOEBIT_NORM_SINGLE_ROUNDING;
    args->rows = moebit_tensor_2d(bench_upload_tokens(session, side, session->rows.data).data,
                                  MOEBIT_DTYPE_BF16, side->tokens * shape->top_k, shape->hidden);
    args->row_map = identity_map(session, side, shape->top_k);
    args->weights = bench_upload_tokens(session, side, session->logits.data);
    args->residual = bench_upload_tokens(session, side, session->x.data);
    args->norm_weight = side->constants[0];
    for (int i = 0; i < BENCH_MAX_OUTPUTS; i++)
        side->outputs[i] =
            bench_tensor(session, side->context, MOEBIT_DTYPE_BF16, side->tokens, shape->hidden);
    args->residual_out = side->outputs[0];
    args->norm_out = side->outputs[1];
}

static moebit_status call_finalize(const bench_side *side)
{
    return moebit_finalize(side->context, &side->args.finalize);
}

static void weigh_finalize(bench_session *session, const bench_side *side,
                           bench_yardstick *yardstick)
{
    weigh_rows(session, side, session->options->shape.top_k + 1, yardstick);
}

const bench_workload bench_finalize_norm = {make_expert_rows, prepare, bind_finalize, call_finalize,
                                            weigh_finalize};
