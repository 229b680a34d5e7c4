target_sources(attnkit_cuda PRIVATE attention.cpp choice.cpp tensor_map.cpp)
attnkit_cuda_sources(attnkit_cuda decode.cu finish.cu general.cu prefill_portable.cu prepare.cu
  join.cu masked.cu static.cu)
attnkit_cuda_sources(attnkit_cuda prefill_hopper.cu HOPPER_ONLY)
