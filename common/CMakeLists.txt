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
  placement.c
  presets.c
  quantize.c
  quantized.c
  rebalance.c
  replicas.c
  route.c
  tensor.c
  terms.c
  terms_read.c
  view.c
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
