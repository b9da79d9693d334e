/* The layer's steps before GEMM1, which a backend that fuses the rest may share. */
#ifndef MOEBIT_COMMON_LAYER_ROUTING_H
#define MOEBIT_COMMON_LAYER_ROUTING_H

#include "common/runtime/context.h"

static inline void moebit_run_routing(moebit_context *context, const moebit_layer *layer)
{
    if (layer->routed)
        context->backend.route(context, &layer->route);
    MOEBIT_RUN(context, slots, &layer->slots);
}

/* Tells both GEMMs each expert's routes. */
static inline void moebit_sort_routes(moebit_context *context, moebit_layer *layer)
{
    const moebit_permute_job sort = {
        .tokens = layer->slots.rows,
        .slots = layer->slots.cols,
        .ids = {layer->slots.route_experts, layer->slots.cols, MOEBIT_DTYPE_I32},
        .experts = (int32_t)layer->gemm1.b.experts,
        .tile = 1,
        .offsets = moebit_take(context, layer->gemm1.b.experts + 1, sizeof(int32_t)),
        .sources = moebit_take(context, layer->gemm1.routes, sizeof(int32_t)),
        .source_divisor = 1,
    };
    context->backend.permute(context, &sort);
    layer->gemm1.offsets = layer->gemm2.offsets = sort.offsets;
    layer->gemm1.order = layer->gemm2.order = sort.sources;
}

#endif
