/* Which of a checkpoint's experts and channels a case claims to hold. */
#include "validate/checkpoint/compare.h"

#include "io/c_environment.h"

#include <inttypes.h>
#include <stdlib.h>

#define invalid(...) moebit_error_set(error, MOEBIT_INVALID, __VA_ARGS__)

moebit_arrange_args moebit_claimed_layout(const moebit_comparison *c, int gemm)
{
    const moebit_weights_args *weights = &c->given->weights;
    moebit_arrange_args args;
    moebit_arrange_defaults(&args, sizeof args);
    args.layout = weights->layout ? weights->layout : c->given->w13_layout;
    args.format = weights->format;
    args.epilogue_tile_m = weights->epilogue_tile_m;
    args.block_bytes = weights->block_bytes;
    args.gated = moebit_parts_of_gemm(&c->layer, gemm).count == 2;
    args.inverse = true;
    return args;
}

moebit_tensor moebit_slot_of(const moebit_comparison *c, const moebit_tensor *stack, int32_t slot)
{
    return moebit_tensor_1d((char *)stack->data + moebit_count_bytes(stack) / c->slots * slot,
                            stack->dtype, moebit_count_elements(stack) / c->slots);
}

double moebit_slot_value(const moebit_comparison *c, const moebit_tensor *tensor, int32_t slot,
                         int half)
{
    int64_t width = moebit_count_elements(tensor) / c->slots;
    return moebit_element_value(tensor, width ? slot * width + half % width : 0);
}

/* `base` is what the fields' offsets count from. */
static moebit_status view_fields(const moebit_file *file, const moebit_field *fields, void *base,
                                 moebit_error *error)
{
    for (const moebit_field *field = fields; field->name; field++) {
        bool key = moebit_is_key(field);
        if ((field->flags & MOEBIT_REQUIRED) &&
            !(key ? (const void *)moebit_file_get(file, field->name)
                  : moebit_file_find(file, field->name)))
            return invalid("the %s %s is missing", key ? "key" : "tensor", field->name);
        if (key)
            continue;
        moebit_tensor *tensor = (moebit_tensor *)((char *)base + field->offset);
        MOEBIT_PROPAGATE(moebit_file_view(file, field->name, tensor, error));
        if ((field->flags & MOEBIT_BYTES) && tensor->dtype == MOEBIT_DTYPE_E4M3)
            tensor->dtype = MOEBIT_DTYPE_U8;
    }
    return MOEBIT_OK;
}

static moebit_status read_tensors(moebit_comparison *c, const moebit_file *file,
                                  moebit_error *error)
{
    moebit_layer_arguments *given = c->given;
    MOEBIT_PROPAGATE(view_fields(file, moebit_expert_fields, given, error));
    MOEBIT_PROPAGATE(view_fields(file, moebit_shared_fields, &given->shared, error));
    MOEBIT_PROPAGATE(view_fields(file, moebit_latent_fields, &given->latent, error));
    given->latent.activation = MOEBIT_ACTIVATION_IDENTITY;
    moebit_inherit_keys(file, moebit_shared_fields, &given->weights, &given->shared);
    moebit_inherit_keys(file, moebit_latent_fields, &given->weights, &given->latent);
    MOEBIT_PROPAGATE(moebit_file_view(file, "keep", &given->keep, error));
    /* With these two, the case holds each expert once whatever the tables say. */
    if (!given->redundant && !moebit_file_find(file, "physical_to_logical"))
        MOEBIT_PROPAGATE(moebit_file_view(file, "logical_to_physical",
                                          &given->replicas.logical_to_physical, error));
    MOEBIT_PROPAGATE(
        moebit_file_view(file, "replica_count", &given->replicas.replica_count, error));
    return moebit_file_view(file, "expert_map", &given->call.expert_map, error);
}

static moebit_status measure(moebit_comparison *c, moebit_error *error)
{
    const moebit_weights_args *w = &c->given->weights;
    const moebit_format_traits *traits = moebit_format_describe(w->format);
    if (w->w13.rank != 3 || w->w2.rank != 3 || w->w13.dtype != traits->dtype ||
        w->w2.dtype != traits->dtype || w->w13.shape[0] < 1 || w->w13.shape[0] > MOEBIT_MAX_EXPERTS)
        return invalid("w13 and w2 must be %s with 3 axes: 1 to %d experts, rows and columns",
                       moebit_choice_name("dtype", (int)traits->dtype), MOEBIT_MAX_EXPERTS);
    c->slots = (int32_t)w->w13.shape[0];
    c->hidden = w->w13.shape[2] * traits->packing;
    c->intermediate = w->w2.shape[2] * traits->packing;
    if (c->hidden < c->layer.hidden || c->intermediate < c->layer.intermediate)
        return invalid("the case's hidden and intermediate sizes (%" PRId64 ", %" PRId64
                       ") are below the checkpoint's (%" PRId64 ", %" PRId64
                       "); for a tensor-parallel rank, name its channels",
                       c->hidden, c->intermediate, c->layer.hidden, c->layer.intermediate);
    int64_t rows = moebit_parts_of_gemm(&c->layer, 0).count * c->intermediate;
    if (w->w2.shape[0] != c->slots || w->w13.shape[1] != rows || w->w2.shape[1] != c->hidden)
        return invalid("w13 and w2 must have as many experts, of %" PRId64 " and %" PRId64 " rows",
                       rows, c->hidden);
    if (traits->block && (c->hidden % traits->block || c->intermediate % traits->block))
        return invalid("the hidden and intermediate sizes must be multiples of %d", traits->block);
    return MOEBIT_OK;
}

/* Entry `index` of a list of integers, or `otherwise` if there is no list. */
static int64_t look_up(const moebit_tensor *list, int64_t index, int64_t otherwise)
{
    if (!moebit_present(list))
        return otherwise;
    double value = index < moebit_count_elements(list) ? moebit_element_value(list, index) : -1;
    return value >= 0 && value <= INT32_MAX ? (int64_t)value : -1;
}

/* `index` counts the experts that the case keeps. */
static moebit_status place(moebit_comparison *c, int32_t expert, int64_t index, moebit_error *error)
{
    int64_t slot = look_up(&c->given->keep, index, index);
    if (slot < 0 || slot >= c->slots || (c->experts[slot] >= 0 && c->experts[slot] != expert))
        return invalid("the case's maps give expert %" PRId32 " no weights of its own", expert);
    c->defects.all.examined += c->experts[slot] < 0;
    c->experts[slot] = expert;
    return MOEBIT_OK;
}

/* With a table of replicas, the map and the offset are about the ids in that table. */
static moebit_status place_routed(moebit_comparison *c, int64_t local, moebit_error *error)
{
    const moebit_moe_args *call = &c->given->call;
    const moebit_replicas_args *replicas = &c->given->replicas;
    const moebit_tensor *table = &replicas->logical_to_physical;
    bool plain = !moebit_present(table);
    int64_t width = plain ? 1 : moebit_count_elements(table) / c->layer.routed;
    if (plain && ((call->num_experts && call->num_experts != c->layer.routed) ||
                  (!moebit_present(&call->expert_map) &&
                   call->local_expert_offset + local > c->layer.routed)))
        return invalid("the case's experts are not among the checkpoint's %" PRId32,
                       c->layer.routed);
    for (int32_t expert = 0; expert < c->layer.routed; expert++) {
        for (int64_t i = 0; i < width && i < look_up(&replicas->replica_count, expert, width);
             i++) {
            int64_t id = look_up(table, expert * width + i, expert);
            int64_t index =
                id < 0 ? -1 : look_up(&call->expert_map, id, id - call->local_expert_offset);
            if (index >= 0 && index < local)
                MOEBIT_PROPAGATE(place(c, expert, index, error));
        }
    }
    return MOEBIT_OK;
}

static moebit_status place_experts(moebit_comparison *c, moebit_error *error)
{
    const moebit_tensor *keep = &c->given->keep;
    int32_t shared = c->given->route.num_shared_experts;
    int64_t local = (moebit_present(keep) ? moebit_count_elements(keep) : c->slots) - shared;
    if (shared != c->layer.shared || local < 0)
        return invalid("num_shared_experts is %" PRId32 ", but the checkpoint has %" PRId32
                       " and the case has %" PRId64 " experts in all",
                       shared, c->layer.shared, local + shared);
    if (!(c->experts = malloc((size_t)c->slots * sizeof *c->experts)))
        return moebit_error_memory(error);
    for (int32_t slot = 0; slot < c->slots; slot++)
        c->experts[slot] = -1;
    MOEBIT_PROPAGATE(place_routed(c, local, error));
    for (int32_t i = 0; i < shared; i++)
        MOEBIT_PROPAGATE(place(c, c->layer.routed + i, local + i, error));
    return c->defects.all.examined ? MOEBIT_OK : invalid("the case's maps leave it no expert");
}

/* Quantizers differ, so weights that went through one have no single right value. */
static moebit_status expect_same_format(const moebit_comparison *c, moebit_error *error)
{
    moebit_format format = c->given->weights.format;
    for (int32_t slot = 0; slot < c->slots; slot++) {
        for (int part = c->layer.first_part; c->experts[slot] >= 0 && part < MOEBIT_PART_COUNT;
             part++) {
            const moebit_linear *linear = &c->layer.experts[c->experts[slot]].parts[part];
            if (!moebit_linear_is(linear, format))
                return moebit_error_set(error, MOEBIT_UNSUPPORTED,
                                        "the case's %s weights cannot hold the bytes and scales of "
                                        "%s, which is %s; converted weights are not compared",
                                        moebit_choice_name("format", (int)format),
                                        linear->grids[MOEBIT_ROLE_WEIGHT].entry->name,
                                        moebit_choice_name("format", (int)linear->format));
        }
    }
    return MOEBIT_OK;
}

static moebit_status compare_experts(moebit_comparison *c, moebit_error *error)
{
    MOEBIT_PROPAGATE(measure(c, error));
    MOEBIT_PROPAGATE(place_experts(c, error));
    MOEBIT_PROPAGATE(expect_same_format(c, error));
    MOEBIT_PROPAGATE(moebit_compare_matrices(c, 0, error));
    MOEBIT_PROPAGATE(moebit_compare_matrices(c, 1, error));
    return moebit_compare_scales(c, error);
}

/* A shared expert apart, or the latent projections, as a layer of one expert. */
static moebit_status compare_part(moebit_comparison *c, const char *name, const char *prefix,
                                  const moebit_weights_args *weights, moebit_stored_layer layer,
                                  moebit_error *error)
{
    if (!moebit_present(&weights->w13))
        return MOEBIT_OK;
    if (!layer.intermediate)
        return invalid("the case has %sw13, but the checkpoint has no such part", prefix);
    moebit_layer_arguments given = {.weights = *weights};
    moebit_comparison part = {c->context, layer, &given, .defects = c->defects,
                              .buffers = c->buffers};
    part.defects.prefix = prefix;
    moebit_status status = compare_experts(&part, error);
    if (status != MOEBIT_OK)
        moebit_error_prefix(error, name);
    c->defects = part.defects;
    free(part.experts);
    return status;
}

static moebit_status compare(moebit_comparison *c, moebit_checkpoint *checkpoint,
                             const moebit_file *file, const moebit_checkpoint_options *options,
                             moebit_error *error)
{
    MOEBIT_PROPAGATE(moebit_expect_host(c->context, error));
    MOEBIT_PROPAGATE(read_tensors(c, file, error));
    const moebit_checkpoint_options part = {
        .layer = options->layer,
        .prefix = options->prefix,
        .first_channel = options->first_channel,
        .channel_count = options->channel_count,
    };
    moebit_joining joining =
        c->given->route.num_shared_experts ? MOEBIT_JOIN_ANY_FORMAT : MOEBIT_JOIN_NEVER;
    MOEBIT_PROPAGATE(moebit_layer_read(checkpoint, &part, &c->layer, error));
    MOEBIT_PROPAGATE(moebit_layer_select(&c->layer, &part, joining, error));
    MOEBIT_PROPAGATE(moebit_file_create(&c->buffers, error));
    MOEBIT_PROPAGATE(compare_experts(c, error));
    MOEBIT_PROPAGATE(compare_part(c, "the shared expert", "shared_", &c->given->shared,
                                  moebit_layer_of_shared(&c->layer), error));
    return compare_part(c, "the latent projections", "latent_", &c->given->latent,
                        moebit_layer_of_latent(&c->layer), error);
}

moebit_status moebit_checkpoint_compare(moebit_context *context, moebit_checkpoint *checkpoint,
                                        const moebit_file *prepared,
                                        const moebit_checkpoint_options *options,
                                        moebit_defects **defects, moebit_error *error)
{
    moebit_checkpoint_options wanted;
    *defects = NULL;
    MOEBIT_PROPAGATE(moebit_checkpoint_adopt(options, &wanted, error));
    moebit_c_environment saved = moebit_c_environment_enter();
    moebit_settings settings;
    moebit_status status = moebit_settings_read(prepared, &settings, error);
    if (status == MOEBIT_OK && settings.operation != &moebit_moe_operation)
        status = invalid("only a moe case can be compared with a checkpoint");
    moebit_comparison c = {.context = context, .given = settings.arguments};
    if (status == MOEBIT_OK)
        status = compare(&c, checkpoint, prepared, &wanted, error);
    moebit_file_close(c.buffers);
    free(c.experts);
    moebit_layer_free(&c.layer);
    moebit_settings_release(&settings);
    moebit_c_environment_leave(&saved);
    return moebit_defects_finish(&c.defects, status, defects, error);
}
