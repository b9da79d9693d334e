/* The models of the GPU's approximate instructions against recordings from an H100. */
#include "tests/support/tensors.h"

#include <moebit/file.h>
#include <zlib.h>

static void evaluate(moebit_function function, moebit_tensor x, moebit_tensor y)
{
    moebit_evaluate_args args;
    moebit_evaluate_defaults(&args, sizeof args);
    args.function = function, args.x = x, args.y = y;
    assert_ok(moebit_evaluate(context, &args));
}

/* Of the results for every fp32 in [first, end). */
static uLong crc_of(moebit_function function, float first, float end)
{
    enum {
        RUN = 1 << 16
    };
    moebit_tensor x = new_matrix(MOEBIT_DTYPE_F32, 1, RUN), y = new_like(x);
    uLong crc = 0;
    for (uint32_t bits = bits_of(first); bits < bits_of(end); bits += RUN) {
        for (uint32_t i = 0; i < RUN; i++)
            ((uint32_t *)x.data)[i] = bits + i;
        evaluate(function, x, y);
        crc = crc32(crc, y.data, RUN * sizeof(float));
    }
    return crc;
}

TEST(whole_ranges_have_the_recorded_crcs)
{
    assert_int_equal(crc_of(MOEBIT_FUNCTION_RCP_APPROX, 1, 2), 0xa9f2ecfc);
    assert_int_equal(crc_of(MOEBIT_FUNCTION_RSQRT_APPROX, 1, 4), 0x9d0587e4);
    assert_int_equal(crc_of(MOEBIT_FUNCTION_EX2_APPROX, 1, 2), 0x676486cd);
    assert_int_equal(crc_of(MOEBIT_FUNCTION_TANH_APPROX, 0x1p-8f, 8), 0xda853919);
}

TEST(samples_of_all_sizes_match)
{
    const char *const names[] = {"rcp", "rsqrt", "ex2", "tanh"};
    moebit_file *file = NULL;
    moebit_tensor x, recorded;
    assert_ok(
        moebit_file_open(MOEBIT_TEST_DIR "/vectors/approx/h100-samples.safetensors", &file, NULL));
    assert_ok(moebit_file_view(file, "x", &x, NULL));
    assert_int_equal(cols_of(x), 8192);
    for (int i = 0; i < COUNT(names); i++) {
        moebit_tensor y = new_like(x);
        evaluate(NTH_OF(i, MOEBIT_FUNCTION_RCP_APPROX, MOEBIT_FUNCTION_RSQRT_APPROX,
                        MOEBIT_FUNCTION_EX2_APPROX, MOEBIT_FUNCTION_TANH_APPROX),
                 x, y);
        assert_ok(moebit_file_view(file, names[i], &recorded, NULL));
        assert_same(names[i], y, recorded);
    }
    moebit_file_close(file);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(whole_ranges_have_the_recorded_crcs),
        cmocka_unit_test(samples_of_all_sizes_match),
    };
    return RUN_ON_HOST_BACKENDS(tests);
}
