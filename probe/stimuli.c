/* Recipes ask for terms of given exponents, and a format gives the nearest that it can. */
#include "probe/stimuli.h"

#include "common/jobs/operand.h"
#include "validate/generate/matrix.h"

#define MOST_BLOCKS 6
#define WIDEST_GAP 44    /* between two terms: more than any grid that is fitted */
#define ACCUMULATOR (-1) /* in place of a k */

typedef struct range {
    int low, high;
} range;

typedef struct factors {
    float a, b;
    int exponent; /* of their product */
} factors;

typedef struct row_writer {
    moebit_matrix a, b;
    float *c;
    moebit_random random;
    range a_elements, b_elements, scales; /* exponents */
    int depth;
    int block; /* the depth, without scales */

    int64_t row;
    bool rough; /* values have random fractions */
    bool scale_chosen[MOST_BLOCKS];
    int scale_exponent[MOST_BLOCKS]; /* of the two scales' product */
} row_writer;

static range element_range(moebit_format format)
{
    switch (moebit_element_of(format)) {
    case MOEBIT_ELEMENT_BF16:
        return (range){-133, 127};
    case MOEBIT_ELEMENT_F16:
        return (range){-24, 15};
    case MOEBIT_ELEMENT_E5M2:
        return (range){-16, 15};
    case MOEBIT_ELEMENT_E4M3:
        return (range){-9, 8};
    case MOEBIT_ELEMENT_E2M1:
        return (range){-1, 2};
    case MOEBIT_ELEMENT_F32: /* no instruction takes these */
    case MOEBIT_ELEMENT_INT4:
    case MOEBIT_ELEMENT_NONE:
        break;
    }
    return (range){0, 0};
}

static range scale_range(moebit_format format)
{
    if (format == MOEBIT_FORMAT_NVFP4)
        return element_range(MOEBIT_FORMAT_E4M3);
    return moebit_is_mx(format) ? (range){-127, 127} : (range){0, 0};
}

static int draw(row_writer *writer, int low, int high)
{
    return (int)moebit_random_between(&writer->random, low, high);
}

static bool one_in(row_writer *writer, int count)
{
    return moebit_random_one_in(&writer->random, count);
}

static float draw_sign(row_writer *writer)
{
    return one_in(writer, 2) ? -1.0f : 1.0f;
}

static int clamp(int value, int low, int high)
{
    return (int)moebit_most(low, moebit_least(value, high));
}

static float draw_magnitude(row_writer *writer, int exponent)
{
    float fraction = writer->rough ? (float)draw(writer, 0, 0x7fffff) * 0x1p-23f : 0;
    return (1 + fraction) * moebit_pow2(clamp(exponent, -149, 127));
}

/* Their exponents add up to `exponent`, or as nearly as they can. */
static factors draw_factors(row_writer *writer, int exponent, range a, range b)
{
    factors drawn = {.exponent = clamp(exponent, a.low + b.low, a.high + b.high)};
    int first = draw(writer, clamp(drawn.exponent - b.high, a.low, a.high),
                     clamp(drawn.exponent - b.low, a.low, a.high));
    drawn.a = draw_magnitude(writer, first);
    drawn.b = draw_magnitude(writer, drawn.exponent - first);
    return drawn;
}

static void put_scales(row_writer *writer, int k, int exponent)
{
    factors scales = draw_factors(writer, exponent, writer->scales, writer->scales);
    float shrink = writer->rough && moebit_is_mx(writer->a.format) ? 0.5f : 1; /* E8M0 rounds up */
    moebit_matrix_put_scale(&writer->a, writer->row, k, scales.a * shrink);
    moebit_matrix_put_scale(&writer->b, writer->row, k, scales.b * shrink);
    writer->scale_exponent[k / writer->block] = scales.exponent;
}

/* A block's first product chooses its scales so that its elements are large, which leaves the most
 * room for smaller ones. */
static factors draw_elements(row_writer *writer, int k, int exponent)
{
    int block = k / writer->block;
    if (!writer->scale_chosen[block]) {
        int elements = writer->a_elements.high + writer->b_elements.high - draw(writer, 0, 3);
        put_scales(writer, k, exponent - elements);
        writer->scale_chosen[block] = true;
    }
    return draw_factors(writer, exponent - writer->scale_exponent[block], writer->a_elements,
                        writer->b_elements);
}

static void put_elements(row_writer *writer, int k, factors elements, float sign)
{
    moebit_matrix_put(&writer->a, writer->row, k, sign * elements.a);
    moebit_matrix_put(&writer->b, writer->row, k, elements.b);
}

static void add_term(row_writer *writer, int k, int exponent, float sign)
{
    if (k == ACCUMULATOR)
        writer->c[writer->row] = sign * draw_magnitude(writer, exponent);
    else
        put_elements(writer, k, draw_elements(writer, k, exponent), sign);
}

static bool reaches_underflow(const row_writer *writer)
{
    return writer->a_elements.low + writer->b_elements.low + 2 * writer->scales.low < -149;
}

static int draw_top_exponent(row_writer *writer)
{
    if (!reaches_underflow(writer) || !one_in(writer, 4))
        return draw(writer, 4, 22);
    return one_in(writer, 2) ? draw(writer, -150, -120) : draw(writer, 120, 129);
}

/* Small integers, with each k alone in turn: a fault here is one of layout, not of rounding. */
static void write_plain(row_writer *writer)
{
    bool one_hot = writer->row < PROBE_PLAIN_ROWS / 2;
    for (int k = 0; k < writer->depth; k++) {
        if (!one_hot || k == writer->row % writer->depth)
            moebit_matrix_put(&writer->a, writer->row, k, (float)draw(writer, one_hot ? 1 : -2, 2));
        moebit_matrix_put(&writer->b, writer->row, k, (float)draw(writer, 1, 4));
    }
    for (int k = 0; k < writer->depth; k += writer->block) {
        moebit_matrix_put_scale(&writer->a, writer->row, k, moebit_pow2(draw(writer, 0, 2)));
        moebit_matrix_put_scale(&writer->b, writer->row, k, moebit_pow2(draw(writer, 0, 2)));
    }
    writer->c[writer->row] = (float)draw(writer, -64, 64);
}

/* 2^top less a far smaller term. The result is cut to below 2^top only if the grid keeps that. */
static void write_ladder(row_writer *writer, int top, int gap, int first_place)
{
    int large = draw(writer, first_place, writer->depth - 1), small = large;
    if (first_place == ACCUMULATOR && one_in(writer, 3))
        large = ACCUMULATOR;
    if (first_place == ACCUMULATOR && one_in(writer, 3))
        small = ACCUMULATOR;
    while (small == large)
        small = draw(writer, 0, writer->depth - 1);
    float sign = draw_sign(writer);
    add_term(writer, large, top, sign);
    add_term(writer, small, top - gap, -sign);
}

static void write_spread(row_writer *writer, int top, int spread)
{
    int sparsity = 1 << draw(writer, 0, 3);
    for (int k = ACCUMULATOR; k < writer->depth; k++) {
        int exponent = top - draw(writer, 0, spread);
        if (one_in(writer, k == ACCUMULATOR ? 2 : sparsity))
            add_term(writer, k, exponent, draw_sign(writer));
    }
}

/* c cancels a run of equal products. Only c can align a step of NVFP4 so high that its groups are
 * cut. */
static void write_cancelling_c(row_writer *writer, int top)
{
    int run = clamp(writer->depth / 4, 1, 16) >> draw(writer, 0, 1);
    int first = draw(writer, 0, writer->depth / run - 1) * run;
    writer->rough = false; /* so that the factors are stored as they are */
    factors large = draw_elements(writer, first, top);
    writer->rough = true;
    write_spread(writer, top - draw(writer, 4, WIDEST_GAP - 8), 8);
    for (int k = first; k < first + run; k++)
        put_elements(writer, k, large, 1);
    writer->c[writer->row] =
        (float)-ldexp(run, large.exponent + writer->scale_exponent[first / writer->block]);
}

/* Two large products cancel, and leave what the grid has kept of the others. */
static void write_cancelling(row_writer *writer, int top)
{
    int first = draw(writer, 0, writer->depth - 1);
    int second = first ^ draw(writer, 1, writer->block - 1); /* another k of its block */
    factors large = draw_elements(writer, first, top);
    write_spread(writer, top - draw(writer, 4, WIDEST_GAP - 8), 8);
    put_elements(writer, first, large, 1);
    put_elements(writer, second, large, -1);
}

/* Without c, NVFP4's grid cuts a product only when one block has the largest scales and another
 * has subnormal ones, and then by one bit. The large products cancel, so that this shows. */
static void write_tiny_groups(row_writer *writer)
{
    const int large = draw(writer, 0, writer->depth / writer->block - 1) * writer->block;
    for (int k = 0; k < writer->depth; k++) {
        const bool tiny = k < large || k >= large + writer->block;
        for (int side = 0; side < 2; side++) {
            const moebit_matrix *to = side ? &writer->b : &writer->a;
            if (k % writer->block == 0)
                moebit_matrix_put_scale(to, writer->row, k,
                                        tiny ? (float)(2 * draw(writer, 0, 3) + 1) * 0x1p-9f : 256);
            const float cancelling = side && k % 2 ? -4.0f : 4.0f;
            moebit_matrix_put(to, writer->row, k,
                              tiny ? 0.5f * (float)draw(writer, -3, 3) : cancelling);
        }
    }
}

/* An entry of the row becomes a zero, a largest code, or noise, with either sign. */
static void put_edge(row_writer *writer, const moebit_tensor *tensor)
{
    if (!moebit_present(tensor))
        return;
    int cols = (int)(moebit_count_elements(tensor) / PROBE_ROWS);
    uint64_t sign = UINT64_C(1) << (8 * moebit_dtype_size(tensor->dtype) - 1);
    uint64_t noise = moebit_random_bits(&writer->random);
    uint64_t magnitudes[] = {0, 1, sign - 1, sign - 2, noise & (sign - 1)};
    uint64_t bits = magnitudes[draw(writer, 0, 4)] | (noise & sign);
    int64_t index = writer->row * cols + draw(writer, 0, cols - 1);
    if (moebit_is_float(tensor->dtype) && one_in(writer, 3))
        moebit_float_put(tensor, index, draw_sign(writer) * moebit_inf());
    else if (tensor->dtype == MOEBIT_DTYPE_E5M2 && one_in(writer, 3))
        moebit_element_put(tensor, index, 0x7c | (noise & sign)); /* encoding would saturate */
    else
        moebit_element_put(tensor, index, bits);
}

static void write_edges(row_writer *writer, int top)
{
    const moebit_tensor c = moebit_tensor_1d(writer->c, MOEBIT_DTYPE_F32, PROBE_ROWS);
    const moebit_tensor *tensors[] = {&writer->a.data, &writer->b.data, &writer->a.scale,
                                      &writer->b.scale, &c};
    if (!one_in(writer, 4))
        write_spread(writer, top, 8);
    for (int count = draw(writer, 1, 6); count > 0; count--)
        put_edge(writer, tensors[draw(writer, 0, 4)]);
}

static void write_row(row_writer *writer)
{
    int recipe = (int)(writer->row % 8), top = draw_top_exponent(writer);
    writer->rough = recipe > 2;
    memset(writer->scale_chosen, 0, sizeof writer->scale_chosen);
    /* The scales of a block without products must not matter. */
    for (int k = 0; k < writer->depth; k += writer->block)
        put_scales(writer, k, top + draw(writer, -20, 40));

    if (writer->row < PROBE_PLAIN_ROWS) {
        write_plain(writer);
    } else if (writer->row < PROBE_PLAIN_ROWS + PROBE_TINY_ROWS &&
               writer->a.format == MOEBIT_FORMAT_NVFP4) {
        write_tiny_groups(writer);
    } else if (recipe == 0 && reaches_underflow(writer)) {
        top = draw(writer, -149, -145); /* below the floor of the alignment */
        write_ladder(writer, top, draw(writer, 1, WIDEST_GAP - 8), 0);
    } else if (recipe <= 2) {
        write_ladder(writer, top, draw(writer, 1, WIDEST_GAP), ACCUMULATOR);
    } else if (recipe == 3) {
        write_cancelling_c(writer, top);
    } else if (recipe == 4) {
        write_cancelling(writer, top);
    } else if (recipe <= 6) {
        write_spread(writer, top, draw(writer, 0, WIDEST_GAP));
    } else {
        write_edges(writer, top);
    }
}

moebit_status probe_make_stimuli(const probe_instruction *instruction, uint64_t seed,
                                 moebit_file *file, moebit_dot_args *args, moebit_error *error)
{
    moebit_generator generator = {.file = file, .error = error};
    moebit_tensor plain = moebit_tensor_2d(NULL, MOEBIT_DTYPE_F32, PROBE_ROWS, instruction->depth);
    moebit_tensor sums = moebit_tensor_1d(NULL, MOEBIT_DTYPE_F32, PROBE_ROWS);
    int block = moebit_format_describe(instruction->a_format)->block;
    row_writer writer = {.random = moebit_random_seeded(seed, 0),
                         .a_elements = element_range(instruction->a_format),
                         .b_elements = element_range(instruction->b_format),
                         .scales = scale_range(instruction->a_format),
                         .depth = instruction->depth,
                         .block = block ? block : instruction->depth};
    writer.a = moebit_make_matrix(&generator, "a", "a_scale", instruction->a_format, plain);
    writer.b = moebit_make_matrix(&generator, "b", "b_scale", instruction->b_format, plain);

    moebit_dot_defaults(args, sizeof *args);
    args->a_format = instruction->a_format;
    args->b_format = instruction->b_format;
    args->pairing = MOEBIT_PAIRING_ROWS;
    args->a = writer.a.data;
    args->a_scale = writer.a.scale;
    args->b = writer.b.data;
    args->b_scale = writer.b.scale;
    args->c = moebit_make_zeros(&generator, "c", sums);
    args->d = moebit_make_zeros(&generator, "out.d", sums);
    writer.c = args->c.data;
    for (; moebit_generator_ok(&generator) && writer.row < PROBE_ROWS; writer.row++)
        write_row(&writer);
    return generator.status;
}
