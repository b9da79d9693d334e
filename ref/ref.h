/* The reference backend: one obvious loop nest per stage. The cpu backend starts from its table
 * and shares out its routing of a token among threads. */
#ifndef MOEBIT_REF_REF_H
#define MOEBIT_REF_REF_H

#include "common/runtime/context.h"

#define FOR_EACH_POSITION(job)                      \
    for (int64_t row = 0; row < (job)->rows; row++) \
        for (int64_t col = 0; col < (job)->cols; col++)

void moebit_ref_memory(moebit_backend_table *table);
void moebit_ref_evaluate(moebit_context *context, const moebit_evaluate_job *job);
void moebit_ref_amax(moebit_context *context, const moebit_amax_job *job);
void moebit_ref_quantize(moebit_context *context, const moebit_quantize_job *job);
void moebit_ref_dequantize(moebit_context *context, const moebit_dequantize_job *job);
void moebit_ref_arrange(moebit_context *context, const moebit_arrange_job *job);
void moebit_ref_permute_rows(moebit_context *context, const moebit_permute_rows_job *job);
void moebit_ref_pack_topk(moebit_context *context, const moebit_pack_topk_job *job);
void moebit_ref_slots(moebit_context *context, const moebit_slots_job *job);
void moebit_ref_mask(moebit_context *context, const moebit_mask_job *job);
void moebit_ref_add_part(moebit_context *context, const moebit_add_part_job *job);
void moebit_ref_gate_up(moebit_context *context, const moebit_gate_up_job *job);
void moebit_ref_activate(moebit_context *context, const moebit_activate_job *job);
void moebit_ref_down(moebit_context *context, const moebit_down_job *job);
void moebit_ref_finalize(moebit_context *context, const moebit_finalize_job *job);
void moebit_ref_route(moebit_context *context, const moebit_route_job *job);
void moebit_ref_permute(moebit_context *context, const moebit_permute_job *job);
void moebit_ref_gemm(moebit_context *context, const moebit_gemm_job *job);
void moebit_ref_norm(moebit_context *context, const moebit_norm_job *job);

/* `scratch` holds moebit_route_scratch() floats. */
void moebit_ref_route_token(const moebit_route_job *job, int64_t token, float *scratch);

/* Adds 32 lanes as a warp does, by offsets 16, 8, ... 1 or the other way round. */
static inline float moebit_ref_butterfly(float lanes[MOEBIT_WARP], bool near_first)
{
    if (near_first) {
        for (int offset = 1; offset < MOEBIT_WARP; offset *= 2)
            for (int lane = 0; lane < MOEBIT_WARP; lane += 2 * offset)
                lanes[lane] += lanes[lane + offset];
    } else {
        for (int offset = MOEBIT_WARP / 2; offset > 0; offset /= 2)
            for (int lane = 0; lane < offset; lane++)
                lanes[lane] += lanes[lane + offset];
    }
    return lanes[0];
}

#endif
