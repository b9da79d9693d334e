/* Arguments that the others leave without effect. The core refuses them, and the tools find the
 * same ones in a case, so each has its name in case files. */
#ifndef MOEBIT_COMMON_OPTIONS_UNREAD_H
#define MOEBIT_COMMON_OPTIONS_UNREAD_H

#include "common/jobs/finalize.h"
#include "common/options/activations.h"
#include "common/options/formats.h"
#include "common/options/routing_methods.h"
#include "moebit/finalize.h"
#include "moebit/quantize.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

/* The first that was found. Start it zeroed. */
typedef struct moebit_unread {
    const char *name;
    bool tensor;
    char message[288];
} moebit_unread;

/* How the core refuses one. */
#define moebit_expect_read(context, found) \
    (!(found)->name || moebit_invalid(context, "%s", (found)->message))

static inline void moebit_unread_key(moebit_unread *found, bool unread, const char *name,
                                     const char *why)
{
    if (found->name || !unread)
        return;
    found->name = name;
    (void)snprintf(found->message, sizeof found->message, "%s has no effect %s", name, why);
}

static inline void moebit_unread_tensor(moebit_unread *found, const moebit_tensor *tensor,
                                        const char *name, const char *why)
{
    if (found->name || tensor->dtype == MOEBIT_DTYPE_NONE)
        return;
    found->tensor = true;
    moebit_unread_key(found, true, name, why);
}

/* Adds to the message the values of an enumeration that would read the argument. */
static inline void moebit_unread_advise(moebit_unread *found, const char *key, int chosen,
                                        bool (*reads)(int, unsigned), unsigned argument)
{
    const char *const *names = moebit_choices(key);
    char *end = found->message + strlen(found->message);
    const char *limit = found->message + sizeof found->message;
    end +=
        snprintf(end, (size_t)(limit - end), "%s %s; leave it out, or choose", key, names[chosen]);
    const char *separator = " ";
    for (int value = 0; names[value] && end < limit; value++) {
        if (!reads(value, argument))
            continue;
        end += snprintf(end, (size_t)(limit - end), "%s%s", separator, names[value]);
        separator = " or ";
    }
}

/* A row of the tables below: an argument that only some values of an enumeration read. */
typedef struct moebit_optional_argument {
    const char *name;
    unsigned trait;
    bool stated;                 /* as a key that is not at its default */
    const moebit_tensor *tensor; /* or NULL */
} moebit_optional_argument;

static inline void moebit_unread_by_choice(moebit_unread *found, const char *key, int chosen,
                                           bool (*reads)(int, unsigned),
                                           const moebit_optional_argument *rows)
{
    for (; rows->name && !found->name; rows++) {
        if (reads(chosen, rows->trait))
            continue;
        moebit_unread_key(found, rows->stated, rows->name, "under ");
        if (rows->tensor)
            moebit_unread_tensor(found, rows->tensor, rows->name, "under ");
        if (found->name)
            moebit_unread_advise(found, key, chosen, reads, rows->trait);
    }
}

static inline bool moebit_method_value_reads(int method, unsigned argument)
{
    return moebit_method_reads((moebit_routing_method)method, argument);
}

static inline bool moebit_activation_value_reads(int activation, unsigned argument)
{
    return moebit_activation_has((moebit_activation)activation, (moebit_activation_trait)argument);
}

/* A layer that applies the factor to its output reads it under any method. */
static inline void moebit_unread_by_router(const moebit_route_args *args, bool factor_on_output,
                                           moebit_unread *found)
{
    const moebit_optional_argument rows[] = {
        {"n_group", MOEBIT_METHOD_GROUPS, args->n_group > 1, NULL},
        {"topk_group", MOEBIT_METHOD_GROUPS, args->topk_group > 1, NULL},
        {"routed_scaling_factor", MOEBIT_METHOD_FACTOR,
         args->routed_scaling_factor != 1 && !factor_on_output, NULL},
        {"renormalize", MOEBIT_METHOD_RENORMALIZE, !args->renormalize, NULL},
        {"scoring", MOEBIT_METHOD_SCORING, args->scoring != MOEBIT_SCORING_SOFTMAX, NULL},
        {"routing_bias", MOEBIT_METHOD_BIAS, false, &args->routing_bias},
        {0},
    };
    moebit_unread_by_choice(found, "routing_method", (int)args->method, moebit_method_value_reads,
                            rows);
    moebit_unread_key(found, args->topk_group > 1 && args->n_group <= 1, "topk_group",
                      "without groups; give n_group too");
    moebit_unread_key(found,
                      args->logits_dtype == MOEBIT_PRECISION_BF16 &&
                          args->logits.dtype != MOEBIT_DTYPE_NONE,
                      "logits_dtype", "on logits that are given; it rounds those of gate_weight");
}

static inline void moebit_unread_by_activation(const moebit_weights_args *args,
                                               moebit_unread *found)
{
/* Beside a tensor, a value of 0 is what an initializer leaves. */
#define MOEBIT_CONSTANT(name, trait, usual)                                                  \
    {                                                                                        \
#name, trait,                                                                        \
            args->name.value != (usual) &&                                                   \
                (args->name.value != 0 || args->name.per_expert.dtype == MOEBIT_DTYPE_NONE), \
            &args->name.per_expert                                                           \
    }
    const moebit_optional_argument rows[] = {
        MOEBIT_CONSTANT(swiglu_alpha, MOEBIT_READS_ALPHA_BETA, 1),
        MOEBIT_CONSTANT(swiglu_beta, MOEBIT_READS_ALPHA_BETA, 0),
        MOEBIT_CONSTANT(swiglu_limit, MOEBIT_READS_LIMIT, INFINITY),
        MOEBIT_CONSTANT(situ_beta, MOEBIT_READS_CAPS, 0),
        MOEBIT_CONSTANT(situ_linear_beta, MOEBIT_READS_CAPS, 0),
        {0},
    };
#undef MOEBIT_CONSTANT
    moebit_unread_by_choice(found, "activation", (int)args->activation,
                            moebit_activation_value_reads, rows);
    bool shaped = false;
    for (const moebit_optional_argument *row = rows; row->name; row++) {
        const bool per_expert = row->tensor->dtype != MOEBIT_DTYPE_NONE;
        moebit_unread_key(found, row->stated && per_expert, row->name,
                          "as a key or value beside one for each expert; give one of them");
        shaped |= row->trait == MOEBIT_READS_ALPHA_BETA && (row->stated || per_expert);
    }
    moebit_unread_key(found, args->activation == MOEBIT_ACTIVATION_SWIGLU_OAI && !shaped,
                      "activation",
                      "as swiglu_oai with swiglu_alpha 1 and swiglu_beta 0, which is silu; give "
                      "those two (gpt-oss has 1.702 and 1), or choose silu");
}

static inline void moebit_unread_by_weights(const moebit_weights_args *args, moebit_unread *found)
{
    moebit_unread_by_activation(args, found);
    moebit_unread_key(found,
                      args->epilogue_tile_m != 128 && args->layout != MOEBIT_WEIGHT_LAYOUT_TRTLLM,
                      "epilogue_tile_m", "outside the weight_layout trtllm");
    if (moebit_has_input_scales(args->act_format, args->per_token_scale))
        return;
    const char *why = args->per_token_scale
                          ? "with per_token_scale, under which each row has its own; leave it out"
                          : "since act_format has no global scale; leave it out";
    moebit_unread_tensor(found, &args->w13_input_scale, "w13_input_scale", why);
    moebit_unread_tensor(found, &args->w2_input_scale, "w2_input_scale", why);
    moebit_unread_tensor(found, &args->fc1_input_scale, "fc1_input_scale", why);
    if (!args->per_token_scale)
        moebit_unread_tensor(found, &args->fc2_input_scale, "fc2_input_scale", why);
}

static inline void moebit_unread_by_quantizer(const moebit_quantize_args *args,
                                              moebit_unread *found)
{
    moebit_unread_key(found, args->alignment != 32 && args->format != MOEBIT_FORMAT_MXFP8,
                      "alignment", "outside the format mxfp8");
    moebit_unread_key(found, args->amax_limit != INFINITY && !moebit_has_row_scales(args->format),
                      "amax_limit", "outside the format fp8_token");
}

static inline void moebit_unread_by_norm(const moebit_norm_args *args, moebit_unread *found)
{
    moebit_unread_key(found,
                      args->residual_rounding == MOEBIT_ORDER_BEFORE &&
                          args->residual.dtype == MOEBIT_DTYPE_NONE,
                      "residual_rounding", "without a residual");
    moebit_unread_key(found,
                      args->scale_layout != MOEBIT_SCALE_LAYOUT_LINEAR &&
                          args->format == MOEBIT_FORMAT_NONE,
                      "scale_layout", "without a format");
}

/* How a variant adds a token's rows, if the numerics ask for `combine`. */
static inline moebit_combine moebit_combine_of(moebit_finalize_variant variant,
                                               moebit_combine combine)
{
    switch (variant) {
    case MOEBIT_FINALIZE_TRTLLM:
        return combine;
    case MOEBIT_FINALIZE_CUTEDSL_ATOMIC:
        return MOEBIT_COMBINE_ATOMIC;
    case MOEBIT_FINALIZE_CUTEDSL_TWO_STAGE:
    case MOEBIT_FINALIZE_TRTLLM_ALLREDUCE:
    case MOEBIT_FINALIZE_CUTEDSL_ALLREDUCE:
    case MOEBIT_FINALIZE_EXPERT_NORM:
    case MOEBIT_FINALIZE_BOUNDARY:
        break;
    }
    return MOEBIT_COMBINE_ORDERED;
}

/* `combine` is the one in force, or 0 if that is not known. */
static inline void moebit_unread_by_finalizer(const moebit_finalize_args *args,
                                              moebit_combine combine, moebit_unread *found)
{
    const bool boundary = args->variant == MOEBIT_FINALIZE_BOUNDARY;
    const bool plain = moebit_finalize_is_plain_sum(args->variant);
    const bool residual = args->residual.dtype != MOEBIT_DTYPE_NONE;
    const bool no_norm = plain && args->norm_variant == MOEBIT_NORM_NONE &&
                         args->norm_weight.dtype == MOEBIT_DTYPE_NONE;
    const char *without_norm = "without a norm; give norm_variant too";
    moebit_unread_key(found, args->eps != 1e-6f && (no_norm || boundary), "eps",
                      boundary ? "on boundary, which takes post_eps and next_eps" : without_norm);
    moebit_unread_key(found, args->gain_center != 0 && no_norm, "gain_center", without_norm);
    moebit_unread_key(found, args->weight_before_norm && no_norm, "weight_before_norm",
                      without_norm);
    moebit_unread_key(found,
                      args->residual_rounding == MOEBIT_ORDER_BEFORE && !boundary && !residual,
                      "residual_rounding", "without a residual");
    moebit_unread_key(found, args->branch_scale != 1 && boundary && !residual, "branch_scale",
                      "without a residual");
    moebit_unread_key(found, args->residual_scale != 1 && boundary && !residual, "residual_scale",
                      "without a residual");
    if (moebit_combine_of(args->variant, combine ? combine : MOEBIT_COMBINE_ATOMIC) !=
        MOEBIT_COMBINE_ATOMIC)
        moebit_unread_tensor(found, &args->arrival, "arrival",
                             "on a sum in slot order; choose the variant cutedsl_atomic");
}

#endif
