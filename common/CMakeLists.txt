add_library(moebit_common OBJECT
  arrange.c
  call.c
  check.c
  choices.c
  chunk.c
  context.c
  dequantize.c
  dot.c
  dot_plan.c
  evaluate.c
  finalize.c
  finalize_check.c
  moe.c
  moe_check.c
  norm.c
  numerics.c
  pack_topk.c
  permute.c
  permute_rows.c
  placement.c
  presets.c
  quantize.c
  quantized.c
  rebalance.c
  replicas.c
  route.c
  scale_layout.c
  tensor.c
  terms.c
  terms_read.c
  tile.c
  version.c
  view.c
  weight_layout.c
  weights.c
  weights_check.c
  weights_matrices.c
  workspace.c)
target_link_libraries(moebit_common PRIVATE moebit_options)
if(MOEBIT_HAVE_CUDA)
  target_compile_definitions(moebit_common PRIVATE MOEBIT_HAVE_CUDA)
endif()
find_library(MOEBIT_LIBM m)
if(MOEBIT_LIBM)
  target_link_libraries(moebit_common PUBLIC m)
endif()
