attnkit_add_test(attnkit_static_tests decoding_test.cpp layer_test.cpp manager_test.cpp
  ../support/allocations.cpp)
target_link_libraries(attnkit_static_tests PRIVATE attnkit_test_support)
