add_library(attnkit_test_support STATIC host_tensors.cpp staging.cpp targets.cpp)
target_link_libraries(attnkit_test_support PUBLIC attnkit_test_options)
# It fills and compares whole pools.
set_source_files_properties(host_tensors.cpp PROPERTIES COMPILE_OPTIONS -O2)
