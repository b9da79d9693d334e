/* Which kernels give every value of a layer's stored results. */
#include "validate/judge/stages.h"

#include <string.h>

#define LISTED 4

/* One token rules out most presets, so it is tried first: the first that is not all zeros. */
static bool gives_every_value(moebit_stage_result result, const moebit_numerics *numerics)
{
    const moebit_hypothesis hypothesis = {.numerics = *numerics};
    int64_t rows = result.rows / result.tokens, token = 0;
    while (token + 1 < result.tokens &&
           moebit_stored_zeros(&result, token * rows, (token + 1) * rows))
        token++;
    memset(result.focus, 0, (size_t)result.tokens * sizeof(bool));
    result.focused = result.focus[token] = true;
    if (result.tokens > 1 && !result.judge->split &&
        moebit_score_of(&result, &hypothesis).distance != 0)
        return false;
    result.focused = false;
    return moebit_score_of(&result, &hypothesis).distance == 0;
}

void moebit_identify(moebit_stage_walk *walk, const moebit_stage_result *result)
{
    moebit_judge_state *judge = walk->judge;
    judge->task = "trying the kernels' presets";
    int presets = 0;
    while (moebit_choices("preset")[presets])
        presets++;
    walk->kernels = moebit_pool_take(judge, &judge->pool, presets + 1, sizeof *walk->kernels);
    if (!walk->kernels)
        return;
    if (gives_every_value(*result, &judge->stated))
        walk->kernels[walk->kernel_count++] = judge->stated;
    /* Nothing but another stored result could tell the others from the stated numerics. */
    if (walk->kernel_count > 0 && !walk->staged)
        return;
    for (int preset = 0; preset < presets && moebit_judge_ok(judge); preset++) {
        moebit_numerics numerics;
        if (preset != (int)judge->stated.preset && moebit_preset_suits(result, preset) &&
            moebit_preset_as_stated(judge, preset, &numerics) &&
            gives_every_value(*result, &numerics))
            walk->kernels[walk->kernel_count++] = numerics;
    }
    if (walk->kernel_count > 0)
        walk->numerics = walk->kernels[0];
}

void moebit_narrow_kernels(moebit_stage_walk *walk, const moebit_stage_result *result)
{
    int kept = 0;
    for (int i = 0; i < walk->kernel_count; i++)
        if (gives_every_value(*result, &walk->kernels[i]))
            walk->kernels[kept++] = walk->kernels[i];
    if (kept > 0) {
        walk->kernel_count = kept;
        walk->numerics = walk->kernels[0];
    }
}

const char *moebit_kernels_text(const moebit_stage_walk *walk)
{
    moebit_judge_state *judge = walk->judge;
    bool identified = walk->kernel_count > 0 &&
                      memcmp(&walk->numerics, walk->kernels, sizeof walk->numerics) == 0;
    if (!identified || walk->numerics.preset == judge->stated.preset)
        return moebit_report_text(judge, "under %s", moebit_numerics_text(judge, &walk->numerics));
    char text[1024] = "";
    for (int i = 0; i < walk->kernel_count && i < LISTED; i++)
        moebit_append(text, sizeof text, "%s%s (%s)", i ? "; or " : "",
                      moebit_preset_title(walk->kernels[i].preset),
                      moebit_numerics_text(judge, &walk->kernels[i]));
    if (walk->kernel_count > LISTED)
        moebit_append(text, sizeof text, "; or %d more", walk->kernel_count - LISTED);
    return moebit_report_text(judge, "%s", text);
}
