# Builds the ggml baseline of compare.py against the ggml installed under ATTNKIT_GGML.
set(ggml_search PATHS ${ATTNKIT_GGML} NO_DEFAULT_PATH NO_CACHE)
find_path(ggml_headers ggml-cpu.h PATH_SUFFIXES include ${ggml_search})
find_library(ggml_base ggml-base PATH_SUFFIXES lib lib64 ${ggml_search})
find_library(ggml_cpu ggml-cpu PATH_SUFFIXES lib lib64 ${ggml_search})
if(NOT ggml_headers OR NOT ggml_base OR NOT ggml_cpu)
  message(FATAL_ERROR "ATTNKIT_GGML=${ATTNKIT_GGML} must hold include/ggml-cpu.h, and the "
                      "libraries ggml-base and ggml-cpu under lib")
endif()

add_executable(ggml_delta_rule ${CMAKE_CURRENT_LIST_DIR}/ggml_delta_rule.cpp)
target_include_directories(ggml_delta_rule SYSTEM PRIVATE ${ggml_headers})
target_link_libraries(ggml_delta_rule PRIVATE attnkit_internal ${ggml_cpu} ${ggml_base})
