find_package(OpenMP REQUIRED COMPONENTS CXX)
target_sources(attnkit PRIVATE backend.cpp causal_conv.cpp delta_rule.cpp gated_norm.cpp
  inkling_prepare.cpp linear.cpp paged_attention.cpp sparse_attention.cpp sparse_prepare.cpp
  sparse_select.cpp static_attention.cpp)
target_link_libraries(attnkit PRIVATE OpenMP::OpenMP_CXX)
