target_sources(attnkit_cuda PRIVATE chunked.cpp route.cpp)
attnkit_cuda_sources(attnkit_cuda combine.cu prepare.cu scan_portable.cu schedule.cu)
attnkit_cuda_sources(attnkit_cuda fused.cu pipeline.cu scan_hopper.cu HOPPER_ONLY)
