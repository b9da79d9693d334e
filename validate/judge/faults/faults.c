/* What the models of faults need to know of a case. */
#include "validate/judge/faults/faults.h"

#include "common/options/scale_terms.h"
#include "io/text.h"
#include "moebit/parallel.h"

bool moebit_change_key(moebit_recomputation *run, const char *key, const char *value)
{
    const char *old = moebit_file_get(run->inputs, key);
    bool same = old && value ? moebit_same_word(old, value) : old == value;
    moebit_put_key(run->judge, run->inputs, key, value);
    return !same;
}

bool moebit_mark_poisoned(moebit_recomputation *run, int64_t token)
{
    const moebit_stage_result *result = run->result;
    int64_t rows = result->rows / result->tokens;
    for (int64_t row = token * rows; row < (token + 1) * rows; row++)
        run->unpredicted[token] |=
            result->row_errors[row].nonfinite || result->row_errors[row].slope == 0;
    return run->unpredicted[token];
}

static moebit_scale_terms terms_of(const moebit_recomputation *run)
{
    return moebit_choice_key(run->inputs, "scale_terms", "scale_terms", 0);
}

static bool folds_raw(const moebit_recomputation *run)
{
    const moebit_numerics *numerics = &run->hypothesis.numerics;
    if (moebit_scales_are_folded(terms_of(run)))
        return terms_of(run) == MOEBIT_SCALE_TERMS_TRTLLM;
    return moebit_numerics_in_force(numerics, "scale_folding") != MOEBIT_SCALE_FOLDING_REAL;
}

/* Of a tensor that has one entry, or one or two for each expert; 1 if it is absent. */
static float entry(const moebit_recomputation *run, const char *name, int64_t expert, int half)
{
    moebit_tensor scales = moebit_input(run, name);
    if (!moebit_present(&scales) || expert < 0)
        return 1;
    int64_t count = moebit_count_elements(&scales);
    int64_t width = count / moebit_most(moebit_input(run, "w2").shape[0], 1);
    int64_t at = width ? expert * width + half % width : 0;
    return at < count ? (float)moebit_element_value(&scales, at) : 1;
}

static float stored_encode_scale(const moebit_recomputation *run, bool of_tokens, int64_t expert)
{
    const char *name = of_tokens ? "w13_input_scale" : "w2_input_scale";
    bool encodes = terms_of(run) == MOEBIT_SCALE_TERMS_COMPRESSED_TENSORS;
    float scale = entry(run, name, expert, 0);
    if (moebit_numerics_in_force(&run->hypothesis.numerics, "input_scales") ==
        MOEBIT_INPUT_SCALES_PER_EXPERT) {
        scale = of_tokens ? 1 : scale;
    } else if (moebit_file_find(run->inputs, name)) {
        moebit_tensor scales = moebit_input(run, name);
        for (int64_t i = 0; i < moebit_count_elements(&scales); i++)
            scale = (encodes ? fminf : fmaxf)(scale, (float)moebit_element_value(&scales, i));
    }
    return encodes ? scale : 1 / scale;
}

float moebit_encode_scale(const moebit_recomputation *run, int64_t expert)
{
    bool of_tokens = moebit_in_first_half(run);
    expert = moebit_most(expert, 0);
    if (!of_tokens && folds_raw(run))
        return 1;
    if (moebit_scales_are_folded(terms_of(run)))
        return entry(run, of_tokens ? "fc1_input_scale" : "fc2_input_scale", expert, 0);
    return stored_encode_scale(run, of_tokens, expert);
}

float moebit_sum_scale(const moebit_recomputation *run, int64_t expert, int half)
{
    if (!run->judge->layer || expert < 0 || folds_raw(run))
        return 1;
    if (moebit_scales_are_folded(terms_of(run)))
        return entry(run, "w1_alpha", expert, half);
    float global = entry(run, "w13_global_scale", expert, half);
    return (terms_of(run) == MOEBIT_SCALE_TERMS_CHECKPOINT ? global : 1 / global) /
           stored_encode_scale(run, true, expert);
}

moebit_blocks moebit_edit_operand(moebit_recomputation *run)
{
    bool layer = run->judge->layer;
    const char *name = !layer ? "a" : moebit_in_first_half(run) ? "x" : "h";
    moebit_edit(run, name);
    return moebit_blocks_named(run->judge, run->inputs, name,
                               moebit_format_key(run, layer ? "act_format" : "a_format"),
                               moebit_choice_key(run->inputs, "x_scale_layout", "scale_layout", 0));
}

moebit_tensor moebit_edit_experts(moebit_recomputation *run, const char *name, moebit_tensor *fresh,
                                  const bool **used)
{
    moebit_judge_state *judge = run->judge;
    moebit_tensor old = moebit_input(run, name);
    if (old.rank != 3)
        return (moebit_tensor){0};
    *fresh = moebit_new_tensor(judge, &run->pool, old);
    bool *marks = moebit_pool_take(judge, &run->pool, old.shape[0], sizeof(bool));
    moebit_tensor ids = moebit_input(run, "topk_ids");
    int64_t slots = moebit_tensor_cols(&ids) + moebit_count_key(run->inputs, "num_shared_experts");
    for (int64_t route = 0; marks && route < run->result->tokens * slots; route++) {
        int64_t expert = moebit_expert_of(judge, run->inputs, route);
        if (expert >= 0 && expert < old.shape[0])
            marks[expert] = true;
    }
    *used = marks;
    run->reweighted = true;
    moebit_put_tensor(judge, run->inputs, name, *fresh);
    return moebit_judge_ok(judge) ? old : (moebit_tensor){0};
}

bool moebit_repeat_first_expert(moebit_recomputation *run, const char *name)
{
    if (!run->judge->layer)
        return false;
    const moebit_tensor tensor = moebit_edit_wide(run, name);
    const int64_t count = moebit_count_elements(&tensor);
    const int64_t width = count / moebit_most(moebit_input(run, "w2").shape[0], 1);
    float *values = tensor.data;
    bool changed = false;
    for (int64_t i = width; values && width > 0 && i < count; i++) {
        changed |= values[i] != values[i % width];
        values[i] = values[i % width];
    }
    run->reweighted |= changed;
    return changed;
}

moebit_tensor moebit_matrix_of(moebit_tensor tensor, int64_t expert)
{
    moebit_tensor matrix = moebit_tensor_2d(NULL, tensor.dtype, tensor.shape[1], tensor.shape[2]);
    matrix.data = (char *)tensor.data + (size_t)expert * moebit_count_bytes(&matrix);
    return matrix;
}

moebit_file *moebit_case_up_to_gemm2(moebit_recomputation *run)
{
    moebit_judge_state *judge = run->judge;
    moebit_file *inputs = moebit_alias(judge, run->result->inputs);
    moebit_put_numerics(judge, inputs, &run->hypothesis.numerics);
    moebit_put_key(judge, inputs, "last_stage", "gemm2");
    moebit_feed(judge, inputs, run->results, MOEBIT_STEP_ROUTE);
    /* The results have gained the shared slots since. */
    moebit_put_tensor(judge, inputs, "topk_weights", moebit_input(run, "topk_weights"));
    return inputs;
}

moebit_ranks moebit_ranks_of(const moebit_recomputation *run)
{
    const moebit_file *split = run->judge->split;
    if (!run->judge->layer) {
        moebit_tensor map = moebit_input(run, "expanded_idx_to_permuted_idx");
        return (moebit_ranks){.count = map.rank == 3 ? (int32_t)map.shape[0] : 1, .slices = 1};
    }
    moebit_ranks all = {1, 1, 1, .experts = moebit_expert_count(run->judge, run->result->inputs)};
    if (!split)
        return all;
    moebit_scheme scheme = moebit_choice_key(split, "parallel", "scheme", 0);
    all.count = (int32_t)moebit_number_key(split, "ranks", 1);
    all.slices = (int32_t)moebit_number_key(split, "tp_size", 0);
    all.slices = all.slices ? all.slices : scheme == MOEBIT_SCHEME_TP ? all.count : 1;
    all.shares = all.count / all.slices;
    all.dispatch = scheme != MOEBIT_SCHEME_TEP && scheme != MOEBIT_SCHEME_TP;
    return all;
}

bool moebit_owns(const moebit_ranks *all, int32_t rank, int64_t id)
{
    moebit_range share = moebit_linear_share(all->experts, all->shares, rank % all->shares);
    return id >= share.first && id < share.first + share.count;
}
