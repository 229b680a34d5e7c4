find_package(OpenMP REQUIRED COMPONENTS CXX)
target_sources(attnkit PRIVATE backend.cpp causal_conv.cpp delta_rule.cpp gated_norm.cpp linear.cpp)
target_link_libraries(attnkit PRIVATE OpenMP::OpenMP_CXX)
