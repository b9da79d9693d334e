/* From the types and shapes of a module's tensors to its format and grids. */
#include "io/checkpoint/module.h"

#include "common/numerics/bits.h"
#include "io/checkpoint/scheme.h"
#include "io/safetensors.h"

#include <inttypes.h>

#define NVFP4_BLOCK 16
#define MX_BLOCK 32

typedef struct form {
    const moebit_checkpoint *checkpoint;
    const moebit_module *module;
    int64_t experts; /* 0 unless it is a stack */
    bool inputs_first;
    moebit_linear *linear;
} form;

/* One matrix's share of a tensor. */
typedef struct share {
    int64_t count;
    int64_t expert_step; /* 0 if all experts have the same */
    int axes;
    const int64_t *shape;
} share;

static bool is_float(const moebit_entry *entry)
{
    return entry->dtype == MOEBIT_DTYPE_F32 || entry->dtype == MOEBIT_DTYPE_BF16 ||
           entry->dtype == MOEBIT_DTYPE_F16;
}

static bool is_byte(const moebit_entry *entry)
{
    return (entry->dtype == MOEBIT_DTYPE_U8 || entry->dtype == MOEBIT_DTYPE_E4M3) &&
           strcmp(entry->type, "F4") != 0;
}

static moebit_status misfit(const form *f, const moebit_entry *entry, moebit_error *error)
{
    char shape[MOEBIT_SHAPE_TEXT_SIZE];
    return moebit_error_set(
        error, MOEBIT_INVALID,
        "%s is %s %s, which does not fit weights of %" PRId64 " outputs and %" PRId64 " inputs",
        entry->name, entry->type, moebit_shape_text(entry->rank, entry->shape, shape),
        f->linear->rows, f->linear->cols);
}

/* Has no entries if the tensor is of no use. */
static share share_of(const form *f, const moebit_entry *entry)
{
    if (!is_float(entry) && !is_byte(entry))
        return (share){0};
    int64_t count = (int64_t)(entry->bytes / moebit_dtype_size(entry->dtype));
    if (f->experts == 0 || count == 1)
        return (share){count, 0, entry->rank, entry->shape};
    if (entry->rank == 0 || entry->shape[0] != f->experts)
        return (share){0};
    return (share){count / f->experts, count / f->experts, entry->rank - 1, entry->shape + 1};
}

/* Lays out entries that are stored row by row, or transposed with the weight. */
static moebit_grid grid_of(const form *f, const moebit_entry *entry, int64_t expert_step,
                           int64_t block_rows, int64_t block_cols)
{
    int64_t rows = (f->linear->rows - 1) / block_rows + 1;
    int64_t cols = (f->linear->cols - 1) / block_cols + 1;
    return (moebit_grid){.entry = entry,
                         .dtype = entry->dtype,
                         .block_rows = block_rows,
                         .row_step = f->inputs_first ? 1 : cols,
                         .block_cols = block_cols,
                         .col_step = f->inputs_first ? rows : 1,
                         .expert_step = expert_step};
}

/* One number for the matrix, or in a stack one each for gate and up. */
static moebit_status place_scalar(const form *f, moebit_role role, const moebit_entry *entry,
                                  moebit_error *error)
{
    if (!entry)
        return MOEBIT_OK;
    share s = share_of(f, entry);
    if (!is_float(entry) || !(s.count == 1 || (s.count == 2 && f->experts)))
        return misfit(f, entry, error);
    f->linear->grids[role] = grid_of(f, entry, s.expert_step, MOEBIT_WHOLE, MOEBIT_WHOLE);
    f->linear->grids[role].up_step = s.count - 1;
    return MOEBIT_OK;
}

/* The scales down and across the matrix; 0 if they have no two such axes. */
static void count_blocks(const form *f, share s, int64_t blocks[2])
{
    /* ModelOpt keeps the axes within a block, at extent 1. */
    bool spaced = s.axes == 4 && s.shape[1] == 1 && s.shape[3] == 1;
    blocks[f->inputs_first] = s.axes == 2 || spaced ? s.shape[0] : 0;
    blocks[!f->inputs_first] = s.axes == 2 ? s.shape[1] : spaced ? s.shape[2] : 0;
}

static bool place_blocks(const form *f, share s, int64_t block_rows, int64_t block_cols)
{
    int64_t blocks[2];
    count_blocks(f, s, blocks);
    if (block_rows < 1 || block_cols < 1 ||
        blocks[0] != moebit_ceil_div(f->linear->rows, block_rows) ||
        blocks[1] != moebit_ceil_div(f->linear->cols, block_cols))
        return false;
    f->linear->grids[MOEBIT_ROLE_SCALE] =
        grid_of(f, f->module->tensors[MOEBIT_ROLE_SCALE], s.expert_step, block_rows, block_cols);
    return true;
}

static moebit_status place_fp4_scale(const form *f, moebit_error *error)
{
    const moebit_entry *scale = f->module->tensors[MOEBIT_ROLE_SCALE];
    moebit_grid *grid = &f->linear->grids[MOEBIT_ROLE_SCALE];
    if (scale && !is_byte(scale))
        return moebit_error_set(error, MOEBIT_UNSUPPORTED,
                                "%s has the type %s; 4-bit weights with such scales are of a "
                                "quantization scheme that is not supported",
                                scale->name, scale->type);
    if (scale && !place_blocks(f, share_of(f, scale), 1, MX_BLOCK) &&
        !place_blocks(f, share_of(f, scale), 1, NVFP4_BLOCK))
        return misfit(f, scale, error);
    /* The type of scale bytes says little, since E8M0 often travels as E4M3. */
    bool nvfp4 = f->module->tensors[MOEBIT_ROLE_GLOBAL_SCALE] || grid->block_cols == NVFP4_BLOCK;
    f->linear->format = nvfp4 ? MOEBIT_FORMAT_NVFP4 : MOEBIT_FORMAT_MXFP4;
    grid->dtype = nvfp4 ? MOEBIT_DTYPE_E4M3 : MOEBIT_DTYPE_U8;
    return place_scalar(f, MOEBIT_ROLE_GLOBAL_SCALE, f->module->tensors[MOEBIT_ROLE_GLOBAL_SCALE],
                        error);
}

/* The format's group is the widest that the stored one is made of; scales are repeated for it. */
static moebit_status place_int4_scale(const form *f, moebit_error *error)
{
    const moebit_entry *scale = f->module->tensors[MOEBIT_ROLE_SCALE];
    f->linear->format = MOEBIT_FORMAT_INT4;
    if (f->module->tensors[MOEBIT_ROLE_GLOBAL_SCALE])
        return misfit(f, f->module->tensors[MOEBIT_ROLE_GLOBAL_SCALE], error);
    if (!scale)
        return MOEBIT_OK;
    share s = share_of(f, scale);
    int64_t groups = s.count / f->linear->rows;
    int64_t group = groups ? f->linear->cols / groups : 0;
    if (!is_float(scale) || group * groups != f->linear->cols || !place_blocks(f, s, 1, group))
        return misfit(f, scale, error);
    if (scale->dtype == MOEBIT_DTYPE_F32 || group % moebit_format_block(MOEBIT_FORMAT_INT4))
        return moebit_error_set(error, MOEBIT_UNSUPPORTED,
                                "%s has an %s scale for each %" PRId64
                                " weights; INT4 is supported "
                                "with BF16 or F16 scales for multiples of 32",
                                scale->name, scale->type, group);
    bool wide = group % moebit_format_block(MOEBIT_FORMAT_INT4_G128) == 0;
    if (scale->dtype == MOEBIT_DTYPE_F16)
        f->linear->format = wide ? MOEBIT_FORMAT_INT4_G128_FP16 : MOEBIT_FORMAT_INT4_FP16;
    else if (wide)
        f->linear->format = MOEBIT_FORMAT_INT4_G128;
    return MOEBIT_OK;
}

/* Words of 8-bit integers look like those of twice as many INT4 weights, but for this shape. */
static moebit_status check_unpacked_shape(const form *f, moebit_error *error)
{
    const moebit_entry *shape = f->module->unpacked_shape;
    if (!shape)
        return MOEBIT_OK;
    size_t size = moebit_dtype_size(shape->dtype);
    if ((shape->dtype != MOEBIT_DTYPE_I32 && shape->dtype != MOEBIT_DTYPE_I64) || !shape->bytes)
        return misfit(f, shape, error);
    int64_t inputs = 0;
    memcpy(&inputs, (const char *)shape->data + shape->bytes - size, size);
    return inputs == f->linear->cols
               ? MOEBIT_OK
               : moebit_error_set(error, MOEBIT_UNSUPPORTED,
                                  "%s says %" PRId64 " inputs, but its weight has %" PRId64
                                  " of 4 bits; other packings are not supported",
                                  shape->name, inputs, f->linear->cols);
}

/* Blocks of the usual size, or else of one that divides the matrix. */
static bool place_unstated_blocks(const form *f, share s)
{
    int64_t blocks[2], rows = f->linear->rows, cols = f->linear->cols;
    count_blocks(f, s, blocks);
    return place_blocks(f, s, MOEBIT_FP8_BLOCK_EXTENT, MOEBIT_FP8_BLOCK_EXTENT) ||
           (blocks[0] && blocks[1] && rows % blocks[0] == 0 && cols % blocks[1] == 0 &&
            place_blocks(f, s, rows / blocks[0], cols / blocks[1]));
}

static moebit_status place_fp8_scale(const form *f, moebit_error *error)
{
    const moebit_entry *scale = f->module->tensors[MOEBIT_ROLE_SCALE];
    moebit_linear *linear = f->linear;
    linear->format = MOEBIT_FORMAT_FP8_TENSOR;
    if (!scale)
        return MOEBIT_OK;
    share s = share_of(f, scale);
    int64_t block[2] = {0};
    bool stated = moebit_scheme_block(f->checkpoint, block);
    if (is_byte(scale) && place_blocks(f, s, 1, MX_BLOCK)) {
        linear->format = MOEBIT_FORMAT_MXFP8;
        linear->grids[MOEBIT_ROLE_SCALE].dtype = MOEBIT_DTYPE_U8;
        return MOEBIT_OK;
    }
    if (stated && place_blocks(f, s, block[0], block[1])) {
        linear->format = MOEBIT_FORMAT_FP8_BLOCK;
        return MOEBIT_OK;
    }
    if (s.axes < 2 && (s.count == 1 || (s.count == 2 && f->experts)))
        return place_scalar(f, MOEBIT_ROLE_GLOBAL_SCALE, scale, error);
    if (s.count == linear->rows && (s.axes == 1 || place_blocks(f, s, 1, linear->cols))) {
        linear->format = MOEBIT_FORMAT_FP8_TOKEN;
        linear->grids[MOEBIT_ROLE_SCALE] = grid_of(f, scale, s.expert_step, 1, MOEBIT_WHOLE);
        return MOEBIT_OK;
    }
    if (!stated && place_unstated_blocks(f, s)) {
        linear->format = MOEBIT_FORMAT_FP8_BLOCK;
        return MOEBIT_OK;
    }
    return s.count == 1 && !stated ? place_scalar(f, MOEBIT_ROLE_GLOBAL_SCALE, scale, error)
                                   : misfit(f, scale, error);
}

static moebit_status place_scales(const form *f, moebit_error *error)
{
    const moebit_entry *const *tensors = f->module->tensors;
    const moebit_entry *weight = tensors[MOEBIT_ROLE_WEIGHT];
    if (moebit_module_has_nibbles(f->module)) {
        f->linear->grids[MOEBIT_ROLE_WEIGHT].dtype = MOEBIT_DTYPE_U8;
        return (weight->dtype == MOEBIT_DTYPE_I32 ? place_int4_scale : place_fp4_scale)(f, error);
    }
    if (weight->dtype == MOEBIT_DTYPE_E4M3)
        return tensors[MOEBIT_ROLE_GLOBAL_SCALE]
                   ? misfit(f, tensors[MOEBIT_ROLE_GLOBAL_SCALE], error)
                   : place_fp8_scale(f, error);
    for (int role = MOEBIT_ROLE_SCALE; role <= MOEBIT_ROLE_INPUT_SCALE; role++)
        if (tensors[role])
            return moebit_error_set(
                error, MOEBIT_UNSUPPORTED,
                "%s is %s, yet has the scale %s; a model that was quantized but "
                "not compressed is not supported",
                weight->name, weight->type, tensors[role]->name);
    f->linear->format = moebit_float_format(weight->dtype);
    return MOEBIT_OK;
}

static moebit_status place_bias(const form *f, const moebit_entry *bias, moebit_error *error)
{
    if (!bias)
        return MOEBIT_OK;
    share s = share_of(f, bias);
    if (!is_float(bias) || s.count != f->linear->rows)
        return misfit(f, bias, error);
    f->linear->grids[MOEBIT_ROLE_BIAS] = grid_of(f, bias, s.expert_step, 1, MOEBIT_WHOLE);
    return MOEBIT_OK;
}

moebit_status moebit_module_linear(const moebit_checkpoint *checkpoint, const moebit_module *module,
                                   bool inputs_first, moebit_linear *linear, moebit_error *error)
{
    moebit_extents stored;
    MOEBIT_PROPAGATE(moebit_module_extents(module, &stored, error));
    *linear = (moebit_linear){.row_every = 1,
                              .rows = inputs_first ? stored.cols : stored.rows,
                              .cols = (inputs_first ? stored.rows : stored.cols) * stored.packing,
                              .encodes = module->encodes,
                              .input_encodes = module->input_encodes};
    const form f = {checkpoint, module, stored.experts, inputs_first, linear};
    linear->grids[MOEBIT_ROLE_WEIGHT] = grid_of(&f, module->tensors[MOEBIT_ROLE_WEIGHT],
                                                stored.rows * stored.cols, 1, stored.packing);
    MOEBIT_PROPAGATE(check_unpacked_shape(&f, error));
    MOEBIT_PROPAGATE(place_scales(&f, error));
    MOEBIT_PROPAGATE(
        place_scalar(&f, MOEBIT_ROLE_INPUT_SCALE, module->tensors[MOEBIT_ROLE_INPUT_SCALE], error));
    return place_bias(&f, module->tensors[MOEBIT_ROLE_BIAS], error);
}

const char *moebit_linear_lacks(const moebit_linear *linear)
{
    bool global = moebit_linear_has(linear, MOEBIT_ROLE_GLOBAL_SCALE);
    if (linear->format == MOEBIT_FORMAT_FP8_TENSOR)
        return global ? NULL : "weight_scale";
    if (moebit_is_quantized(linear->format) && !moebit_linear_has(linear, MOEBIT_ROLE_SCALE))
        return "weight_scale";
    if (linear->format != MOEBIT_FORMAT_NVFP4 || global)
        return NULL;
    return moebit_ends_with(linear->grids[MOEBIT_ROLE_WEIGHT].entry->name, "_packed")
               ? "weight_global_scale"
               : "weight_scale_2";
}
