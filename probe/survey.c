/* Running one probe, and adding up what the probes find. */
#include "probe/probe.h"

#include <stdio.h>

static void add_up(const probe_item *item, const probe_finding *finding, probe_tally *tally)
{
    tally->outcomes[finding->outcome]++;
    if (item->kind != PROBE_INSTRUCTION || item->twin || !finding->recording)
        return;
    tally->models = tally->instructions++ ? tally->models & finding->models : finding->models;
    if (!tally->fp4_term_products)
        tally->fp4_term_products = finding->fit.tiny_term_products;
}

moebit_status probe_run(const probe_setup *setup, const probe_item *item, probe_finding *finding,
                        probe_tally *tally, moebit_error *error)
{
    static probe_method *const methods[] = {[PROBE_INSTRUCTION] = probe_measure_instruction,
                                            [PROBE_FUNCTION] = probe_measure_function,
                                            [PROBE_MATMUL] = probe_measure_matmul};
    *finding = (probe_finding){0};
    moebit_status status = methods[item->kind](setup, item, finding, error);
    if (status == MOEBIT_OK) {
        finding->outcome = finding->differing ? PROBE_DIFFERS : PROBE_AGREES;
    } else if (status == MOEBIT_UNSUPPORTED || status == MOEBIT_DEVICE_ERROR) {
        moebit_file_close(finding->recording);
        *finding =
            (probe_finding){.outcome = status == MOEBIT_UNSUPPORTED ? PROBE_SKIPPED : PROBE_FAILED};
        snprintf(finding->detail, sizeof finding->detail, "%.500s", error->message);
    } else {
        return status;
    }
    add_up(item, finding, tally);
    return MOEBIT_OK;
}
