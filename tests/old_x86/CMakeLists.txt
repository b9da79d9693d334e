# QEMU stops at any instruction that the emulated processor lacks.
if(NOT MOEBIT_X86_KERNELS OR NOT MOEBIT_TOOLS OR NOT MOEBIT_PLAIN_BUILD)
  return()
endif()
find_program(MOEBIT_QEMU_X86 qemu-x86_64)
if(NOT MOEBIT_QEMU_X86)
  message(STATUS "moebit: no tests on old processors, since QEMU is missing (qemu-user)")
  return()
endif()

# Opteron_G1 is the first x86-64, with nothing after SSE2.
add_test(NAME old_x86_hashes COMMAND ${MOEBIT_QEMU_X86} -cpu Opteron_G1
  $<TARGET_FILE:test_hashes> check ${PROJECT_SOURCE_DIR}/tests/frozen/hashes.txt cpu auto)
add_test(NAME old_x86_dispatch
  COMMAND sh ${CMAKE_CURRENT_SOURCE_DIR}/dispatch.sh ${MOEBIT_QEMU_X86} $<TARGET_FILE:moebit_cli>)
