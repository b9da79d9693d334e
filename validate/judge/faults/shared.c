/* Faults in the weight of the shared expert's term. */
#include "validate/judge/faults/faults.h"

#include <inttypes.h>

#define SAME_FACTOR 0.02
#define LEAST_VISITS 4 /* fewer tokens may share an expert by chance */

enum {
    ONE_FACTOR,
    BY_TOKEN,
    AS_ROUTED, /* the case states the shared expert as one that every token visits */
};

/* An id that every token was given, or -1. */
static int64_t common_id(const moebit_recomputation *run)
{
    moebit_tensor ids = moebit_tensor_named(run->judge, run->result->inputs, "topk_ids");
    int64_t top_k = moebit_tensor_cols(&ids), tokens = run->result->tokens;
    for (int64_t slot = top_k - 1; ids.data && top_k > 1 && tokens >= LEAST_VISITS && slot >= 0;
         slot--) {
        double id = moebit_element_value(&ids, slot);
        int64_t visits = 0;
        for (int64_t route = 0; route < tokens * top_k; route++)
            visits += moebit_element_value(&ids, route) == id;
        if (visits == tokens)
            return (int64_t)id;
    }
    return -1;
}

/* Takes the term out of the step's inputs: that of this id, or if it is -1 the shared one. */
static bool remove_term(moebit_recomputation *run, int64_t id)
{
    int64_t shared = moebit_count_key(run->inputs, "num_shared_experts");
    moebit_tensor given = id < 0 ? moebit_edit(run, "shared_output") : (moebit_tensor){0};
    if (given.data)
        memset(given.data, 0, moebit_count_bytes(&given));
    bool apart = id < 0 && moebit_file_find(run->inputs, "shared_w13");
    if (apart) {
        moebit_tensor zeros = moebit_tensor_2d(NULL, MOEBIT_DTYPE_F32, run->result->tokens, 1);
        moebit_file_remove(run->inputs, "shared_gate_weight");
        moebit_put_tensor(run->judge, run->inputs, "shared_weights",
                          moebit_new_tensor(run->judge, &run->pool, zeros));
    }
    if (!run->judge->layer || (id < 0 && shared == 0))
        return given.data || apart;
    moebit_tensor rows = moebit_edit(run, "gemm2"), ids = moebit_input(run, "topk_ids");
    int64_t top_k = moebit_tensor_cols(&ids), slots = top_k + shared;
    if (!rows.data || moebit_tensor_rows(&rows) != slots * run->result->tokens)
        return false;
    size_t bytes = (size_t)moebit_tensor_cols(&rows) * moebit_dtype_size(rows.dtype);
    for (int64_t route = 0; route < slots * run->result->tokens; route++) {
        int64_t slot = route % slots;
        if (slot >= top_k
                ? id < 0
                : id >= 0 && moebit_element_value(&ids, route / slots * top_k + slot) == (double)id)
            memset((char *)rows.data + (size_t)route * bytes, 0, bytes);
    }
    return true;
}

/* The multiple of `whole - rest` that brings `rest` nearest to these stored rows. */
static double fit_factor(const moebit_stage_result *result, const float *whole, const float *rest,
                         int64_t first, int64_t end)
{
    const float *actual = result->actual.data;
    double product = 0, size = 0;
    for (int64_t row = first; row < end; row++) {
        double rms = result->row_errors[row].rms;
        if (!moebit_in_focus(result, row) || result->row_errors[row].nonfinite || rms == 0)
            continue;
        for (int64_t at = row * result->cols; at < (row + 1) * result->cols; at++) {
            double term = ((double)whole[at] - rest[at]) / rms;
            product += term * ((double)actual[at] - rest[at]) / rms;
            size += term * term;
        }
    }
    return size > 0 ? product / size : 1;
}

static bool is_about(double factor, double value)
{
    return fabs(factor / value - 1) < SAME_FACTOR;
}

static void say_factor(const moebit_recomputation *run, double factor)
{
    double routed = moebit_number_key(run->result->inputs, "routed_scaling_factor", 1);
    if (fabs(factor) < SAME_FACTOR) {
        moebit_note(run, "the shared expert's term is missing");
        return;
    }
    if (run->result->note && rint(factor) >= 2 && is_about(factor, rint(factor)) &&
        !is_about(factor, routed)) {
        run->result->note->id = "D2";
        moebit_note(run, "the shared expert is added on %.0f ranks", factor);
        return;
    }
    moebit_note(run, "the shared expert's term is multiplied by %.3g%s", factor,
                routed == 1                    ? ""
                : is_about(factor, routed)     ? ", which is routed_scaling_factor"
                : is_about(factor, 1 / routed) ? ", which is 1 / routed_scaling_factor"
                                               : "");
}

static bool reweight(moebit_recomputation *run)
{
    const moebit_stage_result *result = run->result;
    int form = (int)moebit_parameter_of(run);
    int64_t id = form == AS_ROUTED ? common_id(run) : -1;
    if (strcmp(result->name, "out.y") != 0 || (form == AS_ROUTED && id < 0))
        return false;
    const float *whole = moebit_edit_result(run, "out.y").data;
    if (!whole || !remove_term(run, id) || !moebit_recompute_step(run, run->inputs, run->results))
        return false;
    float *y = moebit_edit_result(run, "out.y").data;
    double factor = y ? fit_factor(result, whole, y, 0, result->rows) : 1;
    if (form == AS_ROUTED) {
        if (rint(factor) < 2 || !is_about(factor, rint(factor)))
            return false;
        moebit_note(run,
                    "expert %" PRId64 ", which every token visits like a shared one, is added on "
                    "%.0f ranks",
                    id, factor);
    } else if (form == ONE_FACTOR) {
        say_factor(run, factor);
    }
    double least = INFINITY, most = -INFINITY;
    for (int64_t row = 0; y && row < result->rows; row++) {
        if (form == BY_TOKEN && moebit_in_focus(result, row)) {
            factor = fit_factor(result, whole, y, row, row + 1);
            least = fmin(least, factor);
            most = fmax(most, factor);
        }
        for (int64_t at = row * result->cols; at < (row + 1) * result->cols; at++)
            y[at] += (float)factor * (whole[at] - y[at]);
    }
    if (form != BY_TOKEN)
        return fabs(factor - 1) > SAME_FACTOR;
    moebit_note(run,
                "the shared expert's term has another weight for each token, from %.2g to %.2g "
                "times the right one, as with a gate that is added, left out or misread",
                least, most);
    return least == most || most - least > 5 * SAME_FACTOR;
}

static bool drop_gate(moebit_recomputation *run)
{
    bool gated = moebit_file_find(run->inputs, "shared_gate_weight") ||
                 moebit_file_find(run->inputs, "shared_weights");
    moebit_file_remove(run->inputs, "shared_gate_weight");
    moebit_file_remove(run->inputs, "shared_weights");
    if (!moebit_file_find(run->inputs, "shared_w13"))
        moebit_file_remove(run->inputs, "shared_input");
    return gated;
}

#define FORM(id, form)                                                         \
    {                                                                          \
        id, MOEBIT_AT(FINALIZE), NULL, reweight, form,                         \
            "the shared expert's term has another weight", MOEBIT_FAULT_FITTED \
    }

const moebit_fault_model moebit_shared_faults[] = {
    {"E2", MOEBIT_EXPERTS, drop_gate, NULL, 0, "the shared expert's gate is left out",
     MOEBIT_FAULT_WHOLE},
    FORM("D2", AS_ROUTED),
    FORM("E1", ONE_FACTOR),
    FORM("E2", BY_TOKEN),
    {0},
};
