add_library(attnkit_layer_fixtures STATIC fixtures.cpp)
target_link_libraries(attnkit_layer_fixtures PUBLIC attnkit_test_support)

attnkit_add_test(attnkit_layers_tests
  capi_test.cpp
  checkpoint_test.cpp
  config_test.cpp
  example_test.cpp
  forward_test.cpp
  inkling_test.cpp
  sequence_pool_test.cpp
  sparse_fixtures.cpp
  sparse_mla_model_test.cpp
  sparse_mla_test.cpp
  weights_test.cpp)
target_link_libraries(attnkit_layers_tests PRIVATE attnkit_layer_fixtures)

if(TARGET attnkit_cli)
  target_sources(attnkit_layers_tests PRIVATE cli_test.cpp)
  add_dependencies(attnkit_layers_tests attnkit_cli)
endif()

add_executable(prefill_then_decode ${PROJECT_SOURCE_DIR}/examples/prefill_then_decode.cpp)
target_link_libraries(prefill_then_decode PRIVATE attnkit::attnkit)
add_dependencies(attnkit_layers_tests prefill_then_decode)
