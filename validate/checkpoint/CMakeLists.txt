target_sources(moebit_validate PRIVATE
  calibrate.c
  compare.c
  compare_addends.c
  compare_matrices.c
  compare_scales.c
  defects.c
  import.c
  lint.c
  matrices.c
  plan.c
  scales.c
  weights.c)
