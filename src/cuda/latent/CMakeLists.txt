target_sources(attnkit_cuda PRIVATE latent.cpp)
