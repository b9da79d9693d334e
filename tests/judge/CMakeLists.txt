if(NOT MOEBIT_TOOLS)
  return()
endif()

add_library(test_kernel STATIC kernel.c kernel_formats.c kernel_layer.c kernel_ranks.c verdicts.c)
target_link_libraries(test_kernel PUBLIC test_cases)

moebit_add_test(judge_mutations SOURCES test_mutations.c LIBRARIES test_kernel)
moebit_add_test(judge SOURCES test_judge.c LIBRARIES test_kernel)
moebit_add_test(judge_ranks SOURCES test_ranks.c LIBRARIES test_kernel)
moebit_add_test(judge_evidence SOURCES test_evidence.c LIBRARIES test_kernel)
moebit_add_test(judge_reported SOURCES test_reported.c LIBRARIES test_kernel)
