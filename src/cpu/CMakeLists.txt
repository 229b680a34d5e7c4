foreach(part CONTRIB EXAMPLES INSTALL TESTS)
  set(HWY_ENABLE_${part} OFF CACHE BOOL "Part of a downloaded Highway")
endforeach()
attnkit_require(hwy VERSION 1.0.3 TARGET hwy::hwy DEBIAN libhwy-dev
  URL https://github.com/google/highway/archive/refs/tags/1.2.0.tar.gz)
if(NOT TARGET hwy::hwy)
  add_library(hwy::hwy ALIAS hwy)  # only an installed Highway has this name
endif()
find_package(OpenMP REQUIRED COMPONENTS CXX GLOBAL)

# Only Highway's headers are used, so the library needs no libhwy at run time.
add_library(attnkit_highway INTERFACE)
target_include_directories(attnkit_highway SYSTEM INTERFACE
  $<TARGET_PROPERTY:hwy::hwy,INTERFACE_INCLUDE_DIRECTORIES>)

target_sources(attnkit PRIVATE
  attention.cpp
  attention_prepare.cpp
  backend.cpp
  conv.cpp
  delta_rule.cpp
  linear.cpp
  masked_attention.cpp
  norm.cpp
  packed_weights.cpp
  rotate.cpp
  sparse_attention.cpp
  sparse_prepare.cpp
  sparse_select.cpp
  target.cpp
  threads.cpp)
target_link_libraries(attnkit PRIVATE attnkit_highway OpenMP::OpenMP_CXX)
