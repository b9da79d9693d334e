/* Picks a GEMM's kernel and cuts the work into tasks: a tile of one expert's routes, times a part
 * of the columns. Threads take tasks as they come free, which evens out skewed routing. */
#include "cpu/cpu.h"

#include "ref/gemm.h"

#define TASKS_PER_THREAD 12
#define PAIRED_ROUTES 16

typedef struct division {
    moebit_gemm_job job;
    const moebit_cpu_gemm *kernel;
    const moebit_cpu_epilogue *epilogue;
    int64_t tile_routes;
    int64_t *first_tiles; /* for each expert, and the count of all */
    int64_t cols, panels, parts;
    int64_t sums_stride;
    moebit_cpu_scratch scratch, sums;
} division;

static int64_t route_count(const moebit_gemm_job *job, int64_t expert)
{
    return moebit_gemm_offset(job, expert + 1) - moebit_gemm_offset(job, expert);
}

static int64_t expert_of_tile(const division *work, int64_t tile)
{
    int64_t low = 0, high = work->job.b.experts;
    while (high - low > 1) {
        const int64_t middle = (low + high) / 2;
        if (work->first_tiles[middle] <= tile)
            low = middle;
        else
            high = middle;
    }
    return low;
}

/* An expert's tiles are about equally large. Returns where this one starts among its routes. */
static int64_t fill_tile(const division *work, int64_t index, int32_t thread, moebit_cpu_tile *tile)
{
    const moebit_gemm_job *job = tile->job = &work->job;
    const int64_t expert = tile->expert = expert_of_tile(work, index);
    const int64_t tiles = work->first_tiles[expert + 1] - work->first_tiles[expert];
    const int64_t own = index - work->first_tiles[expert], routes = route_count(job, expert);
    const int64_t first = routes * own / tiles;
    tile->count = (int32_t)(routes * (own + 1) / tiles - first);
    tile->scratch = moebit_cpu_scratch_of(work->scratch, thread);
    float *sums = moebit_cpu_scratch_of(work->sums, thread);
    for (int32_t i = 0; i < tile->count; i++) {
        tile->routes[i] = moebit_gemm_route(job, moebit_gemm_offset(job, expert) + first + i);
        tile->sums[i] = work->epilogue ? sums + i * work->sums_stride
                                       : job->d + tile->routes[i] * job->d_stride;
    }
    return first;
}

static void run_task(const void *any, int64_t index, int32_t thread)
{
    const division *work = any;
    const moebit_cpu_gemm *kernel = work->kernel;
    moebit_cpu_tile tile;
    const int64_t first_route = fill_tile(work, index / work->parts, thread, &tile);
    if (work->job.paired) {
        kernel->run(&tile, first_route, first_route + tile.count);
        return;
    }
    const int64_t part = index % work->parts;
    const int64_t first = work->panels * part / work->parts * kernel->panel_cols;
    const int64_t end =
        moebit_least(work->panels * (part + 1) / work->parts * kernel->panel_cols, work->cols);
    if (kernel->start)
        kernel->start(&tile);
    kernel->run(&tile, first, end);
    if (work->epilogue && work->epilogue->halves)
        kernel->run(&tile, work->cols + first, work->cols + end);
    if (work->epilogue)
        work->epilogue->run(work->epilogue->work, &tile, first, end);
}

static const moebit_cpu_gemm *choose_kernel(const moebit_context *context,
                                            const moebit_gemm_job *job)
{
    const moebit_cpu_kernels *kernels = moebit_cpu_kernels_of(context);
    int32_t at = kernels->gemm_count - 1;
    while (kernels->gemms[at]->takes && !kernels->gemms[at]->takes(context, job))
        at--;
    return kernels->gemms[at];
}

bool moebit_cpu_splits(const moebit_context *context, const moebit_gemm_job *job)
{
    return job->split.warps == 0 || choose_kernel(context, job)->splits;
}

/* For matrices that are kept plain because packing would make them too large. */
static void pack_used_experts(moebit_context *context, const moebit_cpu_packing *packing,
                              moebit_gemm_job *job)
{
    job->b.packed = moebit_take(context, 1, packing->bytes(context, &job->b));
    for (int64_t expert = 0; expert < job->b.experts && moebit_running(context); expert++) {
        moebit_operand plain = job->b.plain;
        plain.data += expert * job->b.rows * plain.data_stride;
        if (moebit_format_block(plain.format) != 0)
            plain.scales =
                (uint8_t *)plain.scales +
                expert * job->b.rows / moebit_most(1, plain.block_rows) * plain.scale_stride *
                    (int64_t)moebit_dtype_size(moebit_format_describe(plain.format)->scale_dtype);
        if (route_count(job, expert) > 0)
            packing->pack(context, &job->b, expert, &plain);
    }
}

/* Returns the number of tasks. */
static int64_t cut_into_tasks(division *work, int64_t threads)
{
    const moebit_gemm_job *job = &work->job;
    int64_t tiles = 0;
    for (int64_t expert = 0; expert < job->b.experts; expert++) {
        work->first_tiles[expert] = tiles;
        tiles += moebit_ceil_div(route_count(job, expert), work->tile_routes);
    }
    work->first_tiles[job->b.experts] = tiles;
    if (tiles == 0 || work->cols == 0)
        return 0;
    const int64_t wanted = threads == 1 || job->paired ? 1 : TASKS_PER_THREAD * threads;
    work->panels = moebit_ceil_div(work->cols, work->kernel->panel_cols);
    work->parts = moebit_least(moebit_ceil_div(wanted, tiles), work->panels);
    return tiles * work->parts;
}

static division prepare(moebit_context *context, const moebit_gemm_job *job,
                        const moebit_cpu_epilogue *epilogue)
{
    division work = {*job, choose_kernel(context, job), .epilogue = epilogue};
    if (work.kernel->packing && !job->b.packed)
        pack_used_experts(context, work.kernel->packing, &work.job);
    work.tile_routes = job->paired ? PAIRED_ROUTES : work.kernel->tile_routes;
    work.cols = epilogue && epilogue->halves ? job->b.rows / 2 : job->b.rows;
    work.first_tiles = moebit_take(context, job->b.experts + 1, sizeof *work.first_tiles);
    /* An odd number of cache lines, so that the rows fall into different sets. */
    work.sums_stride = moebit_round_up(job->b.rows, 32) + 16;

    const int64_t routes = moebit_least(work.tile_routes, job->routes);
    work.scratch =
        moebit_cpu_take_scratch(context, work.kernel->scratch_bytes(routes, job->plan.depth));
    work.sums = moebit_cpu_take_scratch(
        context, epilogue ? (size_t)(routes * work.sums_stride) * sizeof(float) : 0);
    return work;
}

void moebit_cpu_multiply(moebit_context *context, const moebit_gemm_job *job,
                         const moebit_cpu_epilogue *epilogue)
{
    const size_t mark = context->workspace.used;
    division work = prepare(context, job, epilogue);
    if (moebit_running(context))
        moebit_cpu_parallel(context, cut_into_tasks(&work, context->config.threads), run_task,
                            &work);
    context->workspace.used = mark;
}

void moebit_cpu_multiply_shards(moebit_context *context, const moebit_gemm_job *jobs, int32_t count,
                                void *const *streams)
{
    (void)streams;
    division works[MOEBIT_MAX_SHARDS];
    moebit_cpu_team teams[MOEBIT_MAX_SHARDS];
    for (int32_t i = 0; i < count; i++)
        works[i] = prepare(context, &jobs[i], NULL);
    if (!moebit_running(context))
        return;
    const int64_t threads = moebit_ceil_div(context->config.threads, count);
    for (int32_t i = 0; i < count; i++)
        teams[i] = (moebit_cpu_team){&works[i], cut_into_tasks(&works[i], threads), 0};
    moebit_cpu_parallel_teams(context, teams, count, run_task);
}
