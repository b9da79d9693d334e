#include "validate/judge/layer.h"

#include "common/numerics/formats.h"
#include "validate/ops/moe/ranks.h"
#include "validate/ops/ops.h"

#include <math.h>

const char *const *moebit_step_results(moebit_judge_step step)
{
    static const char *const names[][4] = {
        {"out.topk_ids", "out.topk_weights"},
        {"out.x", "out.x_scale", "out.x_token_scale"},
        {"out.gemm1"},
        {"out.activation"},
        {"out.h", "out.h_scale", "out.h_token_scale"},
        {"out.gemm2"},
        {"out.y", "out.residual", "out.norm"},
    };
    return names[step];
}

static void drop_router(moebit_judge_state *judge, moebit_file *inputs)
{
    for (const moebit_field *field = moebit_router_fields; field->name; field++)
        if (!moebit_is_key(field))
            moebit_put_tensor(judge, inputs, field->name, (moebit_tensor){0});
    moebit_put_tensor(judge, inputs, "gate_input", (moebit_tensor){0});
}

/* A shared expert that is kept apart, and the shared gate, still need the tokens as they came. */
static void keep_shared_input(moebit_judge_state *judge, moebit_file *inputs)
{
    if (!moebit_file_find(inputs, "shared_input") &&
        (moebit_file_find(inputs, "shared_w13") || moebit_file_find(inputs, "shared_gate_weight")))
        moebit_put_tensor(judge, inputs, "shared_input", moebit_tensor_named(judge, inputs, "x"));
}

void moebit_feed(moebit_judge_state *judge, moebit_file *inputs, const moebit_file *results,
                 moebit_judge_step step)
{
    if (step == MOEBIT_STEP_ROUTE)
        drop_router(judge, inputs);
    else
        keep_shared_input(judge, inputs);
    for (moebit_judge_step earlier = MOEBIT_STEP_QUANTIZE; earlier < step; earlier++)
        for (const char *const *name = moebit_step_results(earlier); *name; name++)
            moebit_put_tensor(judge, inputs, moebit_bare_name(*name), (moebit_tensor){0});
    for (const char *const *name = moebit_step_results(step); *name; name++)
        moebit_put_tensor(judge, inputs, moebit_bare_name(*name),
                          moebit_tensor_named(judge, results, *name));
    if (step != MOEBIT_STEP_ROUTE) {
        moebit_put_key(judge, inputs, "first_stage", moebit_step_name(step + 1));
        moebit_put_key(judge, inputs, "x_scale_layout", NULL);
    }
}

void moebit_put_numerics(moebit_judge_state *judge, moebit_file *file,
                         const moebit_numerics *numerics)
{
    moebit_put_key(judge, file, MOEBIT_PRESET_KEY,
                   moebit_choice_name("preset", (int)numerics->preset));
    const char *key = NULL;
    for (int i = 0; (key = moebit_numerics_key(i)); i++) {
        int value = moebit_numerics_get(numerics, key);
        if (value && !moebit_choices(key))
            moebit_put_number(judge, file, key, (float)value);
        else
            moebit_put_key(judge, file, key, value ? moebit_choice_name(key, value) : NULL);
    }
}

void moebit_put_ranks(moebit_judge_state *judge, moebit_file *file, const moebit_file *from)
{
    for (const moebit_field *key = moebit_rank_fields; key->name; key++)
        moebit_put_key(judge, file, key->name, from ? moebit_file_get(from, key->name) : NULL);
}

int64_t moebit_place_of(moebit_judge_state *judge, const moebit_file *inputs, int64_t id)
{
    moebit_tensor map = moebit_tensor_named(judge, inputs, "expert_map");
    moebit_tensor keep = moebit_tensor_named(judge, inputs, "keep");
    moebit_tensor held = moebit_present(&keep) ? keep : moebit_tensor_named(judge, inputs, "w2");
    int64_t routed = held.shape[0] - moebit_count_key(inputs, "num_shared_experts");
    int64_t place = id - moebit_count_key(inputs, "local_expert_offset");
    if (moebit_present(&map))
        place = id >= 0 && id < map.shape[0] ? (int64_t)moebit_element_value(&map, id) : -1;
    if (place < 0 || place >= routed)
        return -1;
    return moebit_present(&keep) ? (int64_t)moebit_element_value(&keep, place) : place;
}

int64_t moebit_expert_count(moebit_judge_state *judge, const moebit_file *inputs)
{
    moebit_tensor map = moebit_tensor_named(judge, inputs, "expert_map");
    if (moebit_present(&map))
        return map.shape[0];
    moebit_tensor keep = moebit_tensor_named(judge, inputs, "keep");
    moebit_tensor held = moebit_present(&keep) ? keep : moebit_tensor_named(judge, inputs, "w2");
    return held.shape[0] + moebit_count_key(inputs, "local_expert_offset") -
           moebit_count_key(inputs, "num_shared_experts");
}

int64_t moebit_expert_of(moebit_judge_state *judge, const moebit_file *inputs, int64_t route)
{
    moebit_tensor ids = moebit_tensor_named(judge, inputs, "topk_ids");
    if (!moebit_present(&ids))
        return -1;
    int64_t top_k = moebit_tensor_cols(&ids);
    int64_t slots = top_k + moebit_count_key(inputs, "num_shared_experts");
    int64_t slot = route % slots;
    if (slot < top_k)
        return moebit_place_of(judge, inputs,
                               (int64_t)moebit_element_value(&ids, route / slots * top_k + slot));
    moebit_tensor keep = moebit_tensor_named(judge, inputs, "keep");
    if (moebit_present(&keep))
        return (int64_t)moebit_element_value(&keep, keep.shape[0] - slots + slot);
    return moebit_tensor_named(judge, inputs, "w2").shape[0] - slots + slot;
}

static void normalize(const moebit_tensor *x, const moebit_tensor *gain, float eps, bool bf16)
{
    int64_t cols = moebit_tensor_cols(x);
    for (int64_t row = 0; row < moebit_tensor_rows(x); row++) {
        float *values = (float *)x->data + row * cols;
        double squares = 0;
        for (int64_t k = 0; k < cols; k++)
            squares += (double)values[k] * values[k];
        for (int64_t k = 0; k < cols; k++) {
            float value = (float)(values[k] / sqrt(squares / (double)cols + eps) *
                                  moebit_element_value(gain, k));
            values[k] = bf16 ? moebit_round_bf16(value) : value;
        }
    }
}

moebit_tensor moebit_logits_of(moebit_judge_state *judge, moebit_pool *pool,
                               const moebit_file *inputs)
{
    if (!moebit_file_find(inputs, "gate_weight"))
        return moebit_widened(judge, pool, moebit_tensor_named(judge, inputs, "logits"));
    const char *name = moebit_file_find(inputs, "gate_input") ? "gate_input" : "x";
    moebit_tensor x = moebit_widened(judge, pool, moebit_tensor_named(judge, inputs, name));
    moebit_tensor gate =
        moebit_widened(judge, pool, moebit_tensor_named(judge, inputs, "gate_weight"));
    moebit_tensor bias = moebit_tensor_named(judge, inputs, "gate_bias");
    int64_t experts = moebit_tensor_rows(&gate), hidden = moebit_tensor_cols(&gate);
    moebit_tensor logits = moebit_new_tensor(
        judge, pool, moebit_tensor_2d(NULL, MOEBIT_DTYPE_F32, moebit_tensor_rows(&x), experts));
    bool bf16 = moebit_choice_key(inputs, "logits_dtype", "precision", 0) == MOEBIT_PRECISION_BF16;
    moebit_tensor gain = moebit_tensor_named(judge, inputs, "gate_norm_weight");
    if (moebit_present(&gain) && x.data)
        normalize(&x, &gain, moebit_number_key(inputs, "gate_norm_eps", 1e-6f), bf16);
    for (int64_t i = 0; logits.data && x.data && i < moebit_count_elements(&logits); i++) {
        const float *a = (float *)x.data + i / experts * hidden;
        const float *b = (float *)gate.data + i % experts * hidden;
        double sum = moebit_present(&bias) ? moebit_element_value(&bias, i % experts) : 0;
        for (int64_t k = 0; k < hidden; k++)
            sum += (double)a[k] * b[k];
        ((float *)logits.data)[i] = bf16 ? moebit_round_bf16((float)sum) : (float)sum;
    }
    return logits;
}
