target_sources(attnkit_cuda PRIVATE choice.cpp select.cpp)
attnkit_cuda_sources(attnkit_cuda scores_general.cu scores_portable.cu top_k.cu)
attnkit_cuda_sources(attnkit_cuda scores_hopper.cu HOPPER_ONLY)
