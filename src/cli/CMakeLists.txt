attnkit_require(CLI11 VERSION 2.1 TARGET CLI11::CLI11 DEBIAN libcli11-dev
  URL https://github.com/CLIUtils/CLI11/archive/refs/tags/v2.4.2.tar.gz)

find_package(OpenMP REQUIRED COMPONENTS CXX)

add_executable(attnkit_cli
  bench/attention_workload.cpp
  bench/bench.cpp
  bench/cases.cpp
  bench/data.cpp
  bench/layer_workload.cpp
  bench/machine.cpp
  bench/measure.cpp
  bench/op_workload.cpp
  bench/report.cpp
  bench/sparse_data.cpp
  bench/sparse_layer_workload.cpp
  bench/sparse_workload.cpp
  bench/static_workload.cpp
  bench/sweep.cpp
  bench/sweep_calls.cpp
  check.cpp
  check_sparse.cpp
  check_table.cpp
  feed.cpp
  feed_static.cpp
  info.cpp
  launch.cpp
  main.cpp
  run.cpp)
set_target_properties(attnkit_cli PROPERTIES OUTPUT_NAME attnkit)
target_link_libraries(attnkit_cli PRIVATE attnkit attnkit_internal CLI11::CLI11
  nlohmann_json::nlohmann_json OpenMP::OpenMP_CXX)
# Arguments, plans and reports need no speed, and their libraries are slow to optimise.
set_source_files_properties(main.cpp bench/report.cpp bench/sweep.cpp
  PROPERTIES COMPILE_OPTIONS -O0)
