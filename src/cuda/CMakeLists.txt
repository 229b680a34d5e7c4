find_package(CUDAToolkit 12.5 REQUIRED)

set(ATTNKIT_CUDA_ARCHITECTURES "80;90;80-virtual" CACHE STRING
  "Compute capabilities to compile for; NN-virtual adds PTX, which the driver compiles for later GPUs")

# attnkit_cuda_sources(<target> <file.cu>... [HOPPER_ONLY])
# HOPPER_ONLY files are compiled for sm_90a alone, which has wgmma and runs nowhere else.
function(attnkit_cuda_sources target)
  cmake_parse_arguments(arg "HOPPER_ONLY" "" "" ${ARGN})
  set(flags -std=c++20 --expt-relaxed-constexpr -Xfatbin=-compress-all -Xcompiler=-Wall)
  if(arg_HOPPER_ONLY)
    list(APPEND flags -gencode=arch=compute_90a,code=sm_90a)
  else()
    foreach(architecture IN LISTS ATTNKIT_CUDA_ARCHITECTURES)
      if(architecture MATCHES "^([0-9]+)-virtual$")
        list(APPEND flags -gencode=arch=compute_${CMAKE_MATCH_1},code=compute_${CMAKE_MATCH_1})
      else()
        list(APPEND flags -gencode=arch=compute_${architecture},code=sm_${architecture})
      endif()
    endforeach()
  endif()
  foreach(source IN LISTS arg_UNPARSED_ARGUMENTS)
    cmake_path(ABSOLUTE_PATH source)
    target_sources(${target} PRIVATE ${source})
    set_property(SOURCE ${source} TARGET_DIRECTORY ${target} PROPERTY COMPILE_OPTIONS ${flags})
  endforeach()
endfunction()

# A library of its own, which libattnkit opens on first use.
add_library(attnkit_cuda MODULE
  backend.cpp choice.cpp device.cpp launch.cpp linear.cpp recording.cpp sparse_backend.cpp)
attnkit_cuda_sources(attnkit_cuda
  conv.cu indexed_copy.cu norm.cu skinny_linear.cu upload.cu)
target_link_libraries(attnkit_cuda PRIVATE
  attnkit attnkit_internal CUDA::cudart_static CUDA::cublasLt)
# The host process may hold another CUDA runtime, which must not meet ours.
target_link_options(attnkit_cuda PRIVATE LINKER:--exclude-libs,ALL)

add_subdirectory(attention)
add_subdirectory(chunked)
add_subdirectory(latent)
add_subdirectory(ordered)
add_subdirectory(parallel)
add_subdirectory(recurrent)
add_subdirectory(select)
add_subdirectory(sparse)
