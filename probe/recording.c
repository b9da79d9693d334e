#include "probe/recording.h"

#include "moebit/case.h"

#include <stdio.h>

moebit_status probe_start_recording(const probe_setup *setup, const probe_item *item,
                                    const char *op, probe_finding *finding, moebit_error *error)
{
    char source[PROBE_LINE_BYTES];
    snprintf(source, sizeof source, "moebit probe: %s on %s", item->name,
             setup->device->description);
    MOEBIT_PROPAGATE(moebit_case_create(op, NULL, &finding->recording, error));
    MOEBIT_PROPAGATE(moebit_file_set(finding->recording, "compare", "bits", error));
    return moebit_file_set(finding->recording, "source", source, error);
}

moebit_status probe_set_choice(moebit_file *file, const char *key, const char *choices, int value,
                               moebit_error *error)
{
    return moebit_case_set(file, key, moebit_choice_name(choices, value), error);
}

moebit_status probe_replay(const probe_setup *setup, const moebit_file *recording,
                           moebit_difference *difference, char *detail, size_t size,
                           moebit_error *error)
{
    moebit_file *results = NULL;
    moebit_tensor modelled, measured;
    MOEBIT_PROPAGATE(moebit_file_view(recording, "out.d", &measured, error));
    MOEBIT_PROPAGATE(moebit_case_run(setup->host, recording, NULL, &results, error));
    moebit_status status = moebit_file_view(results, "out.d", &modelled, error);
    if (status == MOEBIT_OK)
        *difference = moebit_compare(&modelled, &measured);
    if (status == MOEBIT_OK && detail && difference->count)
        moebit_describe_difference(&modelled, &measured, difference, detail, size);
    moebit_file_close(results);
    return status;
}
