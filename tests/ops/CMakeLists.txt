attnkit_add_test(attnkit_ops_tests
  bad_arguments_test.cpp
  core_types_test.cpp
  gated_norm_test.cpp
  hard_cases_test.cpp
  large_offsets_test.cpp
  linear_test.cpp
  reference_test.cpp
  rig.cpp
  runner.cpp
  scenario_test.cpp
  scenarios.cpp
  values.cpp
  workspace_test.cpp)
target_link_libraries(attnkit_ops_tests PRIVATE attnkit_test_support)
