attnkit_add_test(attnkit_layers_tests
  checkpoint_test.cpp
  config_test.cpp
  fixtures.cpp
  forward_test.cpp
  weights_test.cpp)
target_link_libraries(attnkit_layers_tests PRIVATE attnkit_test_support)

if(TARGET attnkit_cli)
  target_sources(attnkit_layers_tests PRIVATE cli_test.cpp)
  add_dependencies(attnkit_layers_tests attnkit_cli)
endif()
