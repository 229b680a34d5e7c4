target_sources(attnkit_cuda PRIVATE choice.cpp sparse.cpp)
attnkit_cuda_sources(attnkit_cuda general.cu lists.cu narrow.cu pieces.cu)
attnkit_cuda_sources(attnkit_cuda wide.cu HOPPER_ONLY)
