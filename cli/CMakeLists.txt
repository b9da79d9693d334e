add_subdirectory(../probe ${PROJECT_BINARY_DIR}/probe)

add_executable(moebit_cli
  add.c
  archive.c
  args.c
  bench.c
  bench_exchange.c
  bench_report.c
  check.c
  check_report.c
  checkpoint.c
  child.c
  defects.c
  fuzz.c
  gen.c
  import.c
  info.c
  lint.c
  main.c
  prepared.c
  print.c
  probe.c
  ranks.c
  report.c
  run.c
  selftest.c
  selftest_report.c
  settings.c
  shrink.c
  signals.c
  subject.c
  subject_command.c
  upgrade.c)
find_package(Threads REQUIRED)
target_link_libraries(moebit_cli PRIVATE Threads::Threads
  moebit_tools_options moebit_bench moebit_probe moebit_probe_gpu moebit_tools_static)
set_target_properties(moebit_cli PROPERTIES
  OUTPUT_NAME moebit RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
