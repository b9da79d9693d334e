/* Each allocation of reading a checkpoint fails in turn, Jansson's too, and nothing may leak. */
#include "moebit/checkpoint.h"
#include "tests/checkpoint/tiny_model.h"
#include "tests/support/allocations.h"
#include "tests/support/samples.h"

#include <stdio.h>
#include <string.h>

static moebit_status (*work_in_hand)(void);
static moebit_status outcome;

static void run_work(void)
{
    outcome = work_in_hand();
}

static void check_outcome(bool refused)
{
    if (outcome != MOEBIT_OUT_OF_MEMORY || !refused)
        assert_done(outcome);
}

/* `work` checks its results if it succeeds. */
static void fail_each_allocation(moebit_status (*work)(void), int least_sites)
{
    assert_done(work()); /* which also sizes the context's workspace */
    work_in_hand = work;
    assert_true(fail_at_every_site((shortage){run_work, check_outcome, 0}) > least_sites);
}

static char token[300];

static moebit_status read_long_tokens(void)
{
    moebit_file *file = NULL;
    moebit_status status = moebit_file_open("raw.safetensors", &file, &error);
    if (status == MOEBIT_OK)
        assert_string_equal(moebit_file_get(file, "key"), token);
    moebit_file_close(file);
    return status;
}

/* The parser's buffer grows at each power of two, whichever character comes there. */
TEST(a_token_of_any_length_survives_a_failed_allocation)
{
    for (size_t length = 1; length < sizeof token; length++) {
        char header[3 * sizeof token];
        token[length - 1] = '1';
        snprintf(header, sizeof header,
                 "{\"x\": {\"a\": 0.%.*s, \"dtype\": \"U8\", \"shape\": [], \"data_offsets\": [0, "
                 "1]}, \"__metadata__\": {\"key\": \"%s\"}}",
                 (int)(length % 2 ? length / 2 + 1 : 1), token, token);
        assert_int_equal(rename(write_raw(header, 1), "raw.safetensors"), 0);
        fail_each_allocation(read_long_tokens, 20);
    }
}

static moebit_tensor tokens;

static moebit_status use(moebit_checkpoint *checkpoint, moebit_file **files, moebit_defects **found)
{
    moebit_checkpoint_options options;
    moebit_checkpoint_defaults(&options, sizeof options);
    options.calibration = tokens;
    moebit_status status = moebit_checkpoint_import(context, checkpoint, &options, files, &error);
    options.format = MOEBIT_FORMAT_FP8_TENSOR;
    if (status == MOEBIT_OK)
        status = moebit_checkpoint_import(context, checkpoint, &options, files + 1, &error);
    if (status == MOEBIT_OK)
        status = moebit_checkpoint_lint(checkpoint, NULL, found, &error);
    if (status == MOEBIT_OK)
        status = moebit_file_set(files[0], "w13_layout", "interleaved", &error);
    if (status == MOEBIT_OK)
        status = moebit_checkpoint_compare(context, checkpoint, files[0], NULL, found + 1, &error);
    if (status == MOEBIT_OK) {
        assert_int_equal(found[0]->count, 2);
        assert_int_equal(found[1]->count, 4);
        assert_string_equal(found[1]->items[3]->id, "L2");
    }
    return status;
}

static moebit_status import_lint_and_compare(void)
{
    moebit_checkpoint *checkpoint = NULL;
    moebit_file *files[2] = {0};
    moebit_defects *found[2] = {0};
    moebit_status status = moebit_checkpoint_open("model", &checkpoint, &error);
    if (status == MOEBIT_OK)
        status = use(checkpoint, files, found);
    moebit_checkpoint_close(checkpoint);
    for (int i = 0; i < 2; i++) {
        moebit_file_close(files[i]);
        moebit_defects_destroy(found[i]);
    }
    return status;
}

static moebit_tensor counting(moebit_tensor tensor, int first, int period)
{
    for (int64_t i = 0; i < rows_of(tensor) * cols_of(tensor); i++)
        ((uint8_t *)tensor.data)[i] = (uint8_t)(first + i % period);
    return tensor;
}

static void add_nvfp4_stack(const tiny_model *model, const char *name, int64_t rows, int halves)
{
    static const float scales[] = {0.25f, 0.5f, 0.125f, 0.25f};
    static const char *const suffixes[] = {"", "_weight_scale", "_weight_scale_2", "_input_scale"};
    const moebit_tensor tensors[] = {
        counting(new_stack(MOEBIT_DTYPE_U8, 2, rows, 8), 0, 251),
        counting(new_stack(MOEBIT_DTYPE_E4M3, 2, rows, 1), 0x20, 31),
        moebit_tensor_2d(scales, MOEBIT_DTYPE_F32, 2, halves),
        moebit_tensor_1d(scales, MOEBIT_DTYPE_F32, 1),
    };
    for (int i = 0; i < COUNT(tensors); i++) {
        char full[64];
        snprintf(full, sizeof full, "experts.%s%s", name, suffixes[i]);
        add_tensor(model, full, tensors[i]);
    }
}

TEST(a_failed_allocation_gives_a_status_and_leaks_nothing)
{
    tiny_model model = new_model(MOEBIT_DTYPE_BF16, "layers.0.mlp.");
    tokens = normal(new_matrix(MOEBIT_DTYPE_BF16, 2, 16), 1);
    add_tensor(&model, "gate.weight", tokens);
    add_nvfp4_stack(&model, "gate_up_proj", 32, 2);
    add_nvfp4_stack(&model, "down_proj", 16, 1);
    save_model(&model, "part", "{\"model_type\": \"mixtral\", \"a\": [Infinity, 1.5, null]}");
    write_text("model/hf_quant_config.json", "{\"quantization\": {\"quant_algo\": \"NVFP4\"}}");
    fail_each_allocation(import_lint_and_compare, 300);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_token_of_any_length_survives_a_failed_allocation),
        cmocka_unit_test(a_failed_allocation_gives_a_status_and_leaks_nothing),
    };
    return RUN_WITH_FILES(tests) != 0;
}
