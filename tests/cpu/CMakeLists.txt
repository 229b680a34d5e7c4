attnkit_add_test(attnkit_cpu_tests
  attention_test.cpp
  float_mode_test.cpp
  invariance_test.cpp
  linear_test.cpp
  math_test.cpp
  targets_test.cpp
  threads_test.cpp)
target_link_libraries(attnkit_cpu_tests PRIVATE
  attnkit_attention_rig attnkit_ops_rig attnkit_highway OpenMP::OpenMP_CXX)
