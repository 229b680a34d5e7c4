attnkit_require(CLI11 VERSION 2.1 TARGET CLI11::CLI11 DEBIAN libcli11-dev
  URL https://github.com/CLIUtils/CLI11/archive/refs/tags/v2.4.2.tar.gz)

add_executable(attnkit_cli
  check.cpp
  feed.cpp
  info.cpp
  main.cpp
  run.cpp)
set_target_properties(attnkit_cli PROPERTIES OUTPUT_NAME attnkit)
target_link_libraries(attnkit_cli PRIVATE attnkit attnkit_internal CLI11::CLI11)
# Parsing arguments needs no speed, and the parser is slow to optimise.
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -O0)
