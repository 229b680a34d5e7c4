add_executable(write_seeded_model write_seeded_model.cpp)
target_link_libraries(write_seeded_model PRIVATE attnkit attnkit_internal)

if(NOT CMAKE_CROSSCOMPILING)
  add_test(NAME ExamplesRunAgainstTheInstalledPackage COMMAND ${CMAKE_COMMAND}
    -DSOURCE=${PROJECT_SOURCE_DIR} -DBUILD=${PROJECT_BINARY_DIR}
    -DWRITE_MODEL=$<TARGET_FILE:write_seeded_model> -DHAS_COMMAND=$<TARGET_EXISTS:attnkit_cli>
    -P ${CMAKE_CURRENT_SOURCE_DIR}/installed_package.cmake)
endif()
