target_sources(attnkit_cuda PRIVATE sparse.cpp)
