if(NOT MOEBIT_TOOLS)
  return()
endif()

set(command_sources args.c print.c probe.c settings.c)
list(TRANSFORM command_sources PREPEND ${PROJECT_SOURCE_DIR}/cli/)
moebit_add_test(probe_identify SOURCES test_identify.c simulation.c
  LIBRARIES moebit_probe test_cases)
moebit_add_test(probe_command SOURCES test_command.c simulation.c ${command_sources}
  LIBRARIES moebit_probe test_cases)

add_test(NAME probe_without_gpu
  COMMAND sh -c "CUDA_VISIBLE_DEVICES= \"$0\" probe -o absent; test $? = 3 -a ! -e absent"
          $<TARGET_FILE:moebit_cli>)
moebit_add_gpu_command_test(probe_cuda probe --twins -o recordings)
