/* Tokens times one matrix of GEMM1's size, in any two formats. */
#include "bench/session.h"

#include "common/numerics/recipe.h"

static void make(bench_session *session)
{
    const bench_options *options = session->options;
    const moebit_shape *shape = &options->shape;
    const moebit_tensor weights =
        bench_gaussian(session, 2 * (int64_t)shape->intermediate, shape->hidden, 1, false);
    session->w13 = bench_quantized(session, weights, shape->format, 5, MOEBIT_FP8_BLOCK);
    session->x = bench_quantized(session, bench_tokens(session, shape->hidden), options->act_format,
                                 bench_token_amax(session), 1);
}

static void prepare(bench_session *session, bench_side *side)
{
    side->constants[0] = bench_upload(session, side, session->w13.data);
    side->constants[1] = bench_upload(session, side, session->w13.scale);
}

static void bind(bench_session *session, bench_side *side)
{
    const bench_options *options = session->options;
    moebit_dot_args *args = &side->args.dot;
    moebit_dot_defaults(args, sizeof *args);
    args->numerics = &options->numerics;
    args->a_format = options->act_format;
    args->b_format = options->shape.format;
    args->a = bench_upload_tokens(session, side, session->x.data);
    args->a_scale = bench_upload_tokens(session, side, session->x.scale);
    args->b = side->constants[0];
    args->b_scale = side->constants[1];
    args->d = side->outputs[0] =
        bench_tensor(session, side->context, MOEBIT_DTYPE_F32, side->tokens, args->b.shape[0]);
}

static moebit_status call(const bench_side *side)
{
    return moebit_dot(side->context, &side->args.dot);
}

static void weigh(bench_session *session, const bench_side *side, bench_yardstick *yardstick)
{
    const moebit_shape *shape = &session->options->shape;
    yardstick->bytes = (double)(bench_bytes(&session->w13.data) + bench_bytes(&session->w13.scale));
    yardstick->multiply_adds = 2.0 * (double)side->tokens * shape->hidden * shape->intermediate;
    bench_dot_baseline(session, side->tokens, yardstick);
}

const bench_workload bench_dot = {make, prepare, bind, call, weigh};
