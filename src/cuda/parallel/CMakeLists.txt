target_sources(attnkit_cuda PRIVATE nccl.cpp)
attnkit_cuda_sources(attnkit_cuda parallel.cu)
