# The `native` install component: the libraries, the headers, the command and the CMake package.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/attnkit)
install(TARGETS attnkit EXPORT attnkit COMPONENT native
  INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/attnkit TYPE INCLUDE COMPONENT native)
# The library is shared and its headers need nothing else, so its target is the whole package.
install(EXPORT attnkit NAMESPACE attnkit:: FILE attnkitConfig.cmake
  DESTINATION ${package_folder} COMPONENT native)
write_basic_package_version_file(attnkitConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/attnkitConfigVersion.cmake
  DESTINATION ${package_folder} COMPONENT native)

# These come after any paths that the Python package has set.
if(TARGET attnkit_cuda)
  find_package(CUDAToolkit REQUIRED)
  set_property(TARGET attnkit_cuda APPEND PROPERTY INSTALL_RPATH "$ORIGIN" ${CUDAToolkit_LIBRARY_DIR})
  install(TARGETS attnkit_cuda LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR} COMPONENT native)
endif()
if(TARGET attnkit_mpi)
  set_target_properties(attnkit_mpi PROPERTIES INSTALL_RPATH "$ORIGIN" INSTALL_RPATH_USE_LINK_PATH ON)
  install(TARGETS attnkit_mpi LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR} COMPONENT native)
endif()
if(TARGET attnkit_cli)
  file(RELATIVE_PATH to_libraries ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
  set_property(TARGET attnkit_cli APPEND PROPERTY INSTALL_RPATH "$ORIGIN/${to_libraries}")
  install(TARGETS attnkit_cli COMPONENT native)
endif()
