target_sources(attnkit_cuda PRIVATE choice.cpp latent.cpp)
attnkit_cuda_sources(attnkit_cuda dense_general.cu dense_portable.cu prepare_keys.cu
  prepare_queries.cu rows.cu skinny_heads.cu)
attnkit_cuda_sources(attnkit_cuda dense_hopper.cu HOPPER_ONLY)
