/* What a backend provides.
 *
 * A job describes one stage, with its arguments checked and its options resolved. Where a job has
 * `rows` and `cols`, its `_at` function defines the result at each such position, in any order.
 * A stage reports a failure through moebit_fail(). */
#ifndef MOEBIT_COMMON_RUNTIME_BACKEND_H
#define MOEBIT_COMMON_RUNTIME_BACKEND_H

#include "common/jobs/evaluate.h"
#include "common/jobs/experts.h"
#include "common/jobs/finalize.h"
#include "common/jobs/gemm.h"
#include "common/jobs/layout.h"
#include "common/jobs/norm.h"
#include "common/jobs/partial_sums.h"
#include "common/jobs/quantize.h"
#include "common/jobs/route.h"
#include "common/jobs/slots.h"
#include "moebit/context.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The stages of the layer from routing to GEMM2's rows, for one chunk of tokens. A backend that
 * fuses them owes the outputs of `slots` and `down`; every buffer in between is unset. */
typedef struct moebit_layer {
    bool routed; /* `route` runs, and `slots` reads its outputs */
    moebit_route_job route;
    moebit_slots_job slots;
    moebit_quantize_job quantize; /* if the tokens come quantized, only `out` is set */
    bool quantized;
    moebit_gemm_job gemm1;
    moebit_gate_up_job gate_up;
    moebit_activate_job activate;
    moebit_quantize_job requantize;
    moebit_gemm_job gemm2;
    moebit_down_job down;

    /* What the host knows of the experts' scales, which may lie in device memory. */
    bool folded_raw;
    bool clamps;
} moebit_layer;

typedef struct moebit_backend_table {
    /* `open` settles context->config and sets context->state and context->description. `enter` and
     * `leave` surround every call. All four may be NULL. */
    void (*open)(moebit_context *);
    void (*close)(moebit_context *);
    void (*enter)(moebit_context *);
    void (*leave)(moebit_context *);

    bool device_memory; /* the host cannot address it, and queued work may still be using it */
    int32_t chunk_tokens;
    void *(*alloc)(moebit_context *, size_t bytes); /* NULL after moebit_fail() */
    void (*free)(moebit_context *, void *memory);
    void (*copy)(moebit_context *, void *to, const void *from, size_t bytes); /* in stream order */
    void (*fill)(moebit_context *, void *to, int byte, size_t width, size_t rows, size_t stride);
    void (*synchronize)(moebit_context *); /* may be NULL */

    /* Optional. The bytes of `matrices` in the backend's own layout, or 0 to keep them plain; and
     * the packing of one expert. `gemm` must then take them with any plan. */
    size_t (*packed_bytes)(const moebit_context *, const moebit_matrices *matrices);
    void (*pack)(moebit_context *, const moebit_matrices *, int64_t expert,
                 const moebit_operand *plain);

    /* Called through MOEBIT_RUN. */
    void (*evaluate)(moebit_context *, const moebit_evaluate_job *);
    void (*amax)(moebit_context *, const moebit_amax_job *);
    void (*quantize)(moebit_context *, const moebit_quantize_job *);
    void (*dequantize)(moebit_context *, const moebit_dequantize_job *);
    void (*arrange)(moebit_context *, const moebit_arrange_job *);
    void (*permute_rows)(moebit_context *, const moebit_permute_rows_job *);
    void (*pack_topk)(moebit_context *, const moebit_pack_topk_job *);
    void (*slots)(moebit_context *, const moebit_slots_job *);
    void (*mask)(moebit_context *, const moebit_mask_job *);
    void (*add_part)(moebit_context *, const moebit_add_part_job *);
    void (*gate_up)(moebit_context *, const moebit_gate_up_job *);
    void (*activate)(moebit_context *, const moebit_activate_job *);
    void (*down)(moebit_context *, const moebit_down_job *);
    void (*finalize)(moebit_context *, const moebit_finalize_job *);
    void (*norm)(moebit_context *, const moebit_norm_job *);

    /* Called in both passes of moebit_execute(): these take their scratch with moebit_take(), and
     * touch no memory unless moebit_running(). Fewer tokens must never take more. */
    void (*route)(moebit_context *, const moebit_route_job *);
    void (*permute)(moebit_context *, const moebit_permute_job *);
    void (*gemm)(moebit_context *, const moebit_gemm_job *);
    /* Optional: whether `gemm` takes the job with its split. If not, each part is a job of its own.
     * A backend that has this also takes or declines split sums in `fused_layer`. */
    bool (*splits)(const moebit_context *, const moebit_gemm_job *);
    /* Optional: jobs of one shape side by side, on `streams` unless that is NULL. */
    void (*gemm_shards)(moebit_context *, const moebit_gemm_job *jobs, int32_t count,
                        void *const *streams);
    /* Optional; each returns false, having done nothing, to leave its work to the stages above. */
    bool (*fused_layer)(moebit_context *, const moebit_layer *);
    /* The norm's y is scratch that only the quantizer reads. */
    bool (*fused_norm_quantize)(moebit_context *, const moebit_norm_job *,
                                const moebit_quantize_job *);
    /* The norm's x is the sum's y, which is owed only if `keep_sum`. */
    bool (*fused_finalize_norm)(moebit_context *, const moebit_finalize_job *,
                                const moebit_norm_job *, bool keep_sum);

    /* Optional, for the selftest: calls `note` for each tuned path that the context has, and says
     * whether it was taken since the context was opened. */
    void (*list_paths)(moebit_context *, void (*note)(void *, const char *name, bool taken),
                       void *opaque);
} moebit_backend_table;

/* Each fills the whole table. */
void moebit_ref_backend(moebit_backend_table *table);
void moebit_cpu_backend(moebit_backend_table *table);
void moebit_cuda_backend(moebit_backend_table *table);

#ifdef __cplusplus
}
#endif

#endif
