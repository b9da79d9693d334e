/* The catalogue of faults, as models that change a computation. An id has a row for each way in
 * which the fault is met. Each table ends with {0}. */
#ifndef MOEBIT_VALIDATE_JUDGE_FAULTS_FAULTS_H
#define MOEBIT_VALIDATE_JUDGE_FAULTS_FAULTS_H

#include "common/numerics/formats.h"
#include "validate/judge/recompute.h"

#define MOEBIT_QUANTIZERS (MOEBIT_AT(QUANTIZE) | MOEBIT_AT(REQUANTIZE))
#define MOEBIT_EXPERTS (MOEBIT_AT(NORM) - MOEBIT_AT(QUANTIZE)) /* every step after routing */
#define MOEBIT_GEMMS (MOEBIT_AT(GEMM1) | MOEBIT_AT(GEMM2))

extern const moebit_fault_model moebit_scale_faults[], moebit_quantizer_faults[],
    moebit_layout_faults[], moebit_gemm_faults[], moebit_buffer_faults[], moebit_rank_faults[],
    moebit_unloaded_faults[], moebit_routing_faults[], moebit_function_faults[],
    moebit_block_scale_faults[], moebit_kernel_layout_faults[], moebit_router_faults[],
    moebit_shared_faults[], moebit_stream_k_faults[], moebit_marlin_faults[];

/* Not faults: the tokens' quantizer settles its doubtful ties upwards, and downwards. The next two
 * settle those of the scales the other way, and the last two those of the scales alone. */
extern const moebit_fault_model moebit_tie_probes[6];

/* expert_fit.c. Not a fault: leaves what each routed slot adds to out.y in the recomputation's
 * `contributions`, as F32 [K, T, H]. */
extern const moebit_fault_model moebit_split_sum;

/* Takes the multiples of a token's contributions out of `error` that leave least of it, and gives
 * them in `gains`, one for each slot. False, with nothing done, if so many contributions could fit
 * anything. */
bool moebit_fit_contributions(const moebit_tensor *contributions, int64_t token, float *error,
                              double *gains);

/* Replaces each wrong token of out.y with the sum of a few experts' contributions that is nearest
 * to the stored one, if that takes an expert which the token did not choose. With a parameter other
 * than 0 it takes the unpredicted tokens instead, and any experts; those that it fits are predicted
 * after all. Tokens that hold a choice of their router's own are noted as a routing fault. */
bool moebit_fit_other_experts(moebit_recomputation *run);

static inline float moebit_parameter_of(const moebit_recomputation *run)
{
    return run->hypothesis.model->parameter;
}

static inline moebit_tensor moebit_input(const moebit_recomputation *run, const char *name)
{
    return moebit_tensor_named(run->judge, run->inputs, name);
}

static inline moebit_format moebit_format_key(const moebit_recomputation *run, const char *key)
{
    return moebit_choice_key(run->inputs, key, "format", MOEBIT_FORMAT_NONE);
}

/* causes.c. Words the description of the model that is being tried. */
void moebit_note(const moebit_recomputation *run, const char *format, ...) MOEBIT_FORMAT_STRING(2);

/* Whether the step belongs to the first half of the layer, up to GEMM1. */
static inline bool moebit_in_first_half(const moebit_recomputation *run)
{
    return run->step <= MOEBIT_STEP_GEMM1;
}

/* Marks as unpredicted a token that has met a NaN, if its stored result looks so: the NaN has
 * stayed, or the requantizer's maximum has passed over it and left zeros. Whether it did. */
bool moebit_mark_poisoned(moebit_recomputation *run, int64_t token);

/* Sets a key of the current step. Whether that changed it. */
bool moebit_change_key(moebit_recomputation *run, const char *key, const char *value);

/* The encode multiplier of the tokens, or in the second half of an expert's intermediates. */
float moebit_encode_scale(const moebit_recomputation *run, int64_t expert);

/* What GEMM1's sums are multiplied by, for the gate (0) or up (1). */
float moebit_sum_scale(const moebit_recomputation *run, int64_t expert, int half);

/* The activations that the step's GEMM reads, as a copy that may be written to. */
moebit_blocks moebit_edit_operand(moebit_recomputation *run);

/* Replaces a tensor that has a matrix for each expert with zeros, for the caller to fill in for
 * the experts that are `*used`. Gives the old one, or an absent one. */
moebit_tensor moebit_edit_experts(moebit_recomputation *run, const char *name, moebit_tensor *fresh,
                                  const bool **used);

/* Gives every expert the first one's part of a float tensor. Whether that changed it. */
bool moebit_repeat_first_expert(moebit_recomputation *run, const char *name);

/* The stage result's case with the recomputation's routing and numerics, ending at GEMM2. Close it.
 */
moebit_file *moebit_case_up_to_gemm2(moebit_recomputation *run);

/* The ranks that the case names; one if it names none. */
typedef struct moebit_ranks {
    int32_t count, slices;
    int32_t shares; /* of the experts */
    int64_t experts;
    bool dispatch; /* a rank gets only the tokens that chose one of its experts */
} moebit_ranks;

moebit_ranks moebit_ranks_of(const moebit_recomputation *run);
bool moebit_owns(const moebit_ranks *all, int32_t rank, int64_t id);

/* The matrix of one expert. */
moebit_tensor moebit_matrix_of(moebit_tensor tensor, int64_t expert);

#endif
