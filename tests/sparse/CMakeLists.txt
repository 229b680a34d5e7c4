attnkit_add_test(attnkit_sparse_tests
  attention_test.cpp
  bad_arguments_test.cpp
  compare.cpp
  dense_test.cpp
  prepare_test.cpp
  rig.cpp
  select_test.cpp)
target_link_libraries(attnkit_sparse_tests PRIVATE attnkit_test_paging)
