/* Shards and replicas on a GPU, in what `moebit selftest` does not reach: graphs, the caller's
 * streams and the loads that the fused layer counts. */
#include "tests/support/layer.h"
#include "tests/support/samples.h"
#include "tests/support/skip.h"

#include <cuda_runtime_api.h>

enum {
    TOKENS = 70,
    SLOTS = 7,
    REPLAYS = 3
};

static moebit_context *gpu;
static cudaStream_t streams[3]; /* the context's, and two for shards */

static size_t bytes_of(moebit_tensor tensor)
{
    return (size_t)(rows_of(tensor) * cols_of(tensor)) * moebit_dtype_size(tensor.dtype);
}

/* What is uploaded stays until the program ends. */
static moebit_tensor on_gpu(moebit_tensor host)
{
    moebit_tensor copy = host;
    assert_int_equal(moebit_alloc(gpu, bytes_of(host), &copy.data), MOEBIT_OK);
    assert_int_equal(moebit_copy(gpu, copy.data, host.data, bytes_of(host)), MOEBIT_OK);
    return copy;
}

static moebit_tensor on_host(moebit_tensor device)
{
    const moebit_tensor copy = new_like(device);
    assert_int_equal(moebit_copy(gpu, copy.data, device.data, bytes_of(copy)), MOEBIT_OK);
    return copy;
}

/* Gives y after the layer has been captured once and replayed a few times. */
static moebit_tensor replayed(layer l)
{
    moebit_weights *weights = NULL;
    assert_int_equal(moebit_weights_create(gpu, &l.weights, &weights), MOEBIT_OK);
    l.moe.weights = weights, l.moe.x = on_gpu(l.moe.x), l.moe.y = on_gpu(new_like(l.moe.y));
    l.moe.topk_ids = on_gpu(l.moe.topk_ids), l.moe.topk_weights = on_gpu(l.moe.topk_weights);
    assert_int_equal(moebit_moe_reserve(gpu, &l.moe), MOEBIT_OK);
    cudaGraph_t graph = NULL;
    cudaGraphExec_t runnable = NULL;
    assert_int_equal(cudaStreamBeginCapture(streams[0], cudaStreamCaptureModeGlobal), cudaSuccess);
    const moebit_status status = moebit_moe(gpu, &l.moe);
    assert_int_equal(cudaStreamEndCapture(streams[0], &graph), cudaSuccess);
    if (status != MOEBIT_OK)
        fail_case("%s", moebit_last_error(gpu));
    assert_int_equal(cudaGraphInstantiateWithFlags(&runnable, graph, 0), cudaSuccess);
    for (int i = 0; i < REPLAYS; i++)
        assert_int_equal(cudaGraphLaunch(runnable, streams[0]), cudaSuccess);
    const moebit_tensor y = on_host(l.moe.y);
    assert_int_equal(cudaGraphExecDestroy(runnable), cudaSuccess);
    assert_int_equal(cudaGraphDestroy(graph), cudaSuccess);
    moebit_weights_destroy(gpu, weights);
    return y;
}

static layer plain_layer(format_pair pair)
{
    layer l = with_tokens(new_layer(pair, MOEBIT_ACTIVATION_SILU), TOKENS);
    l.moe.numerics = new_numerics(moebit_context_native_preset(gpu));
    l.moe.y = new_like(l.moe.x), l.moe.chunk_tokens = TOKENS / 2 + 1;
    return l;
}

TEST(shards_fork_and_join_inside_a_graph)
{
    const int pairs[] = {0, 2, 8};
    for (int i = 0; i < 2 * COUNT(pairs); i++) {
        describe("pair %d on %s streams", pairs[i / 2], i % 2 ? "the caller's" : "the context's");
        layer l = plain_layer(format_pairs[pairs[i / 2]]);
        run_in_place(&l);
        l.weights.shards = i % 2 ? 2 : 4;
        l.moe.shard_streams = i % 2 ? (void *const[]){streams[1], streams[2]} : NULL;
        assert_same("y", replayed(l), l.moe.y);
    }
}

/* Where gate and up alternate, each has half of a block's rows. */
TEST(fp8_block_is_cut_between_its_blocks)
{
    layer l = plain_layer(format_pairs[7]);
    moebit_weights_args *w = &l.weights;
    w->w13 = normal(new_stack(MOEBIT_DTYPE_E4M3, LAYER_EXPERTS, 512, 256), 3);
    w->w2 = normal(new_stack(MOEBIT_DTYPE_E4M3, LAYER_EXPERTS, 256, 256), 3);
    w->w13_scale = uniform(new_stack(MOEBIT_DTYPE_F32, LAYER_EXPERTS, 4, 2), 0.01f, 0.06f);
    w->w2_scale = uniform(new_stack(MOEBIT_DTYPE_F32, LAYER_EXPERTS, 2, 2), 0.01f, 0.06f);
    w->w13_bias = ABSENT;
    for (int i = 0; i < 4; i++) {
        w->layout = i / 2 ? MOEBIT_WEIGHT_LAYOUT_INTERLEAVED : MOEBIT_WEIGHT_LAYOUT_GATE_UP;
        w->shards = 1 + i % 2;
        describe("layout %d in %d shards", w->layout, w->shards);
        run_in_place(&l);
        assert_same("y", replayed(l), l.moe.y);
    }
}

TEST(every_replay_counts_its_routes)
{
    moebit_rebalance_args tables;
    moebit_rebalance_defaults(&tables, sizeof tables);
    tables.physical_to_logical = new_vector(MOEBIT_DTYPE_I32, SLOTS);
    tables.logical_to_physical =
        on_gpu(new_matrix(MOEBIT_DTYPE_I32, LAYER_EXPERTS, SLOTS - LAYER_EXPERTS + 1));
    tables.replica_count = on_gpu(new_vector(MOEBIT_DTYPE_I32, LAYER_EXPERTS));
    tables.load = on_gpu(vector_of(MOEBIT_DTYPE_I32, LAYER_EXPERTS, VALUES(1, 90, 2, 40)));
    assert_int_equal(moebit_rebalance(gpu, &tables), MOEBIT_OK);

    moebit_replicas_args replicas;
    moebit_replicas_defaults(&replicas, sizeof replicas);
    replicas.logical_to_physical = on_host(tables.logical_to_physical);
    replicas.replica_count = on_host(tables.replica_count);
    const moebit_tensor load = replicas.expert_load = new_like(tables.physical_to_logical);
    fill(load, 0);
    const moebit_tensor counted = on_gpu(load);
    layer l = plain_layer(format_pairs[0]);
    l.weights.keep = tables.physical_to_logical.data, l.weights.keep_count = SLOTS;
    l.moe.num_experts = SLOTS, l.moe.replicas = &replicas;
    for (int i = 0; i < REPLAYS; i++)
        run_in_place(&l);
    replicas.logical_to_physical = tables.logical_to_physical;
    replicas.replica_count = tables.replica_count, replicas.expert_load = counted;
    assert_same("y", replayed(l), l.moe.y);
    assert_same("expert_load", on_host(counted), load);
}

int main(void)
{
    moebit_context_config config;
    moebit_context_defaults(&config, sizeof config);
    config.backend = MOEBIT_BACKEND_CUDA;
    moebit_error error;
    if (moebit_context_create(&config, &gpu, &error) != MOEBIT_OK)
        return status_without_context(&error);
    for (int i = 0; i < COUNT(streams); i++)
        if (cudaStreamCreateWithFlags(&streams[i], cudaStreamNonBlocking) != cudaSuccess)
            return 1;
    if (moebit_context_set_stream(gpu, streams[0]) != MOEBIT_OK)
        return 1;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(shards_fork_and_join_inside_a_graph),
        cmocka_unit_test(fp8_block_is_cut_between_its_blocks),
        cmocka_unit_test(every_replay_counts_its_routes),
    };
    const int failures = RUN_ON_CPU(tests);
    moebit_context_destroy(gpu);
    return failures != 0;
}
