target_sources(attnkit_cuda PRIVATE routes.cpp)
attnkit_cuda_sources(attnkit_cuda deferred.cu general.cu grouped.cu pools.cu tuned.cu)
