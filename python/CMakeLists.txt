# The `python` install component is a whole package: <prefix>/attnkit, with its libraries inside.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
if(NOT nanobind_DIR)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
find_package(nanobind CONFIG)
if(NOT nanobind_FOUND)
  message(FATAL_ERROR "The binding needs nanobind: ${Python_EXECUTABLE} -m pip install nanobind")
endif()

nanobind_add_module(_core STABLE_ABI NB_SUPPRESS_WARNINGS binding.cpp contexts.cpp graph_tables.cpp
  integers.cpp parallel_binding.cpp runner.cpp static_binding.cpp)
target_sources(_core PRIVATE ops/arguments.cpp ops/arrays.cpp ops/binding.cpp)
# These run in every call, and nanobind would optimise them for size.
set_source_files_properties(ops/arguments.cpp ops/arrays.cpp runner.cpp PROPERTIES
  COMPILE_OPTIONS -O2)
target_link_libraries(_core PRIVATE attnkit attnkit_internal)

set_target_properties(_core attnkit PROPERTIES INSTALL_RPATH "$ORIGIN")
install(TARGETS _core attnkit LIBRARY DESTINATION attnkit COMPONENT python)

if(TARGET attnkit_cuda)
  # pip's cuBLASLt comes first: a process holds only one, and torch must get the one it came with.
  find_package(CUDAToolkit REQUIRED)
  set(pip_cuda "$ORIGIN/../nvidia/cu${CUDAToolkit_VERSION_MAJOR}/lib")
  set_target_properties(attnkit_cuda PROPERTIES
    INSTALL_RPATH "$ORIGIN;${pip_cuda};${CUDAToolkit_LIBRARY_DIR}")
  install(TARGETS attnkit_cuda LIBRARY DESTINATION attnkit COMPONENT python)
endif()

if(TARGET attnkit_mpi)
  set_target_properties(attnkit_mpi PROPERTIES INSTALL_RPATH "$ORIGIN" INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS attnkit_mpi LIBRARY DESTINATION attnkit COMPONENT python)
endif()

if(TARGET attnkit_cli)
  set_target_properties(attnkit_cli PROPERTIES INSTALL_RPATH "$ORIGIN/..")
  install(TARGETS attnkit_cli RUNTIME DESTINATION attnkit/bin COMPONENT python)
endif()

if(NOT SKBUILD)  # which copies the Python files itself
  install(DIRECTORY attnkit DESTINATION . COMPONENT python PATTERN __pycache__ EXCLUDE)
endif()
