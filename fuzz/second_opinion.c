#include "fuzz/fuzz.h"

#include "tests/support/harness.h"

#include <string.h>

void *fuzz_oracle_arguments(moebit_file *file, moebit_numerics **numerics, moebit_file **results)
{
    context = fuzz_panel()->reference.context;
    begin_test();
    fuzz_require(moebit_file_set(file, MOEBIT_PRESET_KEY, NULL, &fuzz_error));
    moebit_run_options options = {.size = sizeof options, .stages = true, .results_only = true};
    if (moebit_case_run(context, file, &options, results, &fuzz_error) != MOEBIT_OK)
        return NULL;

    moebit_settings settings;
    fuzz_require(moebit_settings_read(file, &settings, &fuzz_error));
    size_t size = settings.operation->arguments_size;
    char *arguments = memcpy(scratch(size), settings.arguments, size);
    *numerics = memcpy(scratch(sizeof **numerics), &settings.numerics, sizeof **numerics);
    for (int i = 0; i < settings.fields.count; i++) {
        const moebit_field *field = &settings.fields.at[i];
        if (field->type == MOEBIT_FIELD_INPUT)
            *(moebit_tensor *)(arguments + field->offset) = fuzz_view(file, field->name);
    }
    moebit_settings_release(&settings);
    return arguments;
}
