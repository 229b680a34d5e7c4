find_package(Threads REQUIRED)

target_sources(attnkit PRIVATE
  agreement.cpp
  cache_shard.cpp
  communicator.cpp
  grid.cpp
  hand_over.cpp
  host_communicator.cpp
  layout.cpp
  moves.cpp
  pieces.cpp
  threads.cpp)
target_link_libraries(attnkit PRIVATE Threads::Threads)

set(MPI_CXX_SKIP_MPICXX ON)
if(ATTNKIT_MPI STREQUAL "AUTO")
  find_package(MPI QUIET COMPONENTS CXX)
elseif(ATTNKIT_MPI)
  find_package(MPI REQUIRED COMPONENTS CXX)
endif()
if(ATTNKIT_MPI AND MPI_CXX_FOUND)
  # A library of its own, which libattnkit opens on first use.
  add_library(attnkit_mpi MODULE mpi.cpp)
  target_link_libraries(attnkit_mpi PRIVATE attnkit attnkit_internal MPI::MPI_CXX)
else()
  message(STATUS "Building without MPI")
endif()
