target_sources(attnkit_cuda PRIVATE ordered_linear.cpp)
attnkit_cuda_sources(attnkit_cuda portable.cu)
attnkit_cuda_sources(attnkit_cuda hopper.cu HOPPER_ONLY)
