/* Shares out the stages that work a row at a time. */
#include "cpu/cpu.h"

#include "ref/layout.h"
#include "ref/quantize.h"
#include "ref/ref.h"

#ifdef MOEBIT_EXPOSE_RACES
#define TASK_ELEMENTS 128 /* so that threads share the tests' small inputs too */
#else
#define TASK_ELEMENTS 16384 /* a few microseconds; a multiple of every format's block */
#endif
#define TASK_TOKENS 8 /* of routing */

/* A task is some whole rows, or one of the pieces of a long row. */
typedef struct spans {
    moebit_cpu_span *span;
    const void *job;
    int64_t rows, cols;
    int64_t task_rows, piece_cols;
} spans;

static void run_task(const void *work, int64_t index, int32_t thread)
{
    (void)thread;
    const spans *all = work;
    const int64_t pieces = moebit_ceil_div(all->cols, all->piece_cols);
    const int64_t first_row = index / pieces * all->task_rows;
    const int64_t first = index % pieces * all->piece_cols;
    for (int64_t row = first_row; row < moebit_least(first_row + all->task_rows, all->rows); row++)
        all->span(all->job, row, first, moebit_least(first + all->piece_cols, all->cols));
}

/* `col_elements` is the work in a column. */
static void share(moebit_context *context, spans all, int64_t col_elements)
{
    const int64_t task_cols = moebit_most(TASK_ELEMENTS / moebit_most(col_elements, 1), 1);
    all.task_rows = moebit_most(task_cols / all.cols, 1);
    all.piece_cols = all.piece_cols > 0 ? all.piece_cols : task_cols;
    moebit_cpu_parallel(context,
                        moebit_ceil_div(all.rows, all.task_rows) *
                            moebit_ceil_div(all.cols, all.piece_cols),
                        run_task, &all);
}

#define SPANS(function) ((spans){.span = (function), job, job->rows, job->cols})

static void evaluate(moebit_context *context, const moebit_evaluate_job *job)
{
    share(context, SPANS(moebit_cpu_kernels_of(context)->evaluate), 1);
}

static void amax(moebit_context *context, const moebit_amax_job *job)
{
    share(context, SPANS(moebit_cpu_kernels_of(context)->amax), job->width);
}

static void quantize(moebit_context *context, const moebit_quantize_job *job)
{
    share(context, SPANS(moebit_cpu_kernels_of(context)->quantize),
          moebit_quantize_unit(job->out.format));
}

static void gate_up(moebit_context *context, const moebit_gate_up_job *job)
{
    share(context, SPANS(moebit_cpu_kernels_of(context)->gate_up), 1);
}

static void activate(moebit_context *context, const moebit_activate_job *job)
{
    share(context, SPANS(moebit_cpu_kernels_of(context)->activate), 1);
}

static void down(moebit_context *context, const moebit_down_job *job)
{
    share(context, SPANS(moebit_cpu_kernels_of(context)->down), 1);
}

static void add_part(moebit_context *context, const moebit_add_part_job *job)
{
    share(context, SPANS(moebit_cpu_kernels_of(context)->add_part), 1);
}

static void mask_span(const void *work, int64_t row, int64_t first, int64_t end)
{
    const moebit_mask_job *job = work;
    uint8_t *to = job->to + row * job->cols;
    memset(to + first, 0, (size_t)(end - first));
    end = moebit_least(end, job->end);
    for (int64_t col = moebit_most(first, job->first), next = 0; col < end; col = next) {
        next = moebit_least((col | (job->turn - 1)) + 1, end);
        if ((col & (job->warps - 1) * job->turn) == job->warp * job->turn)
            memcpy(to + col, job->from + row * job->from_stride + col, (size_t)(next - col));
    }
}

static void mask(moebit_context *context, const moebit_mask_job *job)
{
    share(context, SPANS(mask_span), 1);
}

static void finalize(moebit_context *context, const moebit_finalize_job *job)
{
    share(context, SPANS(moebit_cpu_kernels_of(context)->finalize), 1);
}

static void norm(moebit_context *context, const moebit_norm_job *job)
{
    spans whole_rows = SPANS(moebit_cpu_kernels_of(context)->norm);
    whole_rows.piece_cols = job->cols;
    share(context, whole_rows, 1);
}

static void dequantize(moebit_context *context, const moebit_dequantize_job *job)
{
    share(context, SPANS(moebit_cpu_kernels_of(context)->dequantize), 1);
}

static void arrange_span(const void *job, int64_t row, int64_t first, int64_t end)
{
    for (int64_t col = first; col < end; col++)
        moebit_arrange_at(job, row, col);
}

static void arrange(moebit_context *context, const moebit_arrange_job *job)
{
    share(context, SPANS(arrange_span), 1);
}

static void permute_rows_span(const void *work, int64_t route, int64_t first, int64_t end)
{
    const moebit_permute_rows_job *job = work;
    const int64_t row = job->row_map[route / job->slots * job->map_stride + route % job->slots];
    const size_t bytes = (size_t)(end - first);
    uint8_t *expanded = job->expanded + route * job->expanded_stride + first;
    if (row >= 0 && row < job->permuted_rows) {
        uint8_t *permuted = job->permuted + row * job->permuted_stride + first;
        memcpy(job->inverse ? expanded : permuted, job->inverse ? permuted : expanded, bytes);
    } else if (job->inverse) {
        memset(expanded, 0, bytes);
    }
}

static void permute_rows(moebit_context *context, const moebit_permute_rows_job *job)
{
    share(context, SPANS(permute_rows_span), 1);
}

typedef struct routing {
    const moebit_route_job *job;
    moebit_cpu_scratch scratch;
} routing;

static void route_tokens(const void *work, int64_t index, int32_t thread)
{
    const routing *all = work;
    const int64_t end = moebit_least((index + 1) * TASK_TOKENS, all->job->tokens);
    for (int64_t token = index * TASK_TOKENS; token < end; token++)
        moebit_ref_route_token(all->job, token, moebit_cpu_scratch_of(all->scratch, thread));
}

static void route(moebit_context *context, const moebit_route_job *job)
{
    const size_t bytes = (size_t)moebit_route_scratch(job) * sizeof(float);
    const routing all = {job, moebit_cpu_take_scratch(context, bytes)};
    if (moebit_running(context))
        moebit_cpu_parallel(context, moebit_ceil_div(job->tokens, TASK_TOKENS), route_tokens, &all);
}

/* The stages with one small value for each route stay those of the reference. */
void moebit_cpu_stages(moebit_backend_table *table)
{
    table->evaluate = evaluate;
    table->amax = amax;
    table->quantize = quantize;
    table->dequantize = dequantize;
    table->arrange = arrange;
    table->permute_rows = permute_rows;
    table->gate_up = gate_up;
    table->activate = activate;
    table->down = down;
    table->mask = mask;
    table->add_part = add_part;
    table->finalize = finalize;
    table->norm = norm;
    table->route = route;
}
