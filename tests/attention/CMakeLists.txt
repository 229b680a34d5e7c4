add_library(attnkit_test_paging STATIC paging.cpp)
target_link_libraries(attnkit_test_paging PUBLIC attnkit_test_support)
add_library(attnkit_attention_rig STATIC attention_rig.cpp prepare_rig.cpp)
target_link_libraries(attnkit_attention_rig PUBLIC attnkit_test_paging)

attnkit_add_test(attnkit_attention_tests
  attention_cases_test.cpp
  bad_arguments_test.cpp
  formula_test.cpp
  hard_cases_test.cpp
  prepare_cases_test.cpp)
target_link_libraries(attnkit_attention_tests PRIVATE attnkit_attention_rig)
