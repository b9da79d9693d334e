/* The tuned NVFP4 GEMM, on data that sits at each limit between its tiers. */
#include "tests/cpu/dots.h"

#include "cpu/nvfp4.h"

#define CHUNK (MOEBIT_CHUNK_BLOCKS * MOEBIT_NVFP4_BLOCK)

static const char *const sums[] = {"exact", "hopper", "blackwell", "blackwell instruction=k96"};

typedef enum elements {
    ANY,
    POSITIVE,   /* sums grow steadily through every limit */
    SPARSE,     /* most blocks have no product, or a single one */
    CANCELLING, /* neighbours are equal in one operand and opposite in the other */
    ELEMENT_KINDS,
} elements;

static matrix new_operand(int64_t rows, int64_t depth)
{
    matrix made = {MOEBIT_FORMAT_NVFP4, new_matrix(MOEBIT_DTYPE_U8, rows, depth / 2),
                   new_matrix(MOEBIT_DTYPE_U8, rows, depth / MOEBIT_NVFP4_BLOCK)};
    fill(made.data, 0);
    fill(made.scale, 0);
    return made;
}

static uint32_t draw_pair(elements kind, bool second_operand)
{
    const uint32_t bits = random_bits();
    switch (kind) {
    case POSITIVE:
        return bits & 0x77;
    case SPARSE:
        return bits >> 8 & 3 ? bits & 0x88 : bits & 0x8B;
    case CANCELLING:
        return (bits & 0xF) * 0x11 ^ (second_operand ? 0x80 : 0);
    case ANY:
    case ELEMENT_KINDS:
        break;
    }
    return bits & 0xFF;
}

/* Scale bytes from `least` to `most`. */
static void draw(matrix target, int64_t row, int64_t first, int64_t end, elements kind,
                 bool second_operand, int least, int most)
{
    for (int64_t k = first; k < end; k += 2)
        set_code(target.data, row, k / 2, draw_pair(kind, second_operand));
    for (int64_t k = first; k < end; k += MOEBIT_NVFP4_BLOCK)
        set_code(target.scale, row, k / MOEBIT_NVFP4_BLOCK, (uint64_t)random_between(least, most));
}

static matrix random_operand(int64_t rows, int64_t depth, elements kind, int least, int most)
{
    const matrix made = new_operand(rows, depth);
    for (int64_t row = 0; row < rows; row++)
        draw(made, row, 0, depth, kind, false, least, most);
    return made;
}

static void assert_every_sum_agrees(matrix a, matrix b)
{
    for (int i = 0; i < COUNT(sums); i++)
        assert_dots_agree(dot_of(a, b, sums[i]));
    /* A lone route has its own loop. */
    const matrix last = {a.format, slice(a.data, rows_of(a.data) - 1, 1),
                         slice(a.scale, rows_of(a.data) - 1, 1)};
    for (int i = 0; i < COUNT(sums); i++)
        assert_dots_agree(dot_of(last, b, sums[i]));
}

TEST(any_multiple_of_the_block)
{
    static const int64_t sizes[][3] = {
        {1, 1, 16},   {2, 7, 48},   {3, 16, 64},          {1, 65, 128},
        {97, 17, 80}, {130, 9, 32}, {1, 128, CHUNK + 16}, {5, 48, 2 * CHUNK + 112}};
    for (int i = 0; i < COUNT(sizes); i++) {
        describe("size %d", i);
        for (int most = 0x48; most <= 0x7E; most += 0x36)
            assert_every_sum_agrees(random_operand(sizes[i][0], sizes[i][2], ANY, 0x38, most),
                                    random_operand(sizes[i][1], sizes[i][2], ANY, 0x38, most));
    }
}

TEST(scales_of_every_spread)
{
    for (int spread = 0; spread <= 0x7E; spread += 7) {
        for (elements kind = ANY; kind <= SPARSE; kind++) {
            describe("spread %d, elements %d", spread, kind);
            const matrix wide = random_operand(16, CHUNK + 64, kind, 0x7E - spread, 0x7E);
            const matrix narrow = random_operand(16, CHUNK + 64, kind, 0x30, 0x3F);
            assert_every_sum_agrees(wide, narrow);
            assert_every_sum_agrees(narrow, wide);
        }
    }
}

/* Each chunk has its own elements and scales, so it meets sums far above and below its units. */
TEST(chunks_of_different_kinds)
{
    for (int round = 0; round < 60; round++) {
        describe("round %d", round);
        const matrix a = new_operand(8, 3 * CHUNK), b = new_operand(16, 3 * CHUNK);
        for (int64_t first = 0; first < 3 * CHUNK; first += CHUNK) {
            const elements kind = (elements)random_between(0, ELEMENT_KINDS - 1);
            const int width = random_between(0, 12), b_least = random_between(0, 0x7E - width);
            for (int64_t row = 0; row < 8; row++) {
                const int least = random_between(0, 0x7E - width);
                draw(a, row, first, first + CHUNK, kind, false, least, least + width);
            }
            for (int64_t row = 0; row < 16; row++)
                draw(b, row, first, first + CHUNK, kind, true, b_least, b_least + width);
        }
        assert_every_sum_agrees(a, b);
    }
}

/* One least product, and then two products of each size that cancel: a tensor core aligns on them
 * and from some size on cuts the first away. */
TEST(cancelling_products_cut_a_small_sum)
{
    const matrix a = new_operand(0x7E, CHUNK + 16), b = new_operand(16, CHUNK + 16);
    for (int64_t row = 0; row < 0x7E; row++) {
        set_code(a.data, row, 0, 1), set_code(a.scale, row, 0, 1);
        set_code(a.data, row, CHUNK / 2, 0x77);
        set_code(a.scale, row, MOEBIT_CHUNK_BLOCKS, (uint64_t)row + 1);
    }
    for (uint64_t scale = 0x38; scale <= 0x78; scale += 0x40) {
        for (int64_t row = 0; row < 16; row++) {
            set_code(b.data, row, 0, 1), set_code(b.scale, row, 0, 1);
            set_code(b.data, row, CHUNK / 2, 0xF7);
            set_code(b.scale, row, MOEBIT_CHUNK_BLOCKS, scale);
        }
        assert_every_sum_agrees(a, b);
    }
    for (int i = 1; i < COUNT(sums); i++) {
        const moebit_tensor d = assert_dots_agree(dot_of(a, b, sums[i]));
        assert_bits(get(d, 0, 0), 0x1p-20f);
        assert_bits(get(d, 0x7D, 0), 0);
    }
    /* Products of zero do not align, however large their scales. */
    set_code(b.data, 0, CHUNK / 2, 0x80);
    for (int i = 1; i < COUNT(sums); i++)
        assert_bits(get(assert_dots_agree(dot_of(a, b, sums[i])), 0x7D, 0), 0x1p-20f);
}

/* One product of each size, and then a least one of the other sign, which a tensor core cuts away
 * where an addition toward zero would step down. */
TEST(a_large_sum_cuts_a_small_product)
{
    const matrix a = new_operand(0x7E, CHUNK + 16), b = new_operand(16, CHUNK + 16);
    for (int64_t row = 0; row < 0x7E; row++) {
        set_code(a.data, row, 0, 0x06), set_code(a.scale, row, 0, (uint64_t)row + 1);
        set_code(a.data, row, CHUNK / 2, 1), set_code(a.scale, row, MOEBIT_CHUNK_BLOCKS, 1);
    }
    for (uint64_t scale = 0x38; scale <= 0x78; scale += 0x40) {
        for (int64_t row = 0; row < 16; row++) {
            set_code(b.data, row, 0, 0x06), set_code(b.scale, row, 0, scale);
            set_code(b.data, row, CHUNK / 2, 9), set_code(b.scale, row, MOEBIT_CHUNK_BLOCKS, 1);
        }
        assert_every_sum_agrees(a, b);
    }
}

TEST(sums_beyond_a_double)
{
    const int64_t depth = 8 * CHUNK;
    const matrix a = random_operand(4, depth, POSITIVE, 0x7E, 0x7E);
    const matrix b = random_operand(16, depth, POSITIVE, 0x7E, 0x7E);
    fill(slice(a.data, 0, 2), 0x77), fill(slice(b.data, 0, 8), 0x77);
    draw(a, 1, 0, 16, ANY, false, 1, 1), draw(b, 1, 0, 16, ANY, false, 1, 1);
    assert_every_sum_agrees(a, b);
}

TEST(nan_zero_subnormal_and_signed_scales)
{
    static const uint64_t bytes[] = {0x7F, 0xFF, 0, 0x80, 1, 7, 0x81, 0xFE};
    for (int i = 0; i < COUNT(bytes); i++) {
        describe("scale byte %d", (int)bytes[i]);
        const matrix a = random_operand(4, CHUNK + 32, ANY, 0xB8, 0xC0);
        const matrix b = random_operand(80, CHUNK + 32, ANY, 0x38, 0x40);
        set_code(a.scale, 0, 3, bytes[i]), set_code(a.scale, 1, MOEBIT_CHUNK_BLOCKS, bytes[i]);
        set_code(b.scale, 13, 0, bytes[i]), set_code(b.scale, 70, MOEBIT_CHUNK_BLOCKS, bytes[i]);
        fill(slice(a.scale, 2, 1), (float)bytes[i]), fill(slice(b.scale, 40, 1), (float)bytes[i]);
        assert_every_sum_agrees(a, b);
    }
}

TEST(packed_weights_take_every_other_plan)
{
    static const char *const plans[] = {"accumulate=sm80",
                                        "accumulate=sm120",
                                        "split_k=2",
                                        "hopper split_k=3",
                                        "blackwell split_k=2",
                                        "blackwell instruction=k96 split_k=3",
                                        "blackwell instruction=k96 tile_k=512"};
    const matrix a = random_operand(5, CHUNK + 144, ANY, 0, 0xFE);
    const matrix b = random_operand(128, CHUNK + 144, ANY, 0, 0x7E);
    for (int i = 0; i < COUNT(plans); i++) {
        describe("%s", plans[i]);
        assert_dots_agree(dot_of(a, b, plans[i]));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_multiple_of_the_block),
        cmocka_unit_test(scales_of_every_spread),
        cmocka_unit_test(chunks_of_different_kinds),
        cmocka_unit_test(cancelling_products_cut_a_small_sum),
        cmocka_unit_test(a_large_sum_cuts_a_small_product),
        cmocka_unit_test(sums_beyond_a_double),
        cmocka_unit_test(nan_zero_subnormal_and_signed_scales),
        cmocka_unit_test(packed_weights_take_every_other_plan),
    };
    return RUN_AGAINST_REF(tests);
}
