attnkit_add_test(attnkit_parallel_tests
  communicator_test.cpp
  failure_test.cpp
  modes_test.cpp
  ranks.cpp
  traffic_test.cpp)
target_link_libraries(attnkit_parallel_tests PRIVATE attnkit_layer_fixtures ${CMAKE_DL_LIBS})
