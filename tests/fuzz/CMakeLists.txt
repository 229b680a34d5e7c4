# A project of its own, as libFuzzer needs clang and the readers are a small part of the library.
cmake_minimum_required(VERSION 3.25)
project(attnkit_fuzz LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
get_filename_component(root ../.. ABSOLUTE)
find_package(nlohmann_json 3.10 REQUIRED)
link_libraries(nlohmann_json::nlohmann_json)
include_directories(${root}/include ${root}/src ${root}/tests)
add_compile_options(-gline-tables-only -fsanitize=fuzzer-no-link,address,undefined,float-cast-overflow
  -fno-sanitize=vptr -fno-sanitize-recover=all)
add_link_options(-fsanitize=fuzzer,address,undefined)

add_library(shared_readers OBJECT ${root}/src/core/tensor.cpp ${root}/src/io/json.cpp)

add_executable(fuzz_safetensors safetensors.cpp ${root}/src/io/safetensors.cpp)

file(GLOB layers CONFIGURE_DEPENDS ${root}/src/layers/*.cpp)
list(FILTER layers EXCLUDE REGEX "/(layer|projection|seeded|staged_step|weights)\\.cpp$")
add_executable(fuzz_config config.cpp ${root}/src/io/shard_index.cpp ${layers})

foreach(target fuzz_safetensors fuzz_config)
  target_link_libraries(${target} PRIVATE shared_readers)
  # These files also open files and run layers, which no target does. A call of what is left out
  # would crash, and so be reported.
  target_link_options(${target} PRIVATE -no-pie LINKER:--unresolved-symbols=ignore-in-object-files)
endforeach()
