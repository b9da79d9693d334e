# Each target is built as replay_NAME, which CTest runs on its corpus, and with MOEBIT_FUZZ also as
# the libFuzzer program fuzz_NAME. `make fuzz` sets the compiler and its flags.
option(MOEBIT_FUZZ "Build the libFuzzer programs (needs Clang)" OFF)

add_library(fuzz_support STATIC fuzz.c second_opinion.c)
target_link_libraries(fuzz_support PUBLIC moebit_tools_static test_oracle moebit_tools_options)
add_library(fuzz_replay OBJECT replay.c)
target_link_libraries(fuzz_replay PUBLIC fuzz_support)
add_custom_target(fuzzers)

foreach(name case dot judge layout moe quantize route safetensors sums)
  add_executable(replay_${name} targets/${name}.c)
  target_link_libraries(replay_${name} PRIVATE fuzz_replay)
  file(GLOB corpus CONFIGURE_DEPENDS corpus/${name}/*)
  add_test(NAME fuzz_${name} COMMAND replay_${name} ${corpus})
  if(MOEBIT_FUZZ)
    add_executable(fuzz_${name} targets/${name}.c)
    target_link_libraries(fuzz_${name} PRIVATE fuzz_support)
    target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
    add_dependencies(fuzzers fuzz_${name})
  endif()
endforeach()

# Tracing every comparison of scalar arithmetic takes most of the time, and guides nothing.
if(MOEBIT_FUZZ)
  foreach(part moebit_ref moebit_cpu_c test_oracle test_support)
    target_compile_options(${part} PRIVATE -fno-sanitize-coverage=trace-cmp)
  endforeach()
endif()
