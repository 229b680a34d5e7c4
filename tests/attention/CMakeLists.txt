attnkit_add_test(attnkit_attention_tests
  attention_cases_test.cpp
  attention_rig.cpp
  bad_arguments_test.cpp
  formula_test.cpp
  hard_cases_test.cpp
  paging.cpp
  prepare_cases_test.cpp
  prepare_rig.cpp)
target_link_libraries(attnkit_attention_tests PRIVATE attnkit_test_support)
