cmake_minimum_required(VERSION 3.25)
project(attnkit VERSION 0.1.0 LANGUAGES CXX)

include(CheckLanguage)
include(cmake/Dependencies.cmake)

set(ATTNKIT_CUDA AUTO CACHE STRING "Build the CUDA back end: ON, OFF or AUTO")
set(ATTNKIT_MPI AUTO CACHE STRING "Build the MPI communicator: ON, OFF or AUTO")
option(ATTNKIT_CLI "Build the attnkit command" ON)
option(ATTNKIT_TESTS "Build the C++ tests" ${PROJECT_IS_TOP_LEVEL})
option(ATTNKIT_PYTHON "Build the Python binding" OFF)
set(ATTNKIT_GGML "" CACHE PATH "Where ggml is installed, to build a baseline for benchmarks")

if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)  # a build folder can be moved to another machine

# What the library, its back ends and its tests share, and users do not see.
add_library(attnkit_internal INTERFACE)
target_include_directories(attnkit_internal INTERFACE ${PROJECT_SOURCE_DIR}/src)
target_compile_options(attnkit_internal INTERFACE
  $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wno-missing-field-initializers>)

add_library(attnkit SHARED
  src/capi/capi.cpp
  src/core/backend.cpp
  src/core/context.cpp
  src/core/devices.cpp
  src/core/elements.cpp
  src/core/openmp.cpp
  src/core/parallel_backend.cpp
  src/core/rope.cpp
  src/core/tensor.cpp
  src/ops/attention_ops.cpp
  src/ops/checker.cpp
  src/ops/delta_ops.cpp
  src/ops/draft_checks.cpp
  src/ops/linear.cpp
  src/ops/paged_batch.cpp
  src/ops/public_ops.cpp
  src/ops/rows.cpp
  src/ops/sparse_attention.cpp
  src/ops/sparse_checks.cpp
  src/ops/sparse_prepare.cpp
  src/ops/sparse_public.cpp
  src/ops/sparse_select.cpp
  src/ops/static_ops.cpp)
add_library(attnkit::attnkit ALIAS attnkit)
target_include_directories(attnkit PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(attnkit PUBLIC cxx_std_20)
target_compile_options(attnkit PRIVATE -fno-semantic-interposition)
target_link_libraries(attnkit PRIVATE attnkit_internal ${CMAKE_DL_LIBS})
set_source_files_properties(src/core/devices.cpp PROPERTIES
  COMPILE_DEFINITIONS ATTNKIT_VERSION="${PROJECT_VERSION}")

add_subdirectory(src/reference)
add_subdirectory(src/cpu)
add_subdirectory(src/io)
add_subdirectory(src/parallel)
add_subdirectory(src/layers)
add_subdirectory(src/runtime)

if(ATTNKIT_CUDA STREQUAL "AUTO")
  check_language(CUDA)
endif()
if(ATTNKIT_CUDA AND (CMAKE_CUDA_COMPILER OR NOT ATTNKIT_CUDA STREQUAL "AUTO"))
  set(CMAKE_CUDA_ARCHITECTURES OFF)  # each kernel names its own
  enable_language(CUDA)
  if(NOT CMAKE_CUDA20_STANDARD_COMPILE_OPTION)  # CMake 3.25.1 does not know nvcc's flag
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
    set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  endif()
  add_subdirectory(src/cuda)
else()
  message(STATUS "Building without the CUDA back end")
endif()

if(ATTNKIT_CLI)
  add_subdirectory(src/cli)
endif()
if(ATTNKIT_PYTHON)
  add_subdirectory(python)
endif()
include(cmake/Install.cmake)
if(ATTNKIT_GGML)
  include(bench/ggml.cmake)
endif()
if(ATTNKIT_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
