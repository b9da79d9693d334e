/* The kernels' descriptors and layouts, and the twins' reading of them, against CUTLASS 4.7.
 *
 * Every constant here is what CUTLASS's builders and traits give (include/cute/arch/ and atom/), so
 * kernel and twin cannot agree on a misreading. No GPU is needed. */
#include "cuda/blackwell/slabs.cuh"
#include "cuda/sm100/decode.cuh"
#include "cuda/sm100/tensor_map.cuh"
#include "cuda/sm120/twin.cuh"

#include <initializer_list>

#include "tests/cuda/cmocka.cuh"

using namespace moebit;
using blackwell::mma_kind;

constexpr moebit_format nvfp4 = MOEBIT_FORMAT_NVFP4, mxfp4 = MOEBIT_FORMAT_MXFP4,
                        mxfp8 = MOEBIT_FORMAT_MXFP8;

struct mode {
    int extent, stride;
};

/* One axis of a CuTe layout: the index is split over the modes, the first running fastest. */
static int offset(std::initializer_list<mode> modes, int index)
{
    int sum = 0;
    for (const mode &each : modes) {
        sum += index % each.extent * each.stride;
        index /= each.extent;
    }
    return sum;
}

static void instruction_descriptors_are_those_of_cutlass(void **)
{
    const struct {
        mma_kind kind;
        moebit_format a, b;
        int n, scale_byte;
        uint32_t word;
    } cases[] = {
        {mma_kind::mxf4nvf4, nvfp4, nvfp4, 8, 0, 0x08020480},
        {mma_kind::mxf4nvf4, nvfp4, nvfp4, 72, 0, 0x08120480},
        {mma_kind::mxf4nvf4, nvfp4, nvfp4, 128, 0, 0x08200480},
        {mma_kind::mxf4, mxfp4, mxfp4, 8, 0, 0x08820480},
        {mma_kind::mxf4, mxfp4, mxfp4, 128, 2, 0x48A004A0},
        {mma_kind::mxf8f6f4, mxfp8, mxfp8, 128, 0, 0x08A00000},
        {mma_kind::mxf8f6f4, mxfp8, mxfp8, 8, 1, 0x28820010},
        {mma_kind::mxf8f6f4, mxfp8, mxfp8, 72, 3, 0x68920030},
        {mma_kind::mxf8f6f4, mxfp4, mxfp8, 8, 0, 0x08820280},
        {mma_kind::mxf8f6f4, mxfp4, mxfp8, 72, 2, 0x489202A0},
        {mma_kind::mxf8f6f4, mxfp4, mxfp8, 128, 3, 0x68A002B0},
        {mma_kind::mxf8f6f4, mxfp8, mxfp4, 128, 1, 0x28A01410},
        {mma_kind::f8f6f4, MOEBIT_FORMAT_E4M3, MOEBIT_FORMAT_E5M2, 8, 0, 0x08020410},
        {mma_kind::f16, MOEBIT_FORMAT_BF16, MOEBIT_FORMAT_BF16, 8, 0, 0x08020490},
        {mma_kind::f16, MOEBIT_FORMAT_FP16, MOEBIT_FORMAT_FP16, 8, 0, 0x08020010},
    };
    for (const auto &at : cases) {
        assert_int_equal(sm100::instruction_descriptor(at.kind, at.a, at.b, at.n, at.scale_byte),
                         at.word);
        const sm100::decoded_instruction read(at.kind, at.word);
        assert_true(read.valid && read.a == at.a && read.b == at.b && read.n == at.n);
        assert_true(read.a_scale_byte == at.scale_byte && read.b_scale_byte == at.scale_byte);
    }
}

static void the_twin_refuses_what_a_kind_does_not_have(void **)
{
    const uint32_t good = 0x08200480;
    /* Sparse, a scale byte, E2M1 as mxf8f6f4 has it, transposed, N = 0, M = 64, and
     * K = 96 with N = 136. */
    for (const uint32_t change :
         {4u, 2u << 4, 4u << 7, 1u << 15, 16u << 17, 12u << 24, 1u << 31 | 1u << 17})
        assert_false(sm100::decoded_instruction(mma_kind::mxf4nvf4, good ^ change).valid);
    assert_false(sm100::decoded_instruction(mma_kind::mxf8f6f4, good).valid);
    /* wgmma's descriptor, and a swizzled tile that starts within the period. */
    assert_false(sm100::decoded_matrix(0x4000004000010000).valid);
    assert_false(sm100::decoded_matrix(sm100::swizzled_descriptor(128)).valid);
}

constexpr uint64_t cutlass_plain = 0x0000400800800000, cutlass_swizzled = 0x4000404000010000;

static void matrix_descriptors_are_those_of_cutlass(void **)
{
    constexpr uint32_t start = 0x2C400; /* goes into bits 13:0, without its last four */
    assert_int_equal(sm100::swizzled_descriptor(start), cutlass_swizzled + 0x2C40);
    assert_int_equal(sm100::scales_descriptor(start), 0x0000400800010000 + 0x2C40);
    for (const moebit_format format : {nvfp4, mxfp4, mxfp8, MOEBIT_FORMAT_E4M3, MOEBIT_FORMAT_BF16})
        assert_int_equal(
            sm100::plain_descriptor(start, blackwell::slab_shape(format).piece_stride()),
            cutlass_plain + 0x2C40);
}

/* Layout_K_INTER_Atom, tiled over 128 rows. */
static void slabs_are_the_layout_without_a_swizzle(void **)
{
    for (int row = 0; row < 128; row++) {
        for (int byte = 0; byte < 128; byte++) {
            const int want = offset({{8, 16}, {16, 128}}, row) + offset({{16, 1}, {8, 2048}}, byte);
            assert_int_equal(sm100::decoded_matrix(cutlass_plain).address(row, byte), want);
            assert_int_equal(blackwell::slab_shape(mxfp8).code_offset(row, byte), want);
            assert_int_equal(blackwell::slab_shape(mxfp4).code_offset(row, byte), want);
            assert_int_equal(blackwell::slab_shape(nvfp4).code_offset(row, byte), want);
        }
    }
}

static void the_map_of_mxfp4_keeps_the_drivers_rules(void **)
{
    alignas(64) static uint8_t slab[64];
    const sm100::code_tensor good = sm100::codes_of_slabs(slab, 3);
    assert_true(good.is_valid());
    for (int row = 0; row < 128; row++)
        assert_int_equal(blackwell::slab_shape(mxfp4, true).code_offset(row, 63),
                         row * good.strides[0] + 63);
    sm100::code_tensor bad[] = {good, good, good, good, good, good};
    bad[0].first += 16;
    bad[1].sizes[0] = 64;
    bad[2].sizes[2] = 0;
    bad[3].strides[1] += 16;
    bad[4].box[0] = 256;
    bad[5].box[1] = 264;
    for (const sm100::code_tensor &tensor : bad)
        assert_false(tensor.is_valid());
}

/* Layout_K_SW32_Atom and its like: Swizzle<bits, 4, 3> on rows that lie one after another. */
static void the_twin_undoes_each_swizzle(void **)
{
    const uint64_t descriptors[] = {0xC000401000010000, 0x8000402000010000, cutlass_swizzled};
    for (int bits = 1; bits <= 3; bits++) {
        const int span = 16 << bits;
        for (int linear = 0; linear < 128 * span; linear++) {
            const int byte = linear % span;
            const sm100::decoded_matrix read(descriptors[bits - 1] + byte / 32 * 2);
            assert_true(read.valid);
            assert_int_equal(read.address(linear / span, byte % 32),
                             linear ^ (linear >> 7 & ((1 << bits) - 1)) << 4);
        }
    }
}

/* SfKMajorAtom, and tmem_sf_frg in bytes of tensor memory. */
static void scales_lie_where_cutlass_has_them(void **)
{
    for (int row = 0; row < 128; row++) {
        assert_int_equal(blackwell::scale_word_offset(row), offset({{32, 16}, {4, 4}}, row));
        for (int quarter = 0; quarter < 4; quarter++) {
            const sm100::cell at = sm100::scale_cell(0, quarter, row);
            assert_int_equal(4 * sm100::tensor_address(0, at.lane, at.column),
                             offset({{32, 262144}, {4, 4}, {4, 8388608}}, 128 * quarter + row));
        }
    }
}

/* SM100_TMEM_LOAD_16dp256b1x, in bits. */
static void a_load_spreads_cells_as_cutlass_says(void **)
{
    for (int thread = 0; thread < 32; thread++) {
        for (int i = 0; i < 4; i++) {
            const int bit =
                offset({{4, 64}, {8, 256}}, thread) + offset({{64, 1}, {2, 2048}}, 32 * i);
            const sm100::cell at = sm100::fragment_cell(0, thread, i);
            assert_int_equal(32 * sm100::tensor_address(0, at.lane, at.column),
                             offset({{256, 1}, {16, 2097152}}, bit));
        }
    }
}

/* The traits of SM120_16x8x64_TN_VS and SM120_16x8x32_TN_VS. Rows run fastest in their offsets. */
static void fragments_are_those_of_cutlass(void **)
{
    for (const int each : {8, 4}) { /* elements in a register */
        for (int lane = 0; lane < 32; lane++) {
            for (int i = 0; i < 4 * each; i++) {
                const int a = offset({{4, 16 * each}, {8, 1}}, lane) +
                              offset({{each, 16}, {2, 8}, {2, 64 * each}}, i);
                const sm120::holder at = sm120::a_holder(a % 16, a / 16 / each);
                assert_true(at.lane == lane && at.index == i / each);
            }
            for (int i = 0; i < 2 * each; i++) {
                const int b =
                    offset({{4, 8 * each}, {8, 1}}, lane) + offset({{each, 8}, {2, 32 * each}}, i);
                const sm120::holder at = sm120::b_holder(b % 8, b / 8 / each);
                assert_true(at.lane == lane && at.index == i / each);
            }
        }
    }
    for (int i = 0; i < 32 * 4; i++)
        assert_int_equal(sm120::result_row({i / 4, i % 4}) +
                             16 * sm120::result_column({i / 4, i % 4}),
                         offset({{4, 32}, {8, 1}}, i / 4) + offset({{2, 16}, {2, 8}}, i % 4));
    for (int row = 0; row < 16; row++) {
        assert_int_equal(offset({{2, 8}, {2, 0}, {8, 1}}, sm120::a_scale_lane(row)), row);
        assert_int_equal(offset({{4, 0}, {8, 1}}, sm120::b_scale_lane(row % 8)), row % 8);
    }
}

int main()
{
    const CMUnitTest tests[] = {
        cmocka_unit_test(instruction_descriptors_are_those_of_cutlass),
        cmocka_unit_test(the_twin_refuses_what_a_kind_does_not_have),
        cmocka_unit_test(matrix_descriptors_are_those_of_cutlass),
        cmocka_unit_test(slabs_are_the_layout_without_a_swizzle),
        cmocka_unit_test(the_map_of_mxfp4_keeps_the_drivers_rules),
        cmocka_unit_test(the_twin_undoes_each_swizzle),
        cmocka_unit_test(scales_lie_where_cutlass_has_them),
        cmocka_unit_test(a_load_spreads_cells_as_cutlass_says),
        cmocka_unit_test(fragments_are_those_of_cutlass),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
