#include "validate/judge/complete.h"

#include "validate/case/case_keys.h"
#include "validate/case/key_values.h"
#include "validate/ops/ops.h"

#include <string.h>

static bool has(const moebit_file *file, const char *name)
{
    return moebit_file_find(file, name) != NULL;
}

static const char *lacking(const moebit_file *file, const char *name)
{
    return has(file, name) ? NULL : name;
}

/* Codes mean nothing without their scales. */
static const char *lacking_quantized(const moebit_file *file, const char *format_key,
                                     const char *data, const char *scale)
{
    const int format = moebit_choice_key(file, format_key, "format", MOEBIT_FORMAT_NONE);
    const bool scaled = moebit_format_describe((moebit_format)format)->block != 0;
    return has(file, data) && scaled ? lacking(file, scale) : lacking(file, data);
}

/* A fused kernel need not store the sum on its way to the norm. */
static const char *lacking_sum(const moebit_file *file)
{
    if (has(file, "norm_weight") || has(file, "next_weight")) {
        const char *key = moebit_file_get(file, "variant") ? "variant" : "finalize_variant";
        if (moebit_choice_key(file, key, "finalize_variant", 0) != MOEBIT_FINALIZE_EXPERT_NORM)
            return lacking(file, "out.norm");
    }
    return has(file, "out.norm") || has(file, "out.residual") ? NULL : lacking(file, "out.y");
}

static const char *lacking_in_layer(const moebit_file *file)
{
    switch ((moebit_stage)moebit_choice_key(file, "last_stage", "stage", MOEBIT_STAGE_FINALIZE)) {
    case MOEBIT_STAGE_QUANTIZE:
        return lacking_quantized(file, "act_format", "out.x", "out.x_scale");
    case MOEBIT_STAGE_GEMM1:
        return lacking(file, "out.gemm1");
    case MOEBIT_STAGE_ACTIVATION:
        return lacking(file, "out.activation");
    case MOEBIT_STAGE_REQUANTIZE:
        return lacking_quantized(file, "act_format", "out.h", "out.h_scale");
    case MOEBIT_STAGE_GEMM2:
        return lacking(file, "out.gemm2");
    case MOEBIT_STAGE_FINALIZE:
        break;
    }
    return lacking_sum(file);
}

/* The other operations have one result, or several that are each of use alone. */
static const char *lacking_output(const moebit_file *file, const moebit_operation *operation)
{
    if (operation == &moebit_moe_operation)
        return lacking_in_layer(file);
    if (operation == &moebit_finalize_operation)
        return lacking_sum(file);
    if (operation == &moebit_quantize_operation)
        return lacking_quantized(file, "format", "out.x", "out.x_scale");
    if (operation == &moebit_norm_operation)
        return lacking_quantized(file, "format", "out.y", "out.y_scale");
    if (operation == &moebit_route_operation)
        return lacking(file, has(file, "out.topk_ids") ? "out.topk_weights" : "out.topk_ids");
    return NULL;
}

static bool results_are_empty(const moebit_file *file)
{
    bool empty = false, by_token = false;
    for (const moebit_entry *at = NULL; (at = moebit_file_next(file, at));) {
        if (!moebit_is_output_name(at->name))
            continue;
        empty |= at->bytes == 0;
        by_token |= at->bytes != 0 && at->rank > 1 && !strstr(at->name, "scale");
    }
    return empty && !by_token;
}

moebit_status moebit_expect_complete(const moebit_file *file, moebit_error *error)
{
    const moebit_operation *operation = NULL;
    MOEBIT_PROPAGATE(moebit_case_operation(file, &operation, error));
    MOEBIT_PROPAGATE(moebit_case_check_inputs(file, error));
    moebit_fields fields;
    moebit_list_fields(operation, &fields);
    bool any = false;
    for (const moebit_entry *at = NULL; (at = moebit_file_next(file, at));) {
        if (moebit_is_output_name(at->name) && !moebit_find_tensor(&fields, at->name))
            return moebit_refuse_result(operation, at->name, error);
        any |= moebit_is_output_name(at->name);
    }
    if (!any)
        return moebit_error_set(error, MOEBIT_INVALID,
                                "there is no out.* tensor to check; `moebit add` puts in a "
                                "kernel's, and `moebit run` makes moebit's own");
    if (moebit_flag_key(file, MOEBIT_PARTIAL_KEY, false))
        return MOEBIT_OK;
    const char *name = lacking_output(file, operation);
    if (name)
        return moebit_error_set(error, MOEBIT_INVALID,
                                "%s is missing; add it, or set " MOEBIT_PARTIAL_KEY
                                "=1 to judge only the results that are there",
                                name);
    if (results_are_empty(file))
        return moebit_error_set(error, MOEBIT_INVALID,
                                "the results have no elements, so there is nothing to judge; "
                                "set " MOEBIT_PARTIAL_KEY "=1 to check only their shapes");
    return MOEBIT_OK;
}
