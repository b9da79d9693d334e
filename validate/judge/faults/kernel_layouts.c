/* A loader that leaves out a step of a kernel's weight layout, in a case whose weights are as a
 * checkpoint has them. */
#include "validate/judge/faults/faults.h"

#include "common/jobs/layout.h"
#include "common/options/activations.h"

#define HALVES (-1) /* as a group */

typedef struct mistake {
    moebit_arrangement read, given; /* how the kernel reads the scales, and how they lie */
    bool codes_too;                 /* the rows of the codes lie as those of the scales do */
} mistake;

enum {
    TRTLLM_UNSWIZZLED,
    TRTLLM_EXCHANGED_ONLY,
    TRTLLM_UNTOUCHED,
    TRTLLM_UNSHUFFLED_SCALES,
    TRTLLM_SWIZZLED_ONLY,
    TRTLLM_UNSHUFFLED,
    CUTLASS_UNSWIZZLED,
    CUTEDSL_UNSWIZZLED,
};

#define SWIZZLED .swizzle = MOEBIT_SCALE_LAYOUT_128X4
#define TRTLLM .group = 1, .up_first = true, .shuffle = 32
#define UP_FIRST(length) .group = (length), .up_first = true

static const mistake mistakes[] = {
    [TRTLLM_UNSWIZZLED] = {{TRTLLM, SWIZZLED}, {TRTLLM}, false},
    [TRTLLM_EXCHANGED_ONLY] = {{TRTLLM, SWIZZLED}, {UP_FIRST(HALVES)}, false},
    [TRTLLM_UNTOUCHED] = {{TRTLLM, SWIZZLED}, {0}, false},
    [TRTLLM_UNSHUFFLED_SCALES] = {{TRTLLM, SWIZZLED}, {UP_FIRST(1), SWIZZLED}, false},
    [TRTLLM_SWIZZLED_ONLY] = {{TRTLLM, SWIZZLED}, {UP_FIRST(HALVES), SWIZZLED}, false},
    [TRTLLM_UNSHUFFLED] = {{TRTLLM, SWIZZLED}, {UP_FIRST(1), SWIZZLED}, true},
    [CUTLASS_UNSWIZZLED] = {{UP_FIRST(HALVES), SWIZZLED}, {UP_FIRST(HALVES)}, false},
    [CUTEDSL_UNSWIZZLED] = {{UP_FIRST(64), SWIZZLED}, {UP_FIRST(64)}, false},
};

/* False if the order does not fit that many rows. */
static bool settle(moebit_arrangement *order, bool gated, int64_t rows)
{
    order->group = !gated ? 0 : order->group == HALVES ? rows / 2 : order->group;
    return rows % moebit_most(2 * order->group, 1) == 0 &&
           rows % moebit_most(order->shuffle, 1) == 0;
}

/* What is read outside the scales that there are is taken as zero. */
static void misread_scales(const mistake *made, moebit_tensor right, moebit_tensor read)
{
    int64_t rows = right.shape[0], cols = right.shape[1];
    for (int64_t row = 0; row < rows; row++) {
        uint8_t *to = (uint8_t *)read.data + moebit_arranged_source(&made->read, rows, row) * cols;
        for (int64_t col = 0; col < cols; col++) {
            int64_t at = made->given.swizzle
                             ? row * cols + col
                             : moebit_scale_place(made->read.swizzle, rows, cols, row, col);
            if (at < rows * cols)
                to[col] =
                    ((const uint8_t *)
                         right.data)[moebit_arranged_source(&made->given, rows, at / cols) * cols +
                                     at % cols];
        }
    }
}

static void misread_rows(const mistake *made, moebit_tensor right, moebit_tensor read)
{
    int64_t rows = right.shape[0], bytes = (int64_t)moebit_count_bytes(&right) / rows;
    for (int64_t row = 0; row < rows; row++)
        memcpy((char *)read.data + moebit_arranged_source(&made->read, rows, row) * bytes,
               (char *)right.data + moebit_arranged_source(&made->given, rows, row) * bytes,
               (size_t)bytes);
}

static bool misread(moebit_recomputation *run, const mistake *made, const char *name,
                    void (*each)(const mistake *, moebit_tensor, moebit_tensor))
{
    moebit_tensor read;
    const bool *used = NULL;
    moebit_tensor right = moebit_edit_experts(run, name, &read, &used);
    for (int64_t expert = 0; right.data && expert < right.shape[0]; expert++)
        if (used[expert])
            each(made, moebit_matrix_of(right, expert), moebit_matrix_of(read, expert));
    return right.data != NULL;
}

static bool misload(moebit_recomputation *run)
{
    const moebit_file *inputs = run->inputs;
    bool first = moebit_in_first_half(run);
    const char *codes = first ? "w13" : "w2", *scales = first ? "w13_scale" : "w2_scale";
    if (!run->judge->layer || moebit_choice_key(inputs, "weight_layout", "weight_layout", 0) ||
        moebit_choice_key(inputs, "w13_layout", "weight_layout", 0) ||
        moebit_choice_key(inputs, "scale_layout", "scale_layout", 0))
        return false;
    mistake made = mistakes[(int)moebit_parameter_of(run)];
    bool gated = first && moebit_is_gated(moebit_choice_key(inputs, "activation", "activation", 0));
    int64_t rows = moebit_input(run, codes).shape[1];
    if (!settle(&made.read, gated, rows) || !settle(&made.given, gated, rows))
        return false;
    bool changed = moebit_dtype_size(moebit_input(run, scales).dtype) == 1 &&
                   misread(run, &made, scales, misread_scales);
    return (made.codes_too && misread(run, &made, codes, misread_rows)) || changed;
}

/* clang-format off */
#define FORM(id, steps, mistake, text) \
    {id, steps, misload, NULL, mistake, text, \
     MOEBIT_FAULT_COSTLY | MOEBIT_FAULT_WHOLE | MOEBIT_FAULT_RESCALES}
#define EACH(mistake, text) \
    FORM("L3", MOEBIT_GEMMS, mistake, "the weights' block scales " text), \
    FORM("L3", MOEBIT_AT(GEMM1), mistake, "w13's block scales " text)
#define EACH_AND_W2(mistake, text) \
    EACH(mistake, text), FORM("L3", MOEBIT_AT(GEMM2), mistake, "w2's block scales " text)

const moebit_fault_model moebit_kernel_layout_faults[] = {
    EACH_AND_W2(TRTLLM_UNSWIZZLED, "have TRT-LLM's row shuffle, but not its swizzle"),
    EACH_AND_W2(TRTLLM_EXCHANGED_ONLY, "have neither TRT-LLM's row shuffle nor its swizzle"),
    EACH(TRTLLM_UNTOUCHED, "are as in the checkpoint, but are read in TRT-LLM's layout"),
    EACH_AND_W2(TRTLLM_UNSHUFFLED_SCALES, "have TRT-LLM's swizzle, but not its row shuffle"),
    EACH(TRTLLM_SWIZZLED_ONLY, "have TRT-LLM's swizzle, but not its order of rows"),
    EACH(CUTLASS_UNSWIZZLED, "have CUTLASS's order of rows, but not its swizzle"),
    EACH(CUTEDSL_UNSWIZZLED, "have CuteDSL's order of rows, but not its swizzle"),
    {"L6", MOEBIT_GEMMS, misload, NULL, TRTLLM_UNSHUFFLED, "the weights lack TRT-LLM's row shuffle",
     MOEBIT_FAULT_COSTLY | MOEBIT_FAULT_WHOLE | MOEBIT_FAULT_GROSS},
    {0},
};
/* clang-format on */
