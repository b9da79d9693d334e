#include "ref/ref.h"

#include <stdio.h>

#define REF_CHUNK_TOKENS 1024

static void open_ref(moebit_context *context)
{
    context->config.threads = 1;
    context->config.isa = MOEBIT_ISA_C;
    (void)snprintf(context->description, sizeof context->description, "portable C reference");
}

void moebit_ref_backend(moebit_backend_table *table)
{
    *table = (moebit_backend_table){
        .open = open_ref,
        .chunk_tokens = REF_CHUNK_TOKENS,
        .evaluate = moebit_ref_evaluate,
        .amax = moebit_ref_amax,
        .quantize = moebit_ref_quantize,
        .dequantize = moebit_ref_dequantize,
        .arrange = moebit_ref_arrange,
        .permute_rows = moebit_ref_permute_rows,
        .pack_topk = moebit_ref_pack_topk,
        .slots = moebit_ref_slots,
        .mask = moebit_ref_mask,
        .add_part = moebit_ref_add_part,
        .gate_up = moebit_ref_gate_up,
        .activate = moebit_ref_activate,
        .down = moebit_ref_down,
        .finalize = moebit_ref_finalize,
        .route = moebit_ref_route,
        .permute = moebit_ref_permute,
        .gemm = moebit_ref_gemm,
        .norm = moebit_ref_norm,
    };
    moebit_ref_memory(table);
}
