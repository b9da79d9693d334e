#include "validate/search/subset.h"

#include "common/jobs/operand.h"
#include "common/options/activations.h"
#include "common/options/layouts.h"
#include "io/safetensors.h"
#include "validate/case/key_values.h"
#include "validate/generate/data_kinds.h"
#include "validate/ops/moe/moe.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

/* Tensors that have an axis, and where; a negative place counts from the end. The first tensor of
 * an axis that a case has gives the axis its length. */
typedef struct carrier {
    moebit_axis axis;
    int place;
    const char *names; /* between spaces */
} carrier;

static const carrier carriers[] = {
    {MOEBIT_AXIS_TOKENS, 0, "logits topk_ids topk_packed topk_weights gate_input token_ids a"},
    {MOEBIT_AXIS_TOKENS, -2, "expanded_idx_to_permuted_idx expert_weights arrival shared_output"},
    {MOEBIT_AXIS_TOKENS, 0, "x x_scale x_token_scale token_scale residual a_scale c"},
    {MOEBIT_AXIS_TOKENS, 0, "shared_input shared_weights"},
    {MOEBIT_AXIS_TOKENS, 0, "gemm1 activation h h_scale h_token_scale gemm2"},
    {MOEBIT_AXIS_SLOTS, -1, "topk_ids topk_packed topk_weights hash_table"},
    {MOEBIT_AXIS_SLOTS, -1, "expanded_idx_to_permuted_idx expert_weights arrival"},
    {MOEBIT_AXIS_EXPERTS, -1, "logits routing_bias gate_bias per_expert_scale"},
    {MOEBIT_AXIS_EXPERTS, 0, "gate_weight"},
    {MOEBIT_AXIS_OUTPUTS, -1, "w2 w2_scale c h h_scale activation"},
    {MOEBIT_AXIS_OUTPUTS, 1, "w13 w13_scale w13_bias"},
    {MOEBIT_AXIS_OUTPUTS, 0, "b b_scale"},
    {MOEBIT_AXIS_COLUMNS, -1,
     "w13 a x residual gemm2_permuted w13_scale a_scale x_scale b b_scale"},
    {MOEBIT_AXIS_COLUMNS, -1, "gate_input gate_weight gate_norm_weight w2_bias shared_output"},
    {MOEBIT_AXIS_COLUMNS, -1, "weight norm_weight post_weight next_weight"},
    {MOEBIT_AXIS_COLUMNS, -1, "shared_input shared_gate_weight expert_norm_weight"},
    {MOEBIT_AXIS_COLUMNS, 1, "w2 w2_scale"},
    {0},
};

/* Parts `first` to before `end` go, of `count`. */
typedef struct cut {
    int64_t count, first, end;
    const bool *spared; /* optional: those among them that stay, counted from `first` */
} cut;

static bool goes(cut parts, int64_t part)
{
    return part >= parts.first && part < parts.end &&
           !(parts.spared && parts.spared[part - parts.first]);
}

static int64_t gone_before(cut parts, int64_t part)
{
    int64_t count = 0;
    for (int64_t i = parts.first; i < part && i < parts.end; i++)
        count += goes(parts, i);
    return count;
}

static int64_t count_left(cut parts)
{
    return parts.count - gone_before(parts, parts.count);
}

static bool next_name(const char **names, char name[32])
{
    int length = 0;
    bool found = sscanf(*names, "%31s%n", name, &length) == 1;
    *names += length;
    return found;
}

static int64_t length_at(const moebit_entry *entry, int place)
{
    place = place < 0 ? entry->rank + place : place;
    return place >= 0 && place < entry->rank ? entry->shape[place] : 0;
}

/* Lowers a key that the case has. */
static moebit_status lower(moebit_file *file, const char *key, int64_t value, moebit_error *error)
{
    char text[24];
    snprintf(text, sizeof text, "%" PRId64, value);
    return moebit_count_key(file, key) > value ? moebit_file_set(file, key, text, error)
                                               : MOEBIT_OK;
}

static moebit_weight_layout weight_layout(const moebit_file *file)
{
    int layout = moebit_choice_key(file, "weight_layout", "weight_layout", 0);
    return (moebit_weight_layout)(layout
                                      ? layout
                                      : moebit_choice_key(file, "w13_layout", "weight_layout", 0));
}

static moebit_scale_layout token_scale_layout(const moebit_file *file)
{
    const char *key = moebit_file_find(file, "w13") ? "x_scale_layout" : "scale_layout";
    return (moebit_scale_layout)moebit_choice_key(file, key, "scale_layout", 0);
}

/* Columns go by whole blocks, and only where they lie in plain order. */
static int64_t count_blocks(const moebit_file *file, const moebit_entry *entry, int64_t length)
{
    static const char *const keys[] = {"format", "act_format", "a_format", "b_format"};
    bool scaled = moebit_file_find(file, "x_scale") || moebit_file_find(file, "w13_scale");
    if (moebit_is_kernel_layout(weight_layout(file)) ||
        (scaled &&
         (token_scale_layout(file) || moebit_choice_key(file, "scale_layout", "scale_layout", 0))))
        return 0;
    int64_t block = MOEBIT_NVFP4_BLOCK;
    for (size_t i = 0; i < sizeof keys / sizeof *keys; i++)
        block = moebit_most(
            block, moebit_format_describe(moebit_choice_key(file, keys[i], "format", 0))->block);
    length *= strcmp(entry->type, "U8") == 0 ? 2 : 1;
    return block > 0 && length % block == 0 ? length / block : 0;
}

int64_t moebit_count_parts(const moebit_file *file, moebit_axis axis)
{
    const moebit_entry *entry = moebit_file_find(file, "w13");
    if (moebit_file_get(file, "kind") || moebit_count_key(file, "column_shards") > 1)
        return 0;
    if (axis == MOEBIT_AXIS_EXPERTS && entry)
        return moebit_file_find(file, "expert_map") || moebit_file_find(file, "keep")
                   ? 0
                   : length_at(entry, 0) - moebit_count_key(file, "num_shared_experts");
    if (axis == MOEBIT_AXIS_OUTPUTS && (entry = moebit_file_find(file, "b")))
        return length_at(entry, 0);
    char name[32];
    for (const carrier *at = carriers; at->names; at++)
        for (const char *names = at->names; at->axis == axis && next_name(&names, name);)
            if ((entry = moebit_file_find(file, name)))
                return axis < MOEBIT_AXIS_OUTPUTS
                           ? length_at(entry, at->place)
                           : count_blocks(file, entry, length_at(entry, at->place));
    return 0;
}

/* The axis is `repeats` times the parts, as with gate and up. A length that the parts do not
 * divide is that of a scale which they share, and stays. */
static moebit_status cut_tensor(const moebit_file *file, const char *name, int place,
                                int64_t repeats, cut parts, moebit_file *subset,
                                moebit_error *error)
{
    moebit_tensor whole;
    MOEBIT_PROPAGATE(moebit_file_view(file, name, &whole, error));
    place = place < 0 ? whole.rank + place : place;
    if (place < 0 || place >= whole.rank || parts.count < 1 ||
        whole.shape[place] % (repeats * parts.count) != 0)
        return MOEBIT_OK;
    moebit_tensor rest = whole;
    rest.shape[place] = whole.shape[place] / parts.count * count_left(parts);
    MOEBIT_PROPAGATE(moebit_file_add(subset, name, &rest, error));
    size_t bytes = moebit_count_bytes(&whole), stretches = (size_t)repeats;
    for (int i = 0; i < place; i++)
        stretches *= (size_t)whole.shape[i];
    char *to = rest.data;
    for (size_t i = 0; bytes && i < stretches; i++) {
        size_t part = bytes / stretches / (size_t)parts.count;
        const char *from = (const char *)whole.data + i * (bytes / stretches);
        for (int64_t j = 0; j < parts.count; j++)
            if (!goes(parts, j))
                to = mempcpy(to, from + part * (size_t)j, part);
    }
    return MOEBIT_OK;
}

/* New padding is a copy of the old, which may be poison. */
static moebit_status cut_swizzled_rows(const moebit_file *file, cut rows, moebit_file *subset,
                                       moebit_error *error)
{
    moebit_scale_layout layout = token_scale_layout(file);
    if (moebit_goes_by_columns(layout))
        return MOEBIT_UNSUPPORTED;
    moebit_tensor whole;
    MOEBIT_PROPAGATE(moebit_file_view(file, "x_scale", &whole, error));
    int64_t padded = moebit_scale_rows(layout, rows.count), gone = rows.end - rows.first;
    int64_t cols = moebit_count_elements(&whole) / padded;
    moebit_tensor rest =
        moebit_tensor_2d(NULL, whole.dtype, moebit_scale_rows(layout, rows.count - gone), cols);
    if (cols != moebit_scale_cols(layout, cols))
        return MOEBIT_UNSUPPORTED;
    MOEBIT_PROPAGATE(moebit_file_add(subset, "x_scale", &rest, error));
    for (int64_t row = 0; row < rest.shape[0]; row++) {
        int64_t from = row < rows.first ? row : moebit_least(row + gone, rows.count);
        for (int64_t col = 0; from < padded && col < cols; col++)
            moebit_element_put(
                &rest, moebit_scale_offset(layout, cols, row, col),
                moebit_element_bits(&whole, moebit_scale_offset(layout, cols, from, col)));
    }
    return MOEBIT_OK;
}

/* An id, or -1 for one that is out of all range. `shift` is its place in a packed word. */
static int64_t id_at(const moebit_tensor *ids, int shift, int64_t index)
{
    double id = shift ? moebit_packed_id(ids, index) : moebit_element_value(ids, index);
    return id >= 0 && id <= INT32_MAX ? (int64_t)id : -1;
}

/* An expert that a given id names is spared, since a kernel need not take the id -1. */
static moebit_status renumber(const moebit_file *file, cut experts, bool *spared,
                              moebit_file *subset, moebit_error *error)
{
    int shift = moebit_file_find(file, "topk_packed") ? MOEBIT_PACKED_ID_SHIFT : 0;
    const char *name = shift ? "topk_packed" : "topk_ids";
    moebit_tensor before;
    MOEBIT_PROPAGATE(moebit_file_view(file, name, &before, error));
    moebit_tensor after = before;
    if (!moebit_is_index(before.dtype))
        return MOEBIT_OK;
    MOEBIT_PROPAGATE(moebit_file_add(subset, name, &after, error));
    for (int64_t i = 0; i < moebit_count_elements(&before); i++)
        if (goes(experts, id_at(&before, shift, i)))
            spared[id_at(&before, shift, i) - experts.first] = true;
    for (int64_t i = 0; i < moebit_count_elements(&before); i++) {
        uint64_t step = (uint64_t)gone_before(experts, id_at(&before, shift, i)) << shift;
        moebit_element_put(&after, i, moebit_element_bits(&before, i) - step);
    }
    return MOEBIT_OK;
}

/* Cuts the weights, and turns `parts` from places in them into ids. */
static moebit_status cut_experts(const moebit_file *file, cut *parts, bool *spared,
                                 moebit_file *subset, moebit_error *error)
{
    int64_t offset = moebit_count_key(file, "local_expert_offset");
    cut local = {parts->count + moebit_count_key(file, "num_shared_experts"), parts->first,
                 parts->end, spared};
    const moebit_entry *logits = moebit_file_find(file, "logits");
    int64_t all = logits ? length_at(logits, -1) : moebit_count_key(file, "num_experts");
    *parts =
        (cut){all ? all : offset + parts->count, offset + local.first, offset + local.end, spared};
    MOEBIT_PROPAGATE(renumber(file, *parts, spared, subset, error));
    if (count_left(local) == local.count)
        return MOEBIT_UNSUPPORTED;
    for (const moebit_field *field = moebit_expert_fields; field->name; field++)
        if (field->type == MOEBIT_FIELD_INPUT)
            MOEBIT_PROPAGATE(cut_tensor(file, field->name, 0, 1, local, subset, error));
    return MOEBIT_OK;
}

static moebit_status follow_with_keys(moebit_file *subset, moebit_axis axis, cut parts,
                                      moebit_error *error)
{
    int64_t left = count_left(parts);
    bool given = moebit_file_find(subset, "topk_ids") || moebit_file_find(subset, "topk_packed");
    if (axis == MOEBIT_AXIS_SLOTS || (axis == MOEBIT_AXIS_EXPERTS && !given))
        MOEBIT_PROPAGATE(lower(subset, "top_k", left, error));
    if (axis == MOEBIT_AXIS_EXPERTS)
        MOEBIT_PROPAGATE(lower(subset, "num_experts", left, error));
    const moebit_entry *rows = moebit_file_find(subset, "gemm2_permuted");
    if (axis == MOEBIT_AXIS_COLUMNS && rows)
        MOEBIT_PROPAGATE(lower(subset, "hidden_size", length_at(rows, -1), error));
    /* Other sums in GEMM1 put h anywhere. */
    if (axis == MOEBIT_AXIS_COLUMNS && moebit_file_find(subset, "w13"))
        return moebit_file_set(subset, MOEBIT_INPUTS_KEY, NULL, error);
    if (axis == MOEBIT_AXIS_OUTPUTS && moebit_file_get(subset, "per_token_scale"))
        return moebit_file_set(subset, MOEBIT_INPUTS_KEY, NULL, error);
    return MOEBIT_OK;
}

static moebit_status cut_carriers(const moebit_file *file, moebit_axis axis, cut parts,
                                  moebit_file *subset, moebit_error *error)
{
    if (parts.end > parts.count || count_left(parts) < 1)
        return MOEBIT_UNSUPPORTED;
    bool halves = axis == MOEBIT_AXIS_OUTPUTS && !weight_layout(file) &&
                  moebit_is_gated(moebit_choice_key(file, "activation", "activation", 0));
    bool swizzled =
        axis == MOEBIT_AXIS_TOKENS && token_scale_layout(file) && moebit_file_find(file, "x_scale");
    char name[32];
    for (const carrier *at = carriers; at->names; at++)
        for (const char *names = at->names; at->axis == axis && next_name(&names, name);)
            MOEBIT_PROPAGATE(cut_tensor(file, name, at->place, halves && at->place == 1 ? 2 : 1,
                                        parts, subset, error));
    if (swizzled)
        MOEBIT_PROPAGATE(cut_swizzled_rows(file, parts, subset, error));
    /* Paired rows go together. */
    for (int i = 0;
         axis == MOEBIT_AXIS_TOKENS && moebit_choice_key(file, "pairing", "pairing", 0) && i < 2;
         i++)
        MOEBIT_PROPAGATE(cut_tensor(file, i ? "b_scale" : "b", 0, 1, parts, subset, error));
    return follow_with_keys(subset, axis, parts, error);
}

moebit_status moebit_drop_parts(const moebit_file *file, moebit_axis axis, int64_t first,
                                int64_t end, moebit_file **subset, moebit_error *error)
{
    cut parts = {moebit_count_parts(file, axis), first, end, NULL};
    MOEBIT_PROPAGATE(moebit_file_alias(file, subset, error));
    if (axis != MOEBIT_AXIS_EXPERTS || !moebit_file_find(file, "w13"))
        return cut_carriers(file, axis, parts, *subset, error);
    bool *spared = calloc((size_t)(end - first), sizeof *spared);
    moebit_status status =
        spared ? cut_experts(file, &parts, spared, *subset, error) : moebit_error_memory(error);
    if (status == MOEBIT_OK)
        status = cut_carriers(file, axis, parts, *subset, error);
    free(spared);
    return status;
}
