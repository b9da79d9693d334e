if(NOT MOEBIT_TOOLS)
  return()
endif()

foreach(name strict kinds)
  moebit_add_test(inputs_${name} SOURCES test_${name}.c LIBRARIES test_cases)
endforeach()
