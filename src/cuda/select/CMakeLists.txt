target_sources(attnkit_cuda PRIVATE select.cpp)
