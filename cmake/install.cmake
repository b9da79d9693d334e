# What the shared libraries export, and what `cmake --install` gives, in the components Runtime,
# Development and Command.
include(CheckLinkerFlag)

set(shared_libraries moebit)
set(static_libraries moebit_static)
if(MOEBIT_TOOLS)
  list(APPEND shared_libraries moebit_tools)
  list(APPEND static_libraries moebit_tools_static)
endif()

set(exports ${CMAKE_CURRENT_LIST_DIR}/exports.map)
check_linker_flag(C "LINKER:--version-script=${exports}" MOEBIT_HAVE_VERSION_SCRIPT)
if(MOEBIT_HAVE_VERSION_SCRIPT)
  set_property(TARGET ${shared_libraries} APPEND PROPERTY
    LINK_OPTIONS "LINKER:--version-script=${exports}")
  set_property(TARGET ${shared_libraries} APPEND PROPERTY LINK_DEPENDS ${exports})
endif()

option(MOEBIT_INSTALL "Generate the rules of cmake --install" ${PROJECT_IS_TOP_LEVEL})
if(NOT MOEBIT_INSTALL)
  return()
endif()
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# What a program must link beside libmoebit.a, for CMake and for pkg-config.
set(system_libraries m ${CMAKE_DL_LIBS})
set(static_flags "")
set(static_targets "")
get_target_property(uses_openmp moebit_openmp INTERFACE_LINK_LIBRARIES)
if(uses_openmp)
  list(APPEND static_flags ${OpenMP_C_FLAGS})
  list(APPEND static_targets moebit::openmp)
endif()
if(MOEBIT_HAVE_CUDA)
  list(APPEND system_libraries stdc++ pthread rt)
  get_target_property(cudart CUDA::cudart_static IMPORTED_LOCATION)
  cmake_path(GET cudart PARENT_PATH cudart_folder)
  list(APPEND static_flags -L${cudart_folder} -lcudart_static)
  list(APPEND static_targets CUDA::cudart_static)
endif()
list(APPEND static_targets ${system_libraries})
list(TRANSFORM system_libraries PREPEND -l)
list(APPEND static_flags ${system_libraries})
list(JOIN static_flags " " static_flags)

# In the build tree, an archive's dependencies are object libraries, which are not installed.
function(moebit_link_when_installed library)
  get_target_property(in_build ${library} INTERFACE_LINK_LIBRARIES)
  list(TRANSFORM in_build REPLACE "^.+$" "$<BUILD_INTERFACE:\\0>")
  list(TRANSFORM ARGN REPLACE "^.+$" "$<INSTALL_INTERFACE:\\0>" OUTPUT_VARIABLE installed)
  set_property(TARGET ${library} PROPERTY INTERFACE_LINK_LIBRARIES ${in_build} ${installed})
endfunction()
moebit_link_when_installed(moebit_static ${static_targets})
if(MOEBIT_TOOLS)
  moebit_link_when_installed(moebit_tools_static moebit::moebit_static moebit::jansson)
  set_property(TARGET moebit_tools APPEND PROPERTY INSTALL_RPATH "$ORIGIN")
  install(TARGETS moebit_cli RUNTIME COMPONENT Command)
endif()

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/moebit)
foreach(kind shared static)
  install(TARGETS ${${kind}_libraries} EXPORT moebit-${kind}
    LIBRARY COMPONENT Runtime NAMELINK_COMPONENT Development
    ARCHIVE COMPONENT Development
    INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  install(EXPORT moebit-${kind} NAMESPACE moebit:: DESTINATION ${package_folder}
    COMPONENT Development)
endforeach()
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/moebit TYPE INCLUDE COMPONENT Development)
install(FILES ${PROJECT_SOURCE_DIR}/LICENSE TYPE DOC COMPONENT Runtime)

set(generated ${PROJECT_BINARY_DIR}/package)
configure_file(${CMAKE_CURRENT_LIST_DIR}/moebit-config.cmake.in ${generated}/moebit-config.cmake @ONLY)
write_basic_package_version_file(${generated}/moebit-config-version.cmake
  COMPATIBILITY SameMajorVersion)
install(FILES ${generated}/moebit-config.cmake ${generated}/moebit-config-version.cmake
  DESTINATION ${package_folder} COMPONENT Development)

# Paths start from the .pc file, so that `--prefix` and a moved installation work.
cmake_path(RELATIVE_PATH CMAKE_INSTALL_FULL_INCLUDEDIR
  BASE_DIRECTORY ${CMAKE_INSTALL_FULL_LIBDIR} OUTPUT_VARIABLE headers_from_libraries)
foreach(library IN LISTS shared_libraries)
  configure_file(${CMAKE_CURRENT_LIST_DIR}/${library}.pc.in ${generated}/${library}.pc @ONLY)
  install(FILES ${generated}/${library}.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig
    COMPONENT Development)
endforeach()
