set(INSTALL_GTEST OFF)
if(ATTNKIT_GTEST_SOURCE)
  add_subdirectory(${ATTNKIT_GTEST_SOURCE} googletest EXCLUDE_FROM_ALL)
endif()
attnkit_require(GTest VERSION 1.11 TARGET GTest::gmock DEBIAN "libgtest-dev libgmock-dev"
  URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz)
include(GoogleTest)

# Tests spend their time in the library, so their own code is built for a short compile.
add_library(attnkit_test_options INTERFACE)
target_include_directories(attnkit_test_options INTERFACE ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_options(attnkit_test_options INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-O1>)
target_link_libraries(attnkit_test_options INTERFACE attnkit attnkit_internal GTest::gmock)

function(attnkit_add_test name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE attnkit_test_options GTest::gtest_main)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES)
endfunction()

add_subdirectory(support)
add_subdirectory(ops)
add_subdirectory(attention)
add_subdirectory(layers)
add_subdirectory(static)
add_subdirectory(cpu)
if(TARGET attnkit_cuda)
  add_subdirectory(cuda)
endif()
