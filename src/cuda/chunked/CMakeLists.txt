target_sources(attnkit_cuda PRIVATE chunked.cpp)
attnkit_cuda_sources(attnkit_cuda prepare.cu scan_portable.cu)
attnkit_cuda_sources(attnkit_cuda scan_hopper.cu HOPPER_ONLY)
