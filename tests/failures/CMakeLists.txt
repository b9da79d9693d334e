if(NOT MOEBIT_TOOLS)
  return()
endif()

# The command's own objects, over a simulated GPU for `probe`.
get_target_property(command_libraries moebit_cli LINK_LIBRARIES)
list(REMOVE_ITEM command_libraries moebit_probe_gpu)
find_package(Threads REQUIRED)
add_library(test_command_inside OBJECT command.c ../checkpoint/tiny_model.c ../probe/simulation.c)
target_compile_definitions(test_command_inside PRIVATE MOEBIT_COMMAND="")
target_link_libraries(test_command_inside PUBLIC test_cases test_oracle ${command_libraries})
target_link_options(test_command_inside INTERFACE LINKER:--wrap=main)
foreach(name disk memory)
  moebit_add_test(failures_${name} SOURCES test_${name}.c $<TARGET_OBJECTS:moebit_cli>
    LIBRARIES test_command_inside test_allocations)
endforeach()
foreach(name open64 close write fsync linkat rename)
  target_link_options(test_failures_disk PRIVATE LINKER:--wrap=${name})
endforeach()

if(MOEBIT_HAVE_CUDA)
  moebit_add_test(failures_cuda SOURCES test_cuda.c $<TARGET_OBJECTS:moebit_cli>
    LIBRARIES test_command_inside test_allocations CUDA::toolkit)
  foreach(name GetDevice StreamSynchronize LaunchKernelExC FuncSetAttribute MemcpyAsync MemsetAsync
               Malloc Free)
    target_link_options(test_failures_cuda PRIVATE LINKER:--wrap=cuda${name})
  endforeach()
endif()
