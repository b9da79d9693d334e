/* Which model a tensor-core instruction follows. */
#include "probe/recording.h"
#include "probe/stimuli.h"
#include "validate/case/inputs.h"

#include <stdio.h>

static moebit_status record(const probe_setup *setup, const probe_item *item,
                            probe_finding *finding, moebit_dot_args *args, moebit_error *error)
{
    const probe_instruction *instruction = item->instruction;
    MOEBIT_PROPAGATE(probe_start_recording(setup, item, "dot", finding, error));
    moebit_file *file = finding->recording;
    MOEBIT_PROPAGATE(probe_make_stimuli(instruction, setup->seed, file, args, error));
    MOEBIT_PROPAGATE(probe_set_choice(file, "a_format", "format", args->a_format, error));
    MOEBIT_PROPAGATE(probe_set_choice(file, "b_format", "format", args->b_format, error));
    MOEBIT_PROPAGATE(probe_set_choice(file, "pairing", "pairing", args->pairing, error));
    return setup->device->multiply(setup->device, instruction, item->twin, args, error);
}

static moebit_status set_model(moebit_file *recording, const probe_item *item, int model,
                               moebit_error *error)
{
    MOEBIT_PROPAGATE(probe_set_choice(recording, "instruction", "instruction",
                                      item->instruction->selector, error));
    MOEBIT_PROPAGATE(probe_set_choice(recording, "accumulate", "accumulate", model, error));
    return moebit_remove_unread(recording, NULL, error); /* not every model has the instruction */
}

static moebit_status find_models(const probe_setup *setup, const probe_item *item,
                                 probe_finding *finding, moebit_error *error)
{
    const char *const *names = moebit_choices("accumulate");
    for (int model = MOEBIT_ACCUMULATE_EXACT; names[model]; model++) {
        moebit_difference difference;
        MOEBIT_PROPAGATE(set_model(finding->recording, item, model, error));
        MOEBIT_PROPAGATE(probe_replay(setup, finding->recording, &difference, NULL, 0, error));
        if (difference.count == 0)
            finding->models |= PROBE_MODEL_BIT(model);
    }
    return MOEBIT_OK;
}

moebit_status probe_measure_instruction(const probe_setup *setup, const probe_item *item,
                                        probe_finding *finding, moebit_error *error)
{
    moebit_dot_args args;
    MOEBIT_PROPAGATE(record(setup, item, finding, &args, error));
    MOEBIT_PROPAGATE(find_models(setup, item, finding, error));
    MOEBIT_PROPAGATE(probe_fit_parameters(&args, &finding->fit, error));

    /* The file claims what moebit assumes, so that `check` shows any difference from that. */
    moebit_difference difference;
    char detail[256] = "";
    MOEBIT_PROPAGATE(set_model(finding->recording, item, (int)item->expected, error));
    MOEBIT_PROPAGATE(
        probe_replay(setup, finding->recording, &difference, detail, sizeof detail, error));
    finding->samples = PROBE_ROWS;
    finding->differing = difference.count;
    if (difference.count)
        snprintf(finding->detail, sizeof finding->detail, "against %s, %s%s",
                 moebit_choice_name("accumulate", (int)item->expected), detail,
                 difference.first < PROBE_PLAIN_ROWS
                     ? "; that is a sum of small integers, so suspect the operands' layout"
                     : "");
    return MOEBIT_OK;
}
