/* The calling program's locale and rounding mode change no bit of a checkpoint or a case. */
#include "moebit/checkpoint.h"
#include "tests/checkpoint/tiny_model.h"
#include "tests/support/samples.h"

#include <fenv.h>
#include <locale.h>
#include <string.h>

/* It has a decimal comma, and its I is not the capital of its i. */
#define TURKISH "tr_TR.ISO-8859-9"

static moebit_file *import_and_run(moebit_tensor x)
{
    moebit_checkpoint *checkpoint = NULL;
    moebit_checkpoint_options options;
    moebit_checkpoint_defaults(&options, sizeof options);
    options.format = MOEBIT_FORMAT_NVFP4;
    options.calibration = x;
    moebit_file *file = NULL;
    assert_done(moebit_checkpoint_open("model", &checkpoint, &error));
    assert_done(moebit_checkpoint_import(context, checkpoint, &options, &file, &error));
    moebit_checkpoint_close(checkpoint);
    assert_string_equal(moebit_file_get(kept(file), "routed_scaling_factor"), "2.827");
    copy_tensor(file, "x", x);
    assert_done(moebit_file_set(file, "activation", "SILU", &error));
    assert_done(moebit_file_save(file, "case", &error));
    return results_of(opened("case"), true, false);
}

static moebit_tensor save_deepseek(void)
{
    tiny_model model = new_qwen();
    add_tensor(&model, "gate.e_score_correction_bias", model.router_bias);
    save_model(&model, "model",
               "{\"model_type\": \"KIMI_K2\", \"hidden_act\": \"SILU\", \"n_group\": 1, "
               "\"topk_group\": 1, \"n_shared_experts\": 0, \"routed_scaling_factor\": 2.827}");
    return normal(new_matrix(MOEBIT_DTYPE_BF16, 4, HIDDEN), 1);
}

static void assert_same_tensors(const moebit_file *file, const moebit_file *usual)
{
    for (const moebit_entry *entry = NULL; (entry = moebit_file_next(usual, entry));)
        assert_same(entry->name, view_of(file, entry->name), view_of(usual, entry->name));
}

TEST(a_turkish_locale_changes_nothing)
{
    moebit_tensor x = save_deepseek();
    const moebit_file *usual = import_and_run(x);
    if (!setlocale(LC_ALL, TURKISH))
        skip();
    assert_string_equal(localeconv()->decimal_point, ",");
    assert_same_tensors(import_and_run(x), usual);
    setlocale(LC_ALL, "C");
}

TEST(the_rounding_mode_changes_nothing)
{
    moebit_tensor x = save_deepseek();
    const moebit_file *usual = import_and_run(x);
    const int modes[] = {FE_UPWARD, FE_DOWNWARD};
    for (int i = 0; i < COUNT(modes); i++) {
        assert_int_equal(fesetround(modes[i]), 0);
        const moebit_file *file = import_and_run(x);
        assert_int_equal(fegetround(), modes[i]);
        fesetround(FE_TONEAREST);
        assert_same_tensors(file, usual);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_turkish_locale_changes_nothing),
        cmocka_unit_test(the_rounding_mode_changes_nothing),
    };
    return RUN_WITH_FILES(tests) != 0;
}
