#include "io/checkpoint/reader.h"

#include "io/checkpoint/module.h"
#include "io/checkpoint/scheme.h"
#include "io/safetensors.h"

#include <inttypes.h>
#include <stdio.h>

#define invalid(...) moebit_error_set(error, MOEBIT_INVALID, __VA_ARGS__)
#define PARENT "../"

/* A module, and the alternative that it was found under. A "*" there is the expert's number. */
typedef struct named {
    char name[MOEBIT_WORD_SIZE];
    moebit_module module;
} named;

const char *moebit_reader_path(const moebit_reader *r, const char *name,
                               char path[MOEBIT_PATH_SIZE])
{
    const moebit_block *block = &r->layer->block;
    char within[2 * MOEBIT_WORD_SIZE + 16];
    snprintf(within, sizeof within, "%.*s%.*s", MOEBIT_WORD_SIZE - 1, r->owner,
             MOEBIT_WORD_SIZE + 16, name);
    bool leaves = moebit_starts_with(within, PARENT);
    snprintf(path, MOEBIT_PATH_SIZE, "%.*s%s", leaves ? (int)block->layer_length : MOEBIT_NAME_SIZE,
             block->start, within + (leaves ? strlen(PARENT) : 0));
    return path;
}

static moebit_status read_module(const moebit_reader *r, int32_t expert, named *m,
                                 moebit_error *error)
{
    char name[MOEBIT_WORD_SIZE + 16], path[MOEBIT_PATH_SIZE];
    const char *star = strchr(m->name, '*');
    if (star)
        snprintf(name, sizeof name, "%.*s%" PRId32 "%s", (int)(star - m->name), m->name, expert,
                 star + 1);
    return moebit_module_read(r->checkpoint, moebit_reader_path(r, star ? name : m->name, path),
                              &m->module, error);
}

static bool exists(const named *m)
{
    return m->module.tensors[MOEBIT_ROLE_WEIGHT] != NULL;
}

/* The first alternative that exists; or else the first, so that a message can name it. */
static moebit_status find_module(const moebit_reader *r, const char *names, named *m,
                                 moebit_error *error)
{
    *m = (named){0};
    for (named next; !exists(m) && moebit_next_alternative(&names, next.name);) {
        MOEBIT_PROPAGATE(read_module(r, 0, &next, error));
        if (exists(&next) || !*m->module.path)
            *m = next;
    }
    return MOEBIT_OK;
}

static bool is_among(const moebit_reader *r, const char *list, const named *m)
{
    char name[2 * MOEBIT_WORD_SIZE];
    snprintf(name, sizeof name, "%s%s", r->owner, m->name);
    return moebit_is_alternative(list, name);
}

static bool is_transposed(const moebit_reader *r, const named *m)
{
    return is_among(r, r->layer->model.names.transposed, m);
}

/* `want` is experts, outputs and inputs. Any number of outputs or inputs will do for a 0. */
static moebit_status check_shape(const moebit_module *module, const moebit_linear *linear,
                                 const int64_t want[3], moebit_error *error)
{
    moebit_extents stored;
    MOEBIT_PROPAGATE(moebit_module_extents(module, &stored, error));
    const int64_t got[] = {stored.experts, linear->rows, linear->cols};
    const int64_t expected[] = {want[0], want[1] ? want[1] : got[1], want[2] ? want[2] : got[2]};
    if (memcmp(got, expected, sizeof got) == 0)
        return MOEBIT_OK;
    char texts[2][MOEBIT_SHAPE_TEXT_SIZE];
    return invalid("%s holds %s weights, not %s", module->tensors[MOEBIT_ROLE_WEIGHT]->name,
                   moebit_shape_text(3 - !got[0], got + !got[0], texts[0]),
                   moebit_shape_text(3 - !want[0], expected + !want[0], texts[1]));
}

/* A family's routing bias may have the name that a router's own would have. */
static moebit_status check_bias(const moebit_reader *r, moebit_module *module, moebit_error *error)
{
    const moebit_entry **bias = &module->tensors[MOEBIT_ROLE_BIAS];
    if (*bias == r->layer->vectors[MOEBIT_VECTOR_ROUTING_BIAS])
        *bias = NULL;
    if (!module->tensors[MOEBIT_ROLE_WEIGHT] || (*bias ? r->allows_bias : !r->needs_bias))
        return MOEBIT_OK;
    return *bias ? invalid("the layer has a tensor that its configuration does not give it: %s",
                           (*bias)->name)
                 : invalid("the bias of %s is missing", module->path);
}

static moebit_status complete(const moebit_reader *r, moebit_module *module, bool inputs_first,
                              const int64_t want[3], moebit_linear *linear, moebit_error *error)
{
    MOEBIT_PROPAGATE(check_bias(r, module, error));
    MOEBIT_PROPAGATE(moebit_module_linear(r->checkpoint, module, inputs_first, linear, error));
    const char *lacking = moebit_linear_lacks(linear);
    if (lacking)
        return invalid("%s has the type %s, but its %s is missing",
                       module->tensors[MOEBIT_ROLE_WEIGHT]->name,
                       module->tensors[MOEBIT_ROLE_WEIGHT]->type, lacking);
    if (moebit_is_quantized(linear->format))
        MOEBIT_PROPAGATE(moebit_scheme_of_module(r->checkpoint, module->path, linear->format,
                                                 &linear->input, error));
    return check_shape(module, linear, want, error);
}

moebit_status moebit_read_linear(const moebit_reader *r, const char *names, int64_t outputs,
                                 int64_t inputs, moebit_linear *linear, moebit_error *error)
{
    named m;
    MOEBIT_PROPAGATE(find_module(r, names, &m, error));
    return complete(r, &m.module, is_transposed(r, &m), (int64_t[]){0, outputs, inputs}, linear,
                    error);
}

static moebit_status expect_unpaired(const moebit_linear *linear, moebit_error *error)
{
    for (int role = 0; role < MOEBIT_ROLE_COUNT; role++)
        if (linear->grids[role].up_step)
            return invalid(
                "%s has two entries for each expert, but its weights are not gate and up",
                linear->grids[role].entry->name);
    return MOEBIT_OK;
}

/* One name serves both orientations of a stack, and either tensor may be square. */
static moebit_status orient(const moebit_reader *r, const named *up, const named *down,
                            int64_t hidden, bool *inputs_first, moebit_error *error)
{
    moebit_extents a, b;
    MOEBIT_PROPAGATE(moebit_module_extents(&up->module, &a, error));
    MOEBIT_PROPAGATE(moebit_module_extents(&down->module, &b, error));
    *inputs_first = is_transposed(r, up) || (a.experts && !up->module.in_blocks &&
                                             (a.cols * a.packing != hidden || b.rows != hidden));
    return MOEBIT_OK;
}

/* Reads one expert, or a stack of `count`. If `fused`, the module of up holds the gate too. */
static moebit_status read_parts(const moebit_reader *r, named modules[MOEBIT_PART_COUNT],
                                bool fused, int32_t count, int64_t hidden, int64_t *width,
                                moebit_stored_expert *experts, moebit_error *error)
{
    named *gate = &modules[MOEBIT_PART_GATE], *up = &modules[MOEBIT_PART_UP];
    moebit_linear parts[MOEBIT_PART_COUNT] = {0};
    bool inputs_first = false;
    MOEBIT_PROPAGATE(orient(r, up, &modules[MOEBIT_PART_DOWN], hidden, &inputs_first, error));
    MOEBIT_PROPAGATE(complete(r, &modules[MOEBIT_PART_DOWN].module, inputs_first,
                              (int64_t[]){count, hidden, *width}, &parts[MOEBIT_PART_DOWN], error));
    *width = parts[MOEBIT_PART_DOWN].cols;
    const int64_t want[] = {count, (1 + fused) * *width, hidden};
    MOEBIT_PROPAGATE(complete(r, &up->module, inputs_first, want, &parts[MOEBIT_PART_UP], error));
    if (!fused && r->layer->first_part == MOEBIT_PART_GATE)
        MOEBIT_PROPAGATE(
            complete(r, &gate->module, inputs_first, want, &parts[MOEBIT_PART_GATE], error));
    for (int part = fused ? MOEBIT_PART_DOWN : 0; part < MOEBIT_PART_COUNT; part++)
        MOEBIT_PROPAGATE(expect_unpaired(&parts[part], error));

    bool interleaved = is_among(r, r->layer->model.names.interleaved, up);
    for (int32_t e = 0; e == 0 || e < count; e++) {
        for (int part = 0; part < MOEBIT_PART_COUNT; part++)
            experts[e].parts[part] = moebit_linear_of_expert(parts[part], e);
        const moebit_linear both = experts[e].parts[MOEBIT_PART_UP];
        for (int half = MOEBIT_PART_GATE; fused && half <= MOEBIT_PART_UP; half++)
            experts[e].parts[half] = moebit_linear_half(both, half, interleaved);
    }
    return MOEBIT_OK;
}

moebit_status moebit_read_experts(const moebit_reader *r, const moebit_expert_names *names,
                                  int32_t count, int64_t hidden, moebit_stored_expert *experts,
                                  moebit_error *error)
{
    named modules[MOEBIT_PART_COUNT] = {0}, both = {0};
    named *up = &modules[MOEBIT_PART_UP], *down = &modules[MOEBIT_PART_DOWN];
    bool gated = r->layer->first_part == MOEBIT_PART_GATE;
    MOEBIT_PROPAGATE(find_module(r, names->up, up, error));
    MOEBIT_PROPAGATE(find_module(r, names->down, down, error));
    if (gated && !exists(up))
        MOEBIT_PROPAGATE(find_module(r, names->gate_up, &both, error));
    bool fused = exists(&both) || (*both.name && count && !strchr(down->name, '*'));
    if (fused)
        *up = both;
    else if (gated)
        MOEBIT_PROPAGATE(find_module(r, names->gate, &modules[MOEBIT_PART_GATE], error));

    int64_t width = 0;
    if (!strchr(up->name, '*'))
        return read_parts(r, modules, fused, count, hidden, &width, experts, error);
    for (int32_t e = 0; e == 0 || e < count; e++) {
        for (int part = 0; e > 0 && part < MOEBIT_PART_COUNT; part++)
            if (*modules[part].name)
                MOEBIT_PROPAGATE(read_module(r, e, &modules[part], error));
        MOEBIT_PROPAGATE(read_parts(r, modules, fused, 0, hidden, &width, &experts[e], error));
    }
    return MOEBIT_OK;
}
