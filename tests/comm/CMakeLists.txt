add_library(test_world STATIC world.c)
target_link_libraries(test_world PUBLIC test_support)
target_compile_definitions(test_world PUBLIC _POSIX_C_SOURCE=200809L)

moebit_add_test(comm LIBRARIES test_world ARGS cpu 8 emulated
  SOURCES all_to_all.c costs.c finalize_args.c fused_forms.c hybrid.c main.c redundant.c refusals.c
    rounds.c schemes.c split.c)
moebit_add_test(comm_lost SOURCES lost_rank.c LIBRARIES test_world ARGS cpu 3 emulated)
moebit_add_test(comm_memory SOURCES memory.c LIBRARIES test_allocations ARGS cpu callback)
moebit_add_test(comm_window_lock SOURCES window_lock.c LIBRARIES test_world)

if(MOEBIT_TOOLS)
  moebit_add_test(comm_drawn SOURCES drawn.c LIBRARIES test_cases)
endif()

# The same programs in other worlds. Open MPI must be told that it may run as root and on few cores.
# Keeping it to shared memory saves the search for networks.
function(add_world name)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 900 ENVIRONMENT
    "OMP_NUM_THREADS=1;OMPI_ALLOW_RUN_AS_ROOT=1;OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1;\
OMPI_MCA_rmaps_base_oversubscribe=1;PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe;\
OMPI_MCA_pml=ob1;OMPI_MCA_btl=self,vader;OMPI_MCA_oob_tcp_if_include=lo")
endfunction()

add_world(comm_alone test_comm cpu 1 emulated)
add_world(comm_callback test_comm ref fork=2 callback all_to_all hybrid refusals)
add_world(comm_lost_callback test_comm_lost cpu fork=3 callback)
if(MOEBIT_HAVE_CUDA)
  moebit_add_test(comm_cuda_graphs SOURCES graphs.c LIBRARIES test_support CUDA::toolkit)
  moebit_add_test(comm_nccl_blocking SOURCES nccl_blocking.c LIBRARIES test_world)
  add_world(comm_cuda test_comm cuda 1,3,8 emulated)
  foreach(transport callback peer nccl)
    add_world(comm_cuda_${transport} test_comm cuda fork=2 ${transport})
    add_world(comm_lost_cuda_${transport} test_comm_lost cuda fork=3 ${transport})
    add_world(comm_memory_cuda_${transport} test_comm_memory cuda ${transport})
  endforeach()
endif()

find_program(MOEBIT_MPIRUN mpirun)
if(NOT MOEBIT_MPIRUN)
  message(STATUS "moebit: no tests under MPI, since mpirun is missing (openmpi-bin)")
  return()
endif()
foreach(ranks 2 3 4)
  add_world(comm_mpi_${ranks} ${MOEBIT_MPIRUN} -n ${ranks} $<TARGET_FILE:test_comm> cpu mpirun mpi)
endforeach()
find_package(Threads REQUIRED)
add_executable(test_comm_mpi_threads mpi_threads.c)
target_link_libraries(test_comm_mpi_threads PRIVATE test_world Threads::Threads)
foreach(level 1 2)
  add_world(comm_mpi_level_${level}
    ${MOEBIT_MPIRUN} -n 2 $<TARGET_FILE:test_comm_mpi_threads> ${level})
endforeach()
add_world(comm_memory_mpi ${MOEBIT_MPIRUN} -n 1 $<TARGET_FILE:test_comm_memory> cpu mpi)
# mpirun itself fails, since a rank leaves without finalizing.
add_world(comm_lost_mpi ${MOEBIT_MPIRUN} -n 2 $<TARGET_FILE:test_comm_lost> cpu mpirun mpi)
set_tests_properties(comm_lost_mpi PROPERTIES PASS_REGULAR_EXPRESSION "PASSED  . 1 test")
if(MOEBIT_TOOLS)
  add_world(comm_command
    sh ${CMAKE_CURRENT_SOURCE_DIR}/command.sh $<TARGET_FILE:moebit_cli> ${MOEBIT_MPIRUN})
endif()
