#include "validate/judge/stored_results.h"

#include "common/numerics/formats.h"
#include "validate/case/runner.h"
#include "validate/judge/compare.h"

#define MOST_COMPARED (1 << 18)
#define MAP "out.expanded_idx_to_permuted_idx"

static void unpack_routing(moebit_judge_state *judge, moebit_file *inputs)
{
    moebit_tensor packed = moebit_tensor_named(judge, inputs, "topk_packed");
    moebit_tensor ids = moebit_widened(judge, &judge->pool, packed);
    if (!ids.data || !moebit_is_index(ids.dtype) || moebit_file_find(inputs, "topk_ids"))
        return;
    moebit_tensor weights = ids;
    weights.dtype = MOEBIT_DTYPE_BF16;
    weights = moebit_new_tensor(judge, &judge->pool, weights);
    for (int64_t i = 0; weights.data && i < moebit_count_elements(&ids); i++) {
        ((int32_t *)ids.data)[i] = moebit_packed_id(&packed, i);
        ((uint16_t *)weights.data)[i] = (uint16_t)moebit_element_bits(&packed, i);
    }
    moebit_put_tensor(judge, inputs, "topk_ids", ids);
    moebit_put_tensor(judge, inputs, "topk_weights", weights);
    moebit_put_tensor(judge, inputs, "topk_packed", (moebit_tensor){0});
}

/* The three plain sums are variants of each other. */
static void free_the_sum(moebit_judge_state *judge, moebit_file *inputs, const char *key)
{
    int variant = moebit_choice_key(inputs, key, "finalize_variant", -1);
    if (variant != MOEBIT_FINALIZE_CUTEDSL_ATOMIC && variant != MOEBIT_FINALIZE_CUTEDSL_TWO_STAGE)
        return;
    moebit_put_key(judge, inputs, key, "trtllm");
    moebit_put_key(judge, inputs, "combine",
                   variant == MOEBIT_FINALIZE_CUTEDSL_ATOMIC ? "atomic" : "ordered");
}

typedef struct placement {
    moebit_scale_layout layout;
    bool permuted;
} placement;

typedef struct reader {
    moebit_judge_state *judge;
    moebit_stored_results *loaded;
    const moebit_file *file;
    moebit_tensor map, ids;
    int64_t routes, slots;
} reader;

static bool is_local(const reader *in, int64_t route)
{
    int64_t top_k = in->slots - moebit_count_key(in->file, "num_shared_experts");
    int64_t cols = moebit_tensor_cols(&in->ids);
    return route % in->slots >= top_k ||
           moebit_place_of(in->judge, in->loaded->inputs,
                           (int64_t)moebit_element_value(&in->ids, route / in->slots * cols +
                                                                       route % in->slots)) >= 0;
}

/* `actual` as it would be in the shape of `expected`, or absent if it cannot lie that way. */
static moebit_tensor gathered(const reader *in, moebit_tensor actual, moebit_tensor expected,
                              bool by_route, placement how)
{
    int64_t cols = expected.rank > 1 ? moebit_tensor_cols(&expected) : 1;
    int64_t count = moebit_count_elements(&actual), stride = moebit_scale_cols(how.layout, cols);
    int64_t rows = moebit_count_elements(&expected) / cols, held = count / stride;
    if (count % stride ||
        (how.layout && how.layout != MOEBIT_SCALE_LAYOUT_TRANSPOSED &&
         moebit_dtype_size(actual.dtype) != 1) ||
        (how.permuted ? !by_route || !in->map.data || held != moebit_scale_rows(how.layout, held)
                      : held != moebit_scale_rows(how.layout, rows)))
        return (moebit_tensor){0};
    if (moebit_dtype_size(actual.dtype) > 1)
        expected.dtype = actual.dtype;
    moebit_tensor copy = moebit_new_tensor(in->judge, &in->judge->pool, expected);
    for (int64_t row = 0; copy.data && row < rows; row++) {
        double from = how.permuted ? moebit_element_value(&in->map, row) : (double)row;
        /* A kernel need not write the rows of routes that are not local. */
        if (from < 0 || from >= (double)held || (by_route && !is_local(in, row)))
            continue;
        for (int64_t col = 0; col < cols; col++)
            moebit_element_put(
                &copy, row * cols + col,
                moebit_element_bits(
                    &actual, moebit_scale_place(how.layout, held, cols, (int64_t)from, col)));
    }
    return copy;
}

/* Counts equal elements, and steps from one to the next that go the same way. */
double moebit_likeness(const moebit_tensor *expected, const moebit_tensor *actual)
{
    int64_t count = moebit_least(moebit_count_elements(expected), MOST_COMPARED);
    double sum = 0, a = 0, b = 0;
    for (int64_t i = 0; i < count; i++) {
        double next_a = moebit_element_value(expected, i), next_b = moebit_element_value(actual, i);
        bool alike = (next_a > a) == (next_b > b) && (next_a < a) == (next_b < b);
        sum += (alike ? 0.5 : -0.5) + (next_a == next_b ? 0.5 : -0.5);
        a = next_a, b = next_b;
    }
    return count ? sum / (double)count : 0;
}

/* Where several layouts have the stored size, the one that agrees best is meant. */
static moebit_tensor read_intermediate(const reader *in, const char *name, moebit_tensor actual,
                                       moebit_tensor expected)
{
    bool of_x = strncmp(name, "out.x", strlen("out.x")) == 0;
    bool by_route =
        (expected.rank > 1 ? moebit_tensor_rows(&expected) : expected.shape[0]) == in->routes &&
        (!of_x || in->slots > 1);
    bool mapped = in->map.data && strcmp(name, "out.gemm2") == 0;
    bool of_scales = strstr(name, "_scale");
    const char *const *layouts = moebit_choices("scale_layout");
    moebit_tensor best = {0};
    double most = -INFINITY;
    bool by_map = false;
    for (int permuted = mapped; permuted < 2; permuted++)
        for (int layout = 0; layouts[layout] && (of_scales || layout == MOEBIT_SCALE_LAYOUT_LINEAR);
             layout++) {
            moebit_tensor read =
                gathered(in, actual, expected, by_route, (placement){layout, permuted});
            double likeness = read.data ? moebit_likeness(&expected, &read) : -INFINITY;
            if (likeness > most) {
                best = read, most = likeness;
                by_map = permuted;
            }
        }
    for (moebit_judge_step step = MOEBIT_STEP_QUANTIZE; by_map && step < MOEBIT_STEP_FINALIZE;
         step++)
        if (strcmp(name, moebit_step_results(step)[0]) == 0)
            in->loaded->permuted |= MOEBIT_BIT(step);
    return best;
}

static bool read_exponents(const reader *in, const char *name, moebit_tensor bytes,
                           moebit_tensor expected)
{
    moebit_judge_state *judge = in->judge;
    moebit_tensor floats = moebit_widened(judge, &judge->pool, expected), exponents = expected;
    exponents.dtype = MOEBIT_DTYPE_U8;
    exponents = moebit_new_tensor(judge, &judge->pool, exponents);
    int64_t count = exponents.data && floats.data ? moebit_count_elements(&expected) : 0;
    for (int64_t i = 0; i < count; i++)
        moebit_element_put(&exponents, i, moebit_e8m0_encode_up(((float *)floats.data)[i]));
    const uint8_t *read = count ? read_intermediate(in, name, bytes, exponents).data : NULL;
    for (int64_t i = 0; read && i < count; i++)
        ((float *)floats.data)[i] = moebit_e8m0_decode(read[i]);
    moebit_put_tensor(judge, in->loaded->stored, name, floats);
    return read != NULL;
}

/* Without the slots of the shared experts. */
static moebit_tensor read_routing(const reader *in, moebit_tensor actual)
{
    int64_t top_k = in->slots - moebit_count_key(in->file, "num_shared_experts");
    int64_t tokens = in->loaded->tokens, cols = moebit_count_elements(&actual) / tokens;
    if (moebit_count_elements(&actual) % tokens || (cols != top_k && cols != in->slots))
        return (moebit_tensor){0};
    moebit_tensor copy = moebit_new_tensor(in->judge, &in->judge->pool,
                                           moebit_tensor_2d(NULL, actual.dtype, tokens, top_k));
    for (int64_t i = 0; copy.data && i < tokens * top_k; i++)
        moebit_element_put(&copy, i, moebit_element_bits(&actual, i / top_k * cols + i % top_k));
    return copy;
}

static bool read_result(const reader *in, const char *name)
{
    moebit_judge_state *judge = in->judge;
    moebit_tensor actual = moebit_tensor_named(judge, in->file, name);
    moebit_tensor expected = moebit_tensor_named(judge, in->loaded->computed, name);
    if (strstr(name, "_scale"))
        actual = moebit_words_as_bytes(actual);
    /* Packed scales of fp8_block are the exponents of the floats. */
    if (judge->layer && strstr(name, "_scale") && actual.dtype == MOEBIT_DTYPE_U8 &&
        expected.dtype == MOEBIT_DTYPE_F32)
        return read_exponents(in, name, actual, expected);
    if (!moebit_present(&expected) || !moebit_comparable(expected.dtype, actual.dtype) ||
        moebit_count_elements(&expected) == 0)
        return false;
    bool routing = judge->layer && strstr(name, "topk_");
    bool final = strcmp(name, "out.y") == 0 || strcmp(name, "out.residual") == 0 ||
                 strcmp(name, "out.norm") == 0 || strcmp(name, MAP) == 0;
    if (routing) {
        actual = read_routing(in, actual);
    } else if (judge->layer && !final) {
        actual = read_intermediate(in, name, actual, expected);
    } else if (moebit_count_elements(&expected) == moebit_count_elements(&actual)) {
        expected.data = actual.data;
        expected.dtype = moebit_dtype_size(expected.dtype) == 1 ? expected.dtype : actual.dtype;
        actual = expected;
    } else {
        return false;
    }
    moebit_put_tensor(judge, in->loaded->stored, name, actual);
    return actual.data != NULL;
}

static void begin_layer(reader *in)
{
    moebit_judge_state *judge = in->judge;
    in->ids = moebit_tensor_named(judge, in->loaded->computed, "out.topk_ids");
    in->loaded->tokens = moebit_tensor_rows(&in->ids);
    in->slots = moebit_tensor_cols(&in->ids);
    in->routes = in->loaded->tokens * in->slots;
    in->map = moebit_tensor_named(judge, in->file, MAP);
    if (moebit_count_elements(&in->map) != in->routes)
        in->map.data = NULL;
    in->loaded->row_map = in->map;
    if (in->routes && moebit_file_find(in->file, "out.topk_ids") && read_result(in, "out.topk_ids"))
        in->ids = moebit_tensor_named(judge, in->loaded->stored, "out.topk_ids");
}

bool moebit_load_stored_results(moebit_judge_state *judge, const moebit_file *file,
                                moebit_stored_results *loaded)
{
    moebit_file *inputs = loaded->inputs = moebit_alias(judge, file);
    MOEBIT_JUDGE_CALL(judge, moebit_file_create(&loaded->stored, judge->error));
    MOEBIT_JUDGE_CALL(judge, moebit_file_create(&loaded->computed, judge->error));
    if (!moebit_judge_ok(judge))
        return false;
    free_the_sum(judge, inputs, judge->layer ? "finalize_variant" : "variant");
    if (judge->layer) {
        judge->split = moebit_file_get(file, "parallel") ? file : NULL;
        moebit_put_ranks(judge, inputs, NULL);
        unpack_routing(judge, inputs);
        /* The gate must not read the x that a later stage starts from. */
        if (moebit_file_find(inputs, "gate_weight") && !moebit_file_find(inputs, "gate_input"))
            moebit_put_tensor(judge, inputs, "gate_input", moebit_tensor_named(judge, inputs, "x"));
        if (!moebit_file_find(inputs, "gemm2"))
            moebit_put_key(judge, inputs, "tile_tokens_dim", NULL);
    }
    moebit_runner_options options = {.all_outputs = true, .prepared = &judge->prepared};
    MOEBIT_JUDGE_CALL(judge, moebit_runner_execute(judge->context, inputs, &options,
                                                   loaded->computed, judge->error));
    reader in = {judge, loaded, file, .slots = 1};
    if (judge->layer)
        begin_layer(&in);
    bool fits = true;
    for (const moebit_entry *at = NULL; fits && (at = moebit_file_next(file, at));)
        if (moebit_is_output_name(at->name))
            fits = read_result(&in, at->name);
    return fits && moebit_judge_ok(judge);
}

void moebit_release_stored_results(moebit_stored_results *loaded)
{
    moebit_file_close(loaded->inputs);
    moebit_file_close(loaded->stored);
    moebit_file_close(loaded->computed);
}
