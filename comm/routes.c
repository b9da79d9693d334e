#include "comm/routes.h"

#include "comm/tree_sum.h"
#include "cpu/cpu.h"
#include "moebit/quantize.h"

#include <inttypes.h>

moebit_view moebit_check_ids(moebit_comm *comm, const moebit_tensor *ids, int32_t experts,
                             int64_t first_token)
{
    const moebit_view view = moebit_download(comm, ids);
    const int64_t tokens = moebit_tensor_rows(ids), slots = moebit_tensor_cols(ids);
    for (int64_t token = 0; token < tokens && moebit_ok(comm->context); token++) {
        for (int64_t slot = 0; slot < slots; slot++) {
            const int64_t id = moebit_load_index(view, token, slot);
            if (id < -1 || id >= experts)
                moebit_fail(comm->context, MOEBIT_INVALID,
                            "token %" PRId64 " has the expert id %" PRId64
                            ", which no rank owns; ids must be -1 or from 0 to %d",
                            first_token + token, id, experts - 1);
        }
    }
    return view;
}

/* The inverse of moebit_linear_share(). */
static int32_t owner_of(int32_t id, int32_t experts, int32_t ranks)
{
    const int32_t each = experts / ranks, more = experts % ranks;
    return id < more * (each + 1) ? id / (each + 1) : more + (id - more * (each + 1)) / each;
}

static void choose_targets(moebit_comm *comm, moebit_dispatch_plan_args args, moebit_view ids,
                           moebit_dispatch_plan *plan)
{
    int64_t last_token[MOEBIT_MAX_COMM_RANKS];
    memset(last_token, 0xFF, sizeof last_token);
    for (int64_t token = 0; token < plan->tokens; token++) {
        for (int32_t slot = 0; slot < plan->slots; slot++) {
            int32_t target = comm->config.rank;
            if (slot < args.top_k) {
                const int32_t id = (int32_t)moebit_load_index(ids, token, slot);
                target = id < 0 ? -1 : owner_of(id, args.experts, comm->config.ranks);
            }
            const bool sends = target >= 0 && (args.per_route || last_token[target] != token);
            const int64_t route = token * plan->slots + slot;
            plan->targets[route] = sends ? target : -1;
            plan->row_map[route] = sends ? (int32_t)plan->of[target].count++ : -1;
            if (sends)
                last_token[target] = token;
        }
    }
}

bool moebit_plan_dispatch(moebit_comm *comm, moebit_dispatch_plan_args args,
                          moebit_dispatch_plan *plan)
{
    *plan = (moebit_dispatch_plan){.tokens = moebit_tensor_rows(args.ids),
                                   .slots = (int32_t)moebit_tensor_cols(args.ids)};
    const int64_t routes = plan->tokens * plan->slots;
    moebit_tensor routed = moebit_slice(args.ids, 0, plan->tokens);
    routed.shape[1] = args.top_k;
    if (!moebit_expect_range(comm->context, "the number of routes", routes, 0, INT32_MAX))
        return false;
    const moebit_view ids = moebit_check_ids(comm, &routed, args.experts, args.first_token);
    plan->targets = moebit_host_take(comm, routes, sizeof(int32_t));
    plan->row_map = moebit_host_take(comm, routes, sizeof(int32_t));
    if (!plan->targets || !plan->row_map)
        return false;
    choose_targets(comm, args, ids, plan);
    for (int32_t rank = 0; rank < comm->config.ranks; rank++) {
        plan->of[rank].first = plan->rows;
        plan->rows += plan->of[rank].count;
    }
    for (int64_t route = 0; route < routes; route++)
        if (plan->targets[route] >= 0)
            plan->row_map[route] += (int32_t)plan->of[plan->targets[route]].first;
    return true;
}

moebit_tensor moebit_row_sources(moebit_comm *comm, const moebit_dispatch_plan *plan,
                                 int32_t divisor)
{
    int32_t *sources = moebit_host_take(comm, plan->rows, sizeof *sources);
    for (int32_t route = 0; sources && route < plan->tokens * plan->slots; route++)
        if (plan->row_map[route] >= 0)
            sources[plan->row_map[route]] = route / divisor;
    return moebit_upload(comm, sources, MOEBIT_DTYPE_I32, plan->rows, 1);
}

void moebit_post_combine(moebit_comm *comm, moebit_tensor rows, const moebit_range *of, bool fp8)
{
    if (fp8) {
        moebit_quantize_args narrow;
        moebit_quantize_defaults(&narrow, sizeof narrow);
        narrow.format = MOEBIT_FORMAT_E4M3;
        narrow.x = rows;
        narrow.data = rows =
            moebit_comm_matrix(comm, MOEBIT_DTYPE_E4M3, rows.shape[0], rows.shape[1]);
        MOEBIT_COMM_CALL(comm, moebit_quantize, &narrow);
    }
    moebit_post(comm, rows, of);
}

static void add_token(const void *work, int64_t token, int32_t thread)
{
    (void)thread;
    const moebit_tree_sum_job *job = work;
    for (int64_t col = 0; col < job->cols; col += MOEBIT_TREE_RUN)
        moebit_tree_sum_run(job, token, col);
}

void moebit_finish_combine(moebit_comm *comm, const moebit_tensor *row_map, const moebit_tensor *y)
{
    const moebit_tree_sum_job job = {
        .rows = moebit_tensor_rows(y),
        .cols = moebit_tensor_cols(y),
        .slots = (int32_t)moebit_tensor_cols(row_map),
        .row_map = row_map->data,
        .outputs = moebit_view_of(&comm->inbox.rows),
        .y = moebit_view_of(y),
    };
    if (!moebit_ok(comm->context))
        return;
#ifdef MOEBIT_HAVE_CUDA
    if (comm->context->backend.device_memory) {
        moebit_cuda_tree_sum(comm->context, &job);
        return;
    }
#endif
    moebit_cpu_parallel(comm->context, job.rows, add_token, &job);
}
