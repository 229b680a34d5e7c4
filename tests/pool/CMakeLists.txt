attnkit_add_test(attnkit_pool_tests
  invariance_test.cpp
  models.cpp
  reuse_test.cpp
  safety_test.cpp
  schedule_test.cpp
  ../support/allocations.cpp)
target_link_libraries(attnkit_pool_tests PRIVATE attnkit_layer_fixtures)
