add_library(attnkit_ops_rig STATIC rig.cpp route_scenarios.cpp runner.cpp scenarios.cpp values.cpp)
target_link_libraries(attnkit_ops_rig PUBLIC attnkit_test_support)

attnkit_add_test(attnkit_ops_tests
  bad_arguments_test.cpp
  core_types_test.cpp
  gated_norm_test.cpp
  hard_cases_test.cpp
  large_offsets_test.cpp
  linear_test.cpp
  reference_test.cpp
  scenario_test.cpp
  workspace_test.cpp)
target_link_libraries(attnkit_ops_tests PRIVATE attnkit_ops_rig)

attnkit_add_test(attnkit_serving_tests serving_rig.cpp serving_test.cpp)
target_link_libraries(attnkit_serving_tests PRIVATE attnkit_ops_rig)

if(TARGET attnkit_cli)
  attnkit_add_test(attnkit_bench_tests bench_cases_test.cpp
    ${PROJECT_SOURCE_DIR}/src/cli/bench/cases.cpp)
  # The command fails if what it timed does not match the reference.
  add_test(NAME Bench.ChecksWhatItTimes
    COMMAND attnkit_cli bench --device cpu --milliseconds 10
      --filter kda-mixer-decode-b1,gdn-layer-decode-b1)
  add_test(NAME Bench.Sweeps
    COMMAND attnkit_cli bench --device cpu --sweep --filter gdn-k2v2-decode,linear-512x2048)
  set_tests_properties(Bench.Sweeps PROPERTIES
    PASS_REGULAR_EXPRESSION "gdn-k2v2-decode: .* at 1 to .*linear-512x2048: .* at 1 to ")
endif()
