# A project of its own, which uses an installed attnkit:
#   cmake -S examples -B build-examples -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build-examples
cmake_minimum_required(VERSION 3.25)
project(attnkit_examples LANGUAGES C CXX)

find_package(attnkit 0.1 REQUIRED)

add_executable(prefill_then_decode prefill_then_decode.cpp)
target_link_libraries(prefill_then_decode PRIVATE attnkit::attnkit)

add_executable(prefill_then_decode_c prefill_then_decode.c)
target_link_libraries(prefill_then_decode_c PRIVATE attnkit::attnkit)
