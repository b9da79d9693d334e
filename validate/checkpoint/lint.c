/* Scales that no kernel can use, or that many kernels get wrong. Modules are found by their
 * tensors' names alone, so any model will do. */
#include "io/c_environment.h"
#include "io/checkpoint/module.h"
#include "io/checkpoint/scheme.h"
#include "validate/checkpoint/defects.h"
#include "validate/checkpoint/import.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define EXPERTS "experts."

typedef struct linter {
    moebit_checkpoint *checkpoint;
    moebit_defect_list defects;
    /* The block of experts that was last looked at, and what its input scales are like. */
    char block[MOEBIT_NAME_SIZE];
    bool has_input_scales, is_calibrated;
} linter;

typedef enum flaw {
    NOT_FINITE,
    ZERO,
    NEGATIVE,
    SOUND,
} flaw;

static const struct {
    const char *id, *words;
} flaws[] = {
    {"nan_scale", "NaN or infinite"}, {"zero_scale", "zero"}, {"negative_scale", "negative"}};

static flaw flaw_of(float scale)
{
    return !isfinite(scale) ? NOT_FINITE : scale == 0 ? ZERO : scale < 0 ? NEGATIVE : SOUND;
}

static bool holds_only_zeros(const moebit_linear *linear, int64_t first_row, int64_t first_col)
{
    const moebit_grid *scale = &linear->grids[MOEBIT_ROLE_SCALE];
    int64_t packing = linear->grids[MOEBIT_ROLE_WEIGHT].block_cols;
    for (int64_t row = first_row; row < linear->rows && row - first_row < scale->block_rows; row++)
        for (int64_t col = first_col; col < linear->cols && col - first_col < scale->block_cols;
             col += packing)
            if (!moebit_is_zero_byte(linear->format,
                                     *moebit_linear_entry(linear, MOEBIT_ROLE_WEIGHT, row, col)))
                return false;
    return true;
}

/* E8M0 has no zero; its byte 0 is what a buffer that was never written holds. */
static flaw flaw_of_byte(moebit_dtype dtype, uint8_t byte)
{
    if (dtype == MOEBIT_DTYPE_U8)
        return byte == 0xFF ? NOT_FINITE : byte == 0 ? ZERO : SOUND;
    return (byte & 0x7F) == 0x7F ? NOT_FINITE
           : (byte & 0x7F) == 0  ? ZERO
           : byte > 0x7F         ? NEGATIVE
                                 : SOUND;
}

/* Quantizers give a block of zeros the scale zero, which does no harm. */
static void lint_blocks(linter *l, const moebit_linear *linear, int32_t expert)
{
    const moebit_grid *grid = &linear->grids[MOEBIT_ROLE_SCALE];
    int64_t rows = (linear->rows - 1) / grid->block_rows + 1;
    int64_t cols = (linear->cols - 1) / grid->block_cols + 1;
    int64_t counts[SOUND] = {0}, firsts[SOUND][2] = {0};
    bool bytes = moebit_dtype_size(grid->dtype) == 1;
    for (int64_t i = 0; i < rows; i++) {
        int64_t row = i * grid->block_rows;
        const uint8_t *start = moebit_linear_entry(linear, MOEBIT_ROLE_SCALE, row, 0);
        for (int64_t j = 0; j < cols; j++) {
            int64_t col = j * grid->block_cols;
            flaw found = bytes ? flaw_of_byte(grid->dtype, start[j * grid->col_step])
                               : flaw_of(moebit_linear_value(linear, MOEBIT_ROLE_SCALE, row, col));
            if (found == SOUND || (found == ZERO && holds_only_zeros(linear, row, col)))
                continue;
            if (counts[found]++ == 0) {
                firsts[found][0] = row;
                firsts[found][1] = col;
            }
        }
    }
    for (int found = 0; found < SOUND; found++)
        if (counts[found])
            moebit_defect_add(&l->defects, flaws[found].id, grid->entry->name, expert,
                              "%" PRId64 " of %" PRId64
                              " scales are %s, the first at output %" PRId64 ", input %" PRId64,
                              counts[found], rows * cols, flaws[found].words, firsts[found][0],
                              firsts[found][1]);
}

/* Unusable scales are reported on their own. */
static void lint_pair(linter *l, const moebit_linear *gate, const moebit_linear *up,
                      moebit_role role, int32_t expert)
{
    if (!moebit_linear_has(gate, role) || !moebit_linear_has(up, role))
        return;
    float a = moebit_linear_value(gate, role, 0, 0), b = moebit_linear_value(up, role, 0, 0);
    if (a != b && flaw_of(a) == SOUND && flaw_of(b) == SOUND)
        moebit_defect_add(&l->defects, "unequal_scales", up->grids[role].entry->name, expert,
                          "up has %.9g and gate %.9g, a ratio of %.3g; many kernels take one scale "
                          "for both",
                          b, a, b / a);
}

static void lint_scalar(linter *l, const moebit_linear *linear, moebit_role role, int32_t expert)
{
    const moebit_grid *grid = &linear->grids[role];
    const moebit_linear halves[] = {moebit_linear_half(*linear, 0, false),
                                    moebit_linear_half(*linear, 1, false)};
    for (int half = 0; half <= grid->up_step; half++) {
        float scale = moebit_linear_value(&halves[half], role, 0, 0);
        if (flaw_of(scale) != SOUND)
            moebit_defect_add(&l->defects, flaws[flaw_of(scale)].id, grid->entry->name, expert,
                              "the scale is %g", scale);
        else if (role == MOEBIT_ROLE_INPUT_SCALE && linear->input_encodes && scale == 1 &&
                 l->is_calibrated)
            moebit_defect_add(&l->defects, "uncalibrated_scale", grid->entry->name, expert,
                              "the scale is 1, as written for an expert that calibration missed");
    }
    lint_pair(l, &halves[0], &halves[1], role, expert);
}

/* The number after "experts.", or -1. */
static int32_t expert_in(const char *path)
{
    const char *at = strstr(path, EXPERTS);
    char *end = NULL;
    long number = at ? strtol(at + strlen(EXPERTS), &end, 10) : -1;
    return at && *end == '.' && number >= 0 && number <= INT32_MAX ? (int32_t)number : -1;
}

/* Whether a module should have an input scale shows in its fellow experts. */
static moebit_status survey_block(linter *l, const char *path, moebit_error *error)
{
    char block[MOEBIT_NAME_SIZE] = "";
    if (expert_in(path) >= 0)
        snprintf(block, sizeof block, "%.*s" EXPERTS, (int)(strstr(path, EXPERTS) - path), path);
    if (strcmp(block, l->block) == 0)
        return MOEBIT_OK;
    memcpy(l->block, block, sizeof block);
    l->has_input_scales = l->is_calibrated = false;
    moebit_name_range range = moebit_checkpoint_names(l->checkpoint, block);
    for (; *block && range.begin < range.end; range.begin++) {
        const moebit_entry *entry = NULL;
        if (moebit_ends_with(*range.begin, ".input_global_scale"))
            MOEBIT_PROPAGATE(moebit_checkpoint_take(l->checkpoint, *range.begin, &entry, error));
        l->has_input_scales |= entry || moebit_ends_with(*range.begin, ".input_scale");
        if (entry && entry->bytes == sizeof(float)) {
            float scale = 0;
            memcpy(&scale, entry->data, sizeof scale);
            l->is_calibrated |= scale != 1;
        }
    }
    return MOEBIT_OK;
}

static moebit_status lint_presence(linter *l, const char *path, const moebit_linear *linear,
                                   moebit_error *error)
{
    const char *lacking = moebit_linear_lacks(linear);
    moebit_input_scheme input = {0};
    if (!lacking)
        MOEBIT_PROPAGATE(
            moebit_scheme_of_module(l->checkpoint, path, linear->format, &input, error));
    bool fixed = input.format ? moebit_has_input_scales(input.format, false) : l->has_input_scales;
    if (!lacking && fixed && !moebit_linear_has(linear, MOEBIT_ROLE_INPUT_SCALE))
        lacking = linear->encodes ? "input_global_scale" : "input_scale";
    const moebit_entry *weight = linear->grids[MOEBIT_ROLE_WEIGHT].entry;
    if (lacking)
        moebit_defect_add(&l->defects, "missing_scale", weight->name, expert_in(path),
                          "the weights are %s, but there is no %s", weight->type, lacking);
    return MOEBIT_OK;
}

/* Scales for blocks or rows keep the weight's count of outputs on the axis that has them. */
static bool has_inputs_first(const moebit_module *module, const moebit_extents *stored)
{
    const moebit_entry *scale = module->tensors[MOEBIT_ROLE_SCALE];
    return stored->experts && !module->in_blocks && scale && scale->rank >= 2 &&
           scale->shape[scale->rank - 1] == stored->cols &&
           (scale->rank == 2 || scale->shape[1] != stored->rows);
}

/* `linear` has no rows unless the module is quantized in a form that moebit knows. */
static moebit_status read_quantized(linter *l, const char *path, moebit_linear *linear,
                                    moebit_extents *stored, moebit_error *error)
{
    moebit_module module;
    *linear = (moebit_linear){0};
    MOEBIT_PROPAGATE(moebit_module_read(l->checkpoint, path, &module, error));
    const moebit_entry *weight = module.tensors[MOEBIT_ROLE_WEIGHT];
    if (!weight || (!moebit_module_has_nibbles(&module) && weight->dtype != MOEBIT_DTYPE_E4M3 &&
                    !(module.tensors[MOEBIT_ROLE_SCALE] && strstr(path, EXPERTS))))
        return MOEBIT_OK;
    MOEBIT_PROPAGATE(moebit_module_extents(&module, stored, error));
    module.tensors[MOEBIT_ROLE_BIAS] = NULL; /* with one scale, the orientation stays unknown */
    return moebit_module_linear(l->checkpoint, &module, has_inputs_first(&module, stored), linear,
                                error);
}

static moebit_status lint_against_gate(linter *l, const char *path, const moebit_linear *up,
                                       moebit_error *error)
{
    static const char *const pairs[][2] = {{".gate_proj", ".up_proj"}, {".w1", ".w3"}};
    for (size_t i = 0; i < sizeof pairs / sizeof *pairs; i++) {
        if (!moebit_ends_with(path, pairs[i][1]))
            continue;
        char name[MOEBIT_NAME_SIZE];
        snprintf(name, sizeof name, "%.*s%s", (int)(strlen(path) - strlen(pairs[i][1])), path,
                 pairs[i][0]);
        moebit_linear gate;
        moebit_extents stored;
        MOEBIT_PROPAGATE(read_quantized(l, name, &gate, &stored, error));
        lint_pair(l, &gate, up, MOEBIT_ROLE_GLOBAL_SCALE, expert_in(path));
        lint_pair(l, &gate, up, MOEBIT_ROLE_INPUT_SCALE, expert_in(path));
    }
    return MOEBIT_OK;
}

static moebit_status lint_module(linter *l, const char *path, moebit_error *error)
{
    moebit_linear stack;
    moebit_extents stored;
    MOEBIT_PROPAGATE(read_quantized(l, path, &stack, &stored, error));
    if (!stack.rows)
        return MOEBIT_OK;
    MOEBIT_PROPAGATE(survey_block(l, path, error));
    MOEBIT_PROPAGATE(lint_presence(l, path, &stack, error));
    l->defects.all.examined++;
    for (int32_t e = 0; e == 0 || e < stored.experts; e++) {
        moebit_linear linear = moebit_linear_of_expert(stack, e);
        if (moebit_linear_has(&linear, MOEBIT_ROLE_SCALE))
            lint_blocks(l, &linear, stored.experts ? e : expert_in(path));
        for (moebit_role role = MOEBIT_ROLE_GLOBAL_SCALE; role <= MOEBIT_ROLE_INPUT_SCALE; role++) {
            bool each = linear.grids[role].expert_step != 0;
            if (moebit_linear_has(&linear, role) && (each || e == 0))
                lint_scalar(l, &linear, role, each ? e : expert_in(path));
        }
    }
    return lint_against_gate(l, path, &stack, error);
}

static moebit_status lint_all(linter *l, const moebit_checkpoint_options *options,
                              moebit_error *error)
{
    MOEBIT_PROPAGATE(moebit_scheme_check(l->checkpoint, error));
    if (options->layer < 0)
        MOEBIT_PROPAGATE(moebit_checkpoint_expect_whole(l->checkpoint, error));
    bool any = false;
    moebit_name_range range = moebit_checkpoint_names(l->checkpoint, "");
    for (char path[MOEBIT_NAME_SIZE]; range.begin < range.end; range.begin++) {
        if (!moebit_name_is_in_layer(*range.begin, options->layer, options->prefix))
            continue;
        any = true;
        moebit_status status =
            moebit_module_path(*range.begin, path) ? lint_module(l, path, error) : MOEBIT_OK;
        /* A mixed checkpoint may have other schemes outside its experts. */
        if (status != MOEBIT_UNSUPPORTED || strstr(path, EXPERTS))
            MOEBIT_PROPAGATE(status);
    }
    return any ? MOEBIT_OK
               : moebit_error_set(error, MOEBIT_INVALID, "no tensor has that layer and prefix");
}

/* Layer 2 comes before layer 10. */
static int compare_defects(const void *left, const void *right)
{
    const moebit_defect *a = *(const moebit_defect *const *)left;
    const moebit_defect *b = *(const moebit_defect *const *)right;
    int order = strverscmp(a->tensor, b->tensor);
    order = order ? order : (a->expert > b->expert) - (a->expert < b->expert);
    order = order ? order : strcmp(a->id, b->id);
    return order ? order : strcmp(a->detail, b->detail);
}

moebit_status moebit_checkpoint_lint(moebit_checkpoint *checkpoint,
                                     const moebit_checkpoint_options *options,
                                     moebit_defects **defects, moebit_error *error)
{
    moebit_checkpoint_options wanted;
    *defects = NULL;
    MOEBIT_PROPAGATE(moebit_checkpoint_adopt(options, &wanted, error));
    linter l = {.checkpoint = checkpoint};
    moebit_checkpoint_rewind(checkpoint);
    moebit_c_environment saved = moebit_c_environment_enter();
    moebit_status status = lint_all(&l, &wanted, error);
    moebit_c_environment_leave(&saved);
    if (l.defects.all.count > 1)
        qsort((void *)l.defects.all.items, (size_t)l.defects.all.count, sizeof(moebit_defect *),
              compare_defects);
    return moebit_defects_finish(&l.defects, status, defects, error);
}
