/* The registry's entries, and what the layer shares with its stages. */
#ifndef MOEBIT_VALIDATE_OPS_H
#define MOEBIT_VALIDATE_OPS_H

#include "common/options/formats.h"
#include "common/options/layouts.h"
#include "validate/case/runner.h"
#include "validate/generate/generator.h"

extern const moebit_operation moebit_evaluate_operation, moebit_quantize_operation,
    moebit_dequantize_operation, moebit_swizzle_operation, moebit_unswizzle_operation,
    moebit_weights_operation, moebit_restore_weights_operation, moebit_pack_topk_operation,
    moebit_unpack_topk_operation, moebit_permute_operation, moebit_permute_rows_operation,
    moebit_unpermute_rows_operation, moebit_tile_operation, moebit_dot_operation,
    moebit_route_operation, moebit_norm_operation, moebit_finalize_operation, moebit_moe_operation,
    moebit_replicas_operation, moebit_rebalance_operation;

#define MOEBIT_FORMAT_BIT(name) MOEBIT_BIT(MOEBIT_FORMAT_##name)
#define MOEBIT_ORDERS (MOEBIT_BIT(MOEBIT_ORDER_BEFORE) | MOEBIT_BIT(MOEBIT_ORDER_AFTER))

/* dequantize.c. Fails the runner if scales that go by columns have the shape of linear ones. */
void moebit_check_scale_axes(moebit_runner *runner, moebit_scale_layout layout,
                             const moebit_tensor *data, const moebit_tensor *scale);

/* weights_layout.c. The block layout is stored as [E, row bytes / 128, R, elements of 128 bytes];
 * this gives such a tensor its plain shape [E, R, K]. */
void moebit_unblock_shape(moebit_tensor *data);

/* Makes drawn tile options fit the layout. Gives what H and I must be multiples of. */
int64_t moebit_fit_weight_layout(const moebit_generator *generator, moebit_weight_layout layout,
                                 moebit_format format, int32_t *epilogue_tile_m,
                                 int32_t *block_bytes);

/* balance.c. The first fails the runner unless there can be that many slots. The second gives the
 * policy's outputs their shapes. */
bool moebit_slots_fit(moebit_runner *runner, int64_t experts, int64_t redundant);
void moebit_shape_replica_tables(moebit_rebalance_args *policy, int64_t experts, int64_t redundant);

/* A physical_to_logical at random, and the two tables that follow from the case's. */
void moebit_make_placement(moebit_generator *generator, int64_t experts, int64_t redundant);
void moebit_make_replica_tables(moebit_generator *generator, int64_t experts, int64_t redundant);

/* route.c. The table's offsets count from a moebit_route_args. */
extern const moebit_field moebit_router_fields[];

void moebit_check_router_keys(moebit_runner *runner, const moebit_route_args *route);

/* Sets top_k and the groups, and adds the logits or a gate for `x`, and the biases. */
void moebit_make_router(moebit_generator *generator, moebit_route_args *route, bool with_gate);

/* finalize.c. The table's offsets count from a moebit_finalize_args. */
extern const moebit_field moebit_finalizer_fields[];

/* Asks for the outputs that apply besides `y`. */
void moebit_finalizer_outputs(moebit_runner *runner, moebit_finalize_args *finalize,
                              moebit_tensor rows);

/* Adds the residual and norm weights that the variant takes. */
void moebit_make_finalizer(moebit_generator *generator, moebit_finalize_args *finalize,
                           int64_t ranks, int64_t slots);

#endif
