if(NOT MOEBIT_TOOLS)
  return()
endif()

foreach(name generate kinds strict)
  moebit_add_test(generate_${name} SOURCES test_${name}.c LIBRARIES test_cases)
endforeach()
