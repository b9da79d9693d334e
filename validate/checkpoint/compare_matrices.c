/* Each prepared matrix is brought back to the checkpoint's order and must have its bytes. If it has
 * not, other ways of preparing it are tried. */
#include "validate/checkpoint/compare.h"

#include <inttypes.h>
#include <stdio.h>

#define MAX_FAILED_SEARCHES 3 /* for each tensor, since one costs as much as a hundred matrices */
#define TRTLLM_BLOCK_BYTES 128

typedef enum twist {
    STRAIGHT,
    HALVES_EXCHANGED,
    NIBBLES_EXCHANGED,
    TRANSPOSED,
} twist;

/* How a matrix may have been prepared. */
typedef struct recipe {
    moebit_arrange_args order;
    moebit_scale_layout swizzle;
    twist twist;
    int32_t expert_shift;
} recipe;

/* One of the case's four stacks, and room for a matrix of it. */
typedef struct subject {
    moebit_comparison *c;
    moebit_gemm_parts parts;
    bool is_scale;
    char name[16];
    const moebit_tensor *stack;
    moebit_tensor data, scale;         /* from the checkpoint */
    moebit_tensor restored, spares[2]; /* from the case */
    moebit_status status;              /* not MOEBIT_OK once memory has run out */
} subject;

typedef struct difference {
    int64_t count, total;
    int64_t row, col; /* of the first, in the checkpoint's order */
    int64_t other_signs, in_padding;
} difference;

static moebit_status swizzle(const subject *s, moebit_scale_layout layout, bool inverse,
                             moebit_tensor *given, const moebit_tensor *room)
{
    moebit_swizzle_args args;
    moebit_swizzle_defaults(&args, sizeof args);
    args.scale_layout = layout;
    args.inverse = inverse;
    args.linear = s->restored;
    args.linear.data = inverse ? room->data : given->data;
    args.swizzled = inverse ? *given : moebit_swizzled_shape(layout, args.linear);
    args.swizzled.data = inverse ? given->data : room->data;
    if (!inverse && moebit_count_elements(given) < moebit_count_elements(&args.linear))
        return MOEBIT_INVALID;
    *given = inverse ? args.linear : args.swizzled;
    return moebit_swizzle(s->c->context, &args);
}

static moebit_status restore(const subject *s, int32_t slot, const recipe *r)
{
    moebit_tensor given = moebit_slot_of(s->c, s->stack, slot);
    moebit_arrange_args args = r->order;
    moebit_scale_layout implied = moebit_weight_scale_layout(args.layout);
    if (s->is_scale && s->restored.dtype == MOEBIT_DTYPE_F32) {
        moebit_tensor wide = moebit_tensor_1d(s->spares[0].data, MOEBIT_DTYPE_F32, given.shape[0]);
        MOEBIT_PROPAGATE(moebit_convert(s->c->context, given, wide, NULL));
        given = wide;
    } else if (s->is_scale && r->swizzle != implied) {
        MOEBIT_PROPAGATE(r->swizzle ? swizzle(s, r->swizzle, true, &given, &s->spares[0])
                                    : MOEBIT_OK);
        MOEBIT_PROPAGATE(implied ? swizzle(s, implied, false, &given, &s->spares[1]) : MOEBIT_OK);
    }
    *(s->is_scale ? &args.scale : &args.data) = s->restored;
    *(s->is_scale ? &args.arranged_scale : &args.arranged_data) = given;
    args.block_bytes = s->is_scale ? 0 : args.block_bytes;
    return moebit_arrange(s->c->context, &args);
}

/* Loads the expert's first rows, and gives the rows and columns of a band that they fill. */
static bool load(const subject *s, int64_t expert, int64_t most_rows, int64_t filled[2])
{
    const moebit_stored_layer *layer = &s->c->layer;
    moebit_format format = s->c->given->weights.format;
    for (int i = 0; i < s->parts.count; i++) {
        if (expert < 0 || expert >= layer->routed + layer->shared)
            return false;
        moebit_linear linear = layer->experts[expert].parts[s->parts.first + i];
        linear = moebit_linear_rows(linear, 0, linear.rows < most_rows ? linear.rows : most_rows);
        if (!moebit_linear_is(&linear, format))
            return false;
        moebit_tensor data = moebit_band_of(&s->data, 0, i, s->parts.count);
        moebit_tensor scale = moebit_band_of(&s->scale, 0, i, s->parts.count);
        moebit_linear_store(&linear, format, &data, &scale);
        moebit_tensor plain = moebit_tensor_2d(NULL, MOEBIT_DTYPE_F32, linear.rows, linear.cols);
        plain = s->is_scale ? moebit_weight_scale_shape(format, plain)
                            : moebit_data_shape(format, plain);
        memcpy(filled, plain.shape, 2 * sizeof *filled);
    }
    return true;
}

static uint64_t given_bits(const subject *s, twist how, int64_t row, int64_t col)
{
    int64_t rows = s->restored.shape[1], cols = s->restored.shape[2];
    row = how == HALVES_EXCHANGED ? (row + rows / 2) % rows : row;
    uint64_t bits =
        moebit_element_bits(&s->restored, how == TRANSPOSED ? col * rows + row : row * cols + col);
    return how == NIBBLES_EXCHANGED ? (bits << 4 | bits >> 4) & 0xFF : bits;
}

/* Padding must add nothing: its elements are zero, and its scales are numbers. Engines pad INT4
 * with zero bytes under zero scales. */
static bool is_harmless(const subject *s, uint64_t bits)
{
    moebit_dtype dtype = s->restored.dtype;
    moebit_format format = s->c->given->weights.format;
    if (!s->is_scale)
        return moebit_is_quantized(format) ? !bits || moebit_is_zero_byte(format, (uint8_t)bits)
                                           : !(bits & 0x7FFF);
    uint64_t nan = dtype == MOEBIT_DTYPE_F32       ? 0x7F800000
                   : dtype == MOEBIT_DTYPE_BF16    ? 0x7F80
                   : dtype == MOEBIT_DTYPE_F16     ? 0x7C00
                   : format == MOEBIT_FORMAT_NVFP4 ? 0x7F
                                                   : 0xFF;
    return (bits & nan) != nan;
}

/* Without `in_full`, it stops at the first difference and leaves the padding out. */
static difference differ(const subject *s, twist how, const int64_t filled[2], bool in_full)
{
    const moebit_tensor *expected = s->is_scale ? &s->scale : &s->data;
    int64_t rows = expected->shape[1], cols = expected->shape[2], band = rows / s->parts.count;
    size_t size = moebit_dtype_size(expected->dtype);
    difference d = {.total = filled[0] * filled[1] * s->parts.count};
    for (int64_t row = 0; row < rows && (in_full || !d.count); row++) {
        int64_t real = row % band < filled[0] ? filled[1] : 0;
        size_t start = (size_t)(row * cols) * size;
        bool same =
            how == STRAIGHT && !memcmp((char *)expected->data + start,
                                       (char *)s->restored.data + start, (size_t)real * size);
        for (int64_t col = same ? real : 0; col < (in_full ? cols : real); col++) {
            uint64_t bits = given_bits(s, how, row, col);
            uint64_t other =
                col < real ? bits ^ moebit_element_bits(expected, row * cols + col) : 0;
            d.in_padding += col >= real && !is_harmless(s, bits);
            d.other_signs += (other & 0x80) != 0;
            if (other && d.count++ == 0) {
                d.row = row;
                d.col = col;
            }
        }
    }
    return d;
}

/* Tries every twist, or failing that every expert, on a matrix that is restored already. */
static bool explains(const subject *s, int32_t expert, bool any_expert, recipe *r)
{
    int64_t filled[2] = {0};
    if (!any_expert) {
        if (!load(s, (int64_t)expert + r->expert_shift, MOEBIT_WHOLE, filled))
            return false;
        for (r->twist = STRAIGHT; r->twist <= TRANSPOSED; r->twist++)
            if ((r->twist != HALVES_EXCHANGED || s->parts.count == 2) &&
                differ(s, r->twist, filled, false).count == 0)
                return true;
        return false;
    }
    for (int32_t other = 0; other < s->c->layer.routed + s->c->layer.shared; other++) {
        r->expert_shift = other - expert;
        if (load(s, other, 1, filled) && differ(s, STRAIGHT, filled, false).count == 0 &&
            explains(s, expert, false, r))
            return true;
    }
    return false;
}

static bool try_recipe(subject *s, int32_t slot, bool any_expert, recipe *r)
{
    moebit_status status = restore(s, slot, r);
    s->status = status == MOEBIT_OUT_OF_MEMORY ? status : s->status;
    return status == MOEBIT_OK && explains(s, s->c->experts[slot], any_expert, r);
}

static bool search(subject *s, int32_t slot, const recipe *claimed, recipe *r)
{
    static const int32_t tiles[] = {128, 64, 0};
    *r = *claimed;
    if (try_recipe(s, slot, false, r) || try_recipe(s, slot, true, r))
        return true;
    int swizzles = s->restored.dtype == MOEBIT_DTYPE_U8 && s->is_scale ? 3 : 1;
    const char *const *layouts = moebit_choices("weight_layout");
    /* The claimed order comes first, since several are alike for w2. */
    for (int layout = -1; layout < 0 || layouts[layout]; layout++) {
        int variants = layout == MOEBIT_WEIGHT_LAYOUT_TRTLLM ? 6 : 1;
        for (int i = 0; i < variants * swizzles; i++) {
            *r = *claimed;
            r->swizzle = swizzles > 1 ? (moebit_scale_layout)(i % swizzles) : claimed->swizzle;
            if (layout >= 0) {
                r->order.layout = (moebit_weight_layout)layout;
                r->order.epilogue_tile_m = tiles[i / swizzles % 3];
                r->order.block_bytes = i / swizzles >= 3 ? TRTLLM_BLOCK_BYTES : 0;
            }
            if (try_recipe(s, slot, false, r))
                return true;
        }
    }
    return false;
}

static void report_recipe(const subject *s, int32_t expert, const recipe *claimed, const recipe *r)
{
    static const char *const twists[][2] = {{"", ""},
                                            {"L1", "gate and up are exchanged; "},
                                            {"L5", "the nibbles of each byte are exchanged; "},
                                            {"L4", "the matrix is transposed; "}};
    const moebit_arrange_args *order = &r->order;
    bool reordered = order->layout != claimed->order.layout ||
                     order->epilogue_tile_m != claimed->order.epilogue_tile_m ||
                     order->block_bytes != claimed->order.block_bytes;
    char source[48] = "", rows[96] = "", swizzled[64] = "", text[320];
    if (r->expert_shift)
        snprintf(source, sizeof source, "it holds expert %" PRId32 "; ", expert + r->expert_shift);
    if (reordered)
        snprintf(rows, sizeof rows,
                 order->layout == MOEBIT_WEIGHT_LAYOUT_TRTLLM
                     ? "its rows are in the order %s, epilogue_tile_m=%d, block_bytes=%d; "
                     : "its rows are in the order %s; ",
                 moebit_choice_name("weight_layout", (int)order->layout), order->epilogue_tile_m,
                 order->block_bytes);
    if (r->swizzle != claimed->swizzle)
        snprintf(swizzled, sizeof swizzled, "its scales are %s, not %s; ",
                 moebit_choice_name("scale_layout", (int)r->swizzle),
                 moebit_choice_name("scale_layout", (int)claimed->swizzle));
    int length =
        snprintf(text, sizeof text, "%s%s%s%s", source, twists[r->twist][1], rows, swizzled);
    const char *id = *source ? "D1" : *swizzled ? "L3" : reordered ? "L2" : twists[r->twist][0];
    moebit_defect_add(&s->c->defects, id, s->name, expert, "%.*s", length - 2, text);
}

static void report_difference(const subject *s, int32_t expert, difference d)
{
    /* New scales move most codes and no sign. */
    bool again = s->restored.dtype == MOEBIT_DTYPE_E4M3 && !d.other_signs && d.count > d.total / 4;
    moebit_defect_add(&s->c->defects, again ? "S9" : "", s->name, expert,
                      "%s%" PRId64 " of %" PRId64 " entries differ, the first at row %" PRId64
                      ", column %" PRId64 " in the checkpoint's order",
                      again ? "the weights were quantized again: " : "", d.count, d.total, d.row,
                      d.col);
}

static moebit_status compare_stack(subject *s, const recipe *claimed, moebit_error *error)
{
    recipe known = *claimed, tried;
    int failed_searches = 0;
    for (int32_t slot = 0; slot < s->c->slots && s->status == MOEBIT_OK; slot++) {
        int32_t expert = s->c->experts[slot];
        int64_t filled[2] = {0};
        if (!load(s, expert, MOEBIT_WHOLE, filled))
            continue;
        MOEBIT_PROPAGATE(moebit_context_status(s->c->context, restore(s, slot, claimed), error));
        difference d = differ(s, STRAIGHT, filled, true);
        tried = known;
        if (d.count == 0 && d.in_padding) {
            moebit_defect_add(&s->c->defects, "P1", s->name, expert,
                              "%" PRId64 " entries of the padding are %s", d.in_padding,
                              s->is_scale ? "NaN or infinite" : "not zero");
        } else if (d.count &&
                   (try_recipe(s, slot, false, &tried) ||
                    (failed_searches < MAX_FAILED_SEARCHES && search(s, slot, claimed, &tried)))) {
            known = tried;
            report_recipe(s, expert, claimed, &known);
        } else if (d.count) {
            failed_searches++;
            report_difference(s, expert, d);
        }
    }
    return s->status == MOEBIT_OK ? MOEBIT_OK : moebit_error_memory(error);
}

static moebit_status make_room(subject *s, moebit_tensor plain, moebit_error *error)
{
    moebit_format format = s->c->given->weights.format;
    s->data = moebit_data_shape(format, plain);
    s->scale = moebit_weight_scale_shape(format, plain);
    s->restored = s->is_scale ? s->scale : s->data;
    s->spares[0] = s->spares[1] = moebit_swizzled_shape(MOEBIT_SCALE_LAYOUT_128X4, s->scale);
    int64_t count = moebit_count_elements(s->stack) / s->c->slots;
    if (s->is_scale &&
        (!moebit_present(s->stack) || moebit_count_elements(s->stack) % s->c->slots ||
         count < moebit_count_elements(&s->scale) || count > moebit_count_elements(&s->spares[0])))
        return moebit_error_set(error, MOEBIT_INVALID, "%s is missing or has the wrong size",
                                s->name);
    moebit_tensor *const buffers[] = {&s->data, &s->scale, &s->restored, s->spares, s->spares + 1};
    for (size_t i = 0; i < sizeof buffers / sizeof(moebit_tensor *); i++)
        if (moebit_present(buffers[i]))
            MOEBIT_PROPAGATE(
                moebit_file_add(s->c->buffers, (char[]){(char)('0' + i), 0}, buffers[i], error));
    return MOEBIT_OK;
}

moebit_status moebit_compare_matrices(moebit_comparison *c, int gemm, moebit_error *error)
{
    const moebit_weights_args *w = &c->given->weights;
    const moebit_tensor *stacks[][2] = {{&w->w13, &w->w13_scale}, {&w->w2, &w->w2_scale}};
    moebit_tensor plain = moebit_tensor_3d(NULL, MOEBIT_DTYPE_F32, 1, stacks[gemm][0]->shape[1],
                                           gemm ? c->intermediate : c->hidden);
    recipe claimed = {.order = moebit_claimed_layout(c, gemm)};
    claimed.swizzle = moebit_weight_scale_layout(claimed.order.layout);
    claimed.swizzle = claimed.swizzle ? claimed.swizzle : c->given->scale_layout;
    int count = moebit_weight_scale_shape(w->format, plain).dtype ? 2 : 1;
    for (int i = 0; i < count; i++) {
        subject s = {c, moebit_parts_of_gemm(&c->layer, gemm), i == 1, .stack = stacks[gemm][i]};
        snprintf(s.name, sizeof s.name, "%s%s", s.parts.name, i ? "_scale" : "");
        MOEBIT_PROPAGATE(make_room(&s, plain, error));
        MOEBIT_PROPAGATE(compare_stack(&s, &claimed, error));
    }
    return MOEBIT_OK;
}
