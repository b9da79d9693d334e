#include "validate/judge/dumps.h"

#include "common/numerics/formats.h"
#include "validate/compare.h"
#include "validate/job.h"

#define MOST_COMPARED (1 << 18)
#define MAP "out.expanded_idx_to_permuted_idx"

static void unpack_routing(moebit_inquiry *inquiry, moebit_file *inputs)
{
    moebit_tensor packed = moebit_tensor_named(inquiry, inputs, "topk_packed");
    moebit_tensor ids = moebit_widened(inquiry, &inquiry->pool, packed);
    if (!ids.data || !moebit_is_index(ids.dtype) || moebit_file_find(inputs, "topk_ids"))
        return;
    moebit_tensor weights = ids;
    weights.dtype = MOEBIT_DTYPE_BF16;
    weights = moebit_new_tensor(inquiry, &inquiry->pool, weights);
    for (int64_t i = 0; weights.data && i < moebit_count_elements(&ids); i++) {
        ((int32_t *)ids.data)[i] = moebit_packed_id(&packed, i);
        ((uint16_t *)weights.data)[i] = (uint16_t)moebit_element_bits(&packed, i);
    }
    moebit_put_tensor(inquiry, inputs, "topk_ids", ids);
    moebit_put_tensor(inquiry, inputs, "topk_weights", weights);
    moebit_put_tensor(inquiry, inputs, "topk_packed", (moebit_tensor){0});
}

/* The three plain sums are variants of each other. */
static void free_the_sum(moebit_inquiry *inquiry, moebit_file *inputs, const char *key)
{
    int variant = moebit_choice_key(inputs, key, "finalize_variant", -1);
    if (variant != MOEBIT_FINALIZE_CUTEDSL_ATOMIC && variant != MOEBIT_FINALIZE_CUTEDSL_TWO_STAGE)
        return;
    moebit_put_key(inquiry, inputs, key, "trtllm");
    moebit_put_key(inquiry, inputs, "combine",
                   variant == MOEBIT_FINALIZE_CUTEDSL_ATOMIC ? "atomic" : "ordered");
}

typedef struct placement {
    moebit_scale_layout layout;
    bool permuted;
} placement;

typedef struct reader {
    moebit_inquiry *inquiry;
    moebit_dumps *dumps;
    const moebit_file *file;
    moebit_tensor map, ids;
    int64_t routes, slots;
} reader;

static bool is_local(const reader *in, int64_t route)
{
    int64_t top_k = in->slots - moebit_count_key(in->file, "num_shared_experts");
    int64_t cols = moebit_tensor_cols(&in->ids);
    return route % in->slots >= top_k ||
           moebit_place_of(in->inquiry, in->dumps->inputs,
                           (int64_t)moebit_element_value(&in->ids, route / in->slots * cols +
                                                                       route % in->slots)) >= 0;
}

/* `theirs` as it would be in the shape of `ours`, or absent if it cannot lie that way. */
static moebit_tensor gathered(const reader *in, moebit_tensor theirs, moebit_tensor ours,
                              bool by_route, placement how)
{
    int64_t cols = ours.rank > 1 ? moebit_tensor_cols(&ours) : 1;
    int64_t count = moebit_count_elements(&theirs), stride = moebit_scale_cols(how.layout, cols);
    int64_t rows = moebit_count_elements(&ours) / cols, held = count / stride;
    if (count % stride ||
        (how.layout && how.layout != MOEBIT_SCALE_LAYOUT_TRANSPOSED &&
         moebit_dtype_size(theirs.dtype) != 1) ||
        (how.permuted ? !by_route || !in->map.data || held != moebit_scale_rows(how.layout, held)
                      : held != moebit_scale_rows(how.layout, rows)))
        return (moebit_tensor){0};
    if (moebit_dtype_size(theirs.dtype) > 1)
        ours.dtype = theirs.dtype;
    moebit_tensor copy = moebit_new_tensor(in->inquiry, &in->inquiry->pool, ours);
    for (int64_t row = 0; copy.data && row < rows; row++) {
        double from = how.permuted ? moebit_element_value(&in->map, row) : (double)row;
        /* A kernel need not write the rows of routes that are not local. */
        if (from < 0 || from >= (double)held || (by_route && !is_local(in, row)))
            continue;
        for (int64_t col = 0; col < cols; col++)
            moebit_element_put(
                &copy, row * cols + col,
                moebit_element_bits(
                    &theirs, moebit_scale_place(how.layout, held, cols, (int64_t)from, col)));
    }
    return copy;
}

/* Counts equal elements, and steps from one to the next that go the same way. */
double moebit_likeness(const moebit_tensor *ours, const moebit_tensor *theirs)
{
    int64_t count = moebit_least(moebit_count_elements(ours), MOST_COMPARED);
    double sum = 0, a = 0, b = 0;
    for (int64_t i = 0; i < count; i++) {
        double next_a = moebit_element_value(ours, i), next_b = moebit_element_value(theirs, i);
        bool alike = (next_a > a) == (next_b > b) && (next_a < a) == (next_b < b);
        sum += (alike ? 0.5 : -0.5) + (next_a == next_b ? 0.5 : -0.5);
        a = next_a, b = next_b;
    }
    return count ? sum / (double)count : 0;
}

/* Where several layouts have the stored size, the one that agrees best is meant. */
static moebit_tensor read_intermediate(const reader *in, const char *name, moebit_tensor theirs,
                                       moebit_tensor ours)
{
    bool of_x = strncmp(name, "out.x", strlen("out.x")) == 0;
    bool by_route = (ours.rank > 1 ? moebit_tensor_rows(&ours) : ours.shape[0]) == in->routes &&
                    (!of_x || in->slots > 1);
    bool mapped = in->map.data && strcmp(name, "out.gemm2") == 0;
    int layouts = strstr(name, "_scale") ? MOEBIT_SCALE_LAYOUT_PACKED + 1 : 1;
    moebit_tensor best = {0};
    double most = -INFINITY;
    bool by_map = false;
    for (int permuted = mapped; permuted < 2; permuted++)
        for (int layout = 0; layout < layouts; layout++) {
            moebit_tensor read =
                gathered(in, theirs, ours, by_route, (placement){layout, permuted});
            double likeness = read.data ? moebit_likeness(&ours, &read) : -INFINITY;
            if (likeness > most) {
                best = read, most = likeness;
                by_map = permuted;
            }
        }
    for (moebit_step step = MOEBIT_STEP_QUANTIZE; by_map && step < MOEBIT_STEP_FINALIZE; step++)
        if (strcmp(name, moebit_step_results(step)[0]) == 0)
            in->dumps->permuted |= MOEBIT_BIT(step);
    return best;
}

static bool read_exponents(const reader *in, const char *name, moebit_tensor bytes,
                           moebit_tensor ours)
{
    moebit_inquiry *inquiry = in->inquiry;
    moebit_tensor floats = moebit_widened(inquiry, &inquiry->pool, ours), exponents = ours;
    exponents.dtype = MOEBIT_DTYPE_U8;
    exponents = moebit_new_tensor(inquiry, &inquiry->pool, exponents);
    int64_t count = exponents.data && floats.data ? moebit_count_elements(&ours) : 0;
    for (int64_t i = 0; i < count; i++)
        moebit_element_put(&exponents, i, moebit_e8m0_encode_up(((float *)floats.data)[i]));
    const uint8_t *read = count ? read_intermediate(in, name, bytes, exponents).data : NULL;
    for (int64_t i = 0; read && i < count; i++)
        ((float *)floats.data)[i] = moebit_e8m0_decode(read[i]);
    moebit_put_tensor(inquiry, in->dumps->stored, name, floats);
    return read != NULL;
}

/* Without the slots of the shared experts. */
static moebit_tensor read_routing(const reader *in, moebit_tensor theirs)
{
    int64_t top_k = in->slots - moebit_count_key(in->file, "num_shared_experts");
    int64_t tokens = in->dumps->tokens, cols = moebit_count_elements(&theirs) / tokens;
    if (moebit_count_elements(&theirs) % tokens || (cols != top_k && cols != in->slots))
        return (moebit_tensor){0};
    moebit_tensor copy = moebit_new_tensor(in->inquiry, &in->inquiry->pool,
                                           moebit_tensor_2d(NULL, theirs.dtype, tokens, top_k));
    for (int64_t i = 0; copy.data && i < tokens * top_k; i++)
        moebit_element_put(&copy, i, moebit_element_bits(&theirs, i / top_k * cols + i % top_k));
    return copy;
}

static bool read_result(const reader *in, const char *name)
{
    moebit_inquiry *inquiry = in->inquiry;
    moebit_tensor theirs = moebit_tensor_named(inquiry, in->file, name);
    moebit_tensor ours = moebit_tensor_named(inquiry, in->dumps->computed, name);
    if (strstr(name, "_scale"))
        theirs = moebit_words_as_bytes(theirs);
    /* Packed scales of fp8_block are the exponents of the floats. */
    if (inquiry->layer && strstr(name, "_scale") && theirs.dtype == MOEBIT_DTYPE_U8 &&
        ours.dtype == MOEBIT_DTYPE_F32)
        return read_exponents(in, name, theirs, ours);
    if (!moebit_present(&ours) || !moebit_comparable(ours.dtype, theirs.dtype) ||
        moebit_count_elements(&ours) == 0)
        return false;
    bool routing = inquiry->layer && strstr(name, "topk_");
    bool final = strcmp(name, "out.y") == 0 || strcmp(name, "out.residual") == 0 ||
                 strcmp(name, "out.norm") == 0 || strcmp(name, MAP) == 0;
    if (routing) {
        theirs = read_routing(in, theirs);
    } else if (inquiry->layer && !final) {
        theirs = read_intermediate(in, name, theirs, ours);
    } else if (moebit_count_elements(&ours) == moebit_count_elements(&theirs)) {
        ours.data = theirs.data;
        ours.dtype = moebit_dtype_size(ours.dtype) == 1 ? ours.dtype : theirs.dtype;
        theirs = ours;
    } else {
        return false;
    }
    moebit_put_tensor(inquiry, in->dumps->stored, name, theirs);
    return theirs.data != NULL;
}

static void begin_layer(reader *in)
{
    moebit_inquiry *inquiry = in->inquiry;
    in->ids = moebit_tensor_named(inquiry, in->dumps->computed, "out.topk_ids");
    in->dumps->tokens = moebit_tensor_rows(&in->ids);
    in->slots = moebit_tensor_cols(&in->ids);
    in->routes = in->dumps->tokens * in->slots;
    in->map = moebit_tensor_named(inquiry, in->file, MAP);
    if (moebit_count_elements(&in->map) != in->routes)
        in->map.data = NULL;
    in->dumps->row_map = in->map;
    if (in->routes && moebit_file_find(in->file, "out.topk_ids") && read_result(in, "out.topk_ids"))
        in->ids = moebit_tensor_named(inquiry, in->dumps->stored, "out.topk_ids");
}

bool moebit_read_dumps(moebit_inquiry *inquiry, const moebit_file *file, moebit_dumps *dumps)
{
    moebit_file *inputs = dumps->inputs = moebit_alias(inquiry, file);
    MOEBIT_INQUIRE(inquiry, moebit_file_create(&dumps->stored, inquiry->error));
    MOEBIT_INQUIRE(inquiry, moebit_file_create(&dumps->computed, inquiry->error));
    if (!moebit_inquiry_ok(inquiry))
        return false;
    free_the_sum(inquiry, inputs, inquiry->layer ? "finalize_variant" : "variant");
    if (inquiry->layer) {
        inquiry->split = moebit_file_get(file, "parallel") ? file : NULL;
        moebit_put_ranks(inquiry, inputs, NULL);
        unpack_routing(inquiry, inputs);
        /* The gate must not read the x that a later stage starts from. */
        if (moebit_file_find(inputs, "gate_weight") && !moebit_file_find(inputs, "gate_input"))
            moebit_put_tensor(inquiry, inputs, "gate_input",
                              moebit_tensor_named(inquiry, inputs, "x"));
        if (!moebit_file_find(inputs, "gemm2"))
            moebit_put_key(inquiry, inputs, "tile_tokens_dim", NULL);
    }
    moebit_job_options options = {.all_outputs = true, .prepared = &inquiry->prepared};
    MOEBIT_INQUIRE(inquiry, moebit_job_run(inquiry->context, inputs, &options, dumps->computed,
                                           inquiry->error));
    reader in = {inquiry, dumps, file, .slots = 1};
    if (inquiry->layer)
        begin_layer(&in);
    bool fits = true;
    for (const moebit_entry *at = NULL; fits && (at = moebit_file_next(file, at));)
        if (moebit_is_output_name(at->name))
            fits = read_result(&in, at->name);
    return fits && moebit_inquiry_ok(inquiry);
}

void moebit_release_dumps(moebit_dumps *dumps)
{
    moebit_file_close(dumps->inputs);
    moebit_file_close(dumps->stored);
    moebit_file_close(dumps->computed);
}
