if(NOT MOEBIT_HAVE_CUDA)
  return()
endif()

set_source_files_properties(test_layouts.cu twins.cu PROPERTIES COMPILE_OPTIONS "${MOEBIT_CUDA_PORTABLE}")
set_source_files_properties(test_misuse.cu PROPERTIES COMPILE_OPTIONS "${MOEBIT_CUDA_TWINS}")
moebit_add_test(cuda_layouts SOURCES test_layouts.cu)
moebit_add_test(cuda_first_use SOURCES test_first_use.c LIBRARIES test_support)
moebit_add_test(cuda_tuned SOURCES test_tuned.c LIBRARIES test_support CUDA::toolkit)
if(twins IN_LIST cuda_archs)
  moebit_add_test(cuda_misuse SOURCES test_misuse.cu)
  moebit_add_test(cuda_twins SOURCES test_twins.c twins.cu LIBRARIES test_support CUDA::toolkit)
endif()

if(MOEBIT_HAVE_BLACKWELL AND MOEBIT_CUDA_ARCHS STREQUAL "all")
  add_test(NAME cuda_binary COMMAND sh ${CMAKE_CURRENT_SOURCE_DIR}/test_binary.sh
    $<TARGET_FILE:moebit> ${CUDAToolkit_BIN_DIR})
  set_tests_properties(cuda_binary PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 900)
endif()
