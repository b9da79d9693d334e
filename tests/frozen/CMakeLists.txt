# What must not change unnoticed: the bits of results, the binary interface, and what old files mean.
if(NOT MOEBIT_TOOLS)
  return()
endif()

# Each is named, since `check` skips a file in a folder if it does not take it for a case.
foreach(release 1.0 1.1)
  file(GLOB files CONFIGURE_DEPENDS files-${release}/*.safetensors)
  string(REPLACE . _ name files_${release})
  add_test(NAME ${name} COMMAND moebit_cli check --exact ${files})
endforeach()

set(stored ${CMAKE_CURRENT_SOURCE_DIR}/hashes.txt)
add_executable(test_hashes hashes.c)
target_link_libraries(test_hashes PRIVATE moebit_tools_static moebit_tools_options)

function(add_hashes_test name backend isa)
  add_test(NAME hashes_${name} COMMAND test_hashes check ${stored} ${backend} ${isa})
  set_tests_properties(hashes_${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 900)
endfunction()
add_hashes_test(ref ref auto)
add_hashes_test(portable cpu c)
if(MOEBIT_X86_KERNELS)
  add_hashes_test(avx2 cpu avx2)
  add_hashes_test(avx512 cpu avx512)
endif()
if(MOEBIT_HAVE_CUDA)
  add_hashes_test(cuda cuda auto)
endif()

# The layouts are those of 64-bit Linux, and a sanitizer adds symbols of its own.
find_package(Python3 3.9 QUIET COMPONENTS Interpreter)
if(NOT Python3_FOUND OR NOT CMAKE_SIZEOF_VOID_P EQUAL 8 OR NOT MOEBIT_PLAIN_BUILD)
  return()
endif()
set(script Python3::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/interface.py)
set(subjects ${CMAKE_C_COMPILER} $<TARGET_FILE:moebit> $<TARGET_FILE:moebit_tools>)
add_test(NAME interface COMMAND ${script} check ${subjects})

add_custom_target(record VERBATIM
  COMMAND test_hashes record ${stored} ref auto
  COMMAND ${script} record ${subjects})
