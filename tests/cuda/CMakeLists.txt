find_package(CUDAToolkit REQUIRED)

attnkit_add_test(attnkit_cuda_primitives_tests primitives_test.cpp)
attnkit_cuda_sources(attnkit_cuda_primitives_tests primitives_portable.cu)
attnkit_cuda_sources(attnkit_cuda_primitives_tests primitives_hopper.cu HOPPER_ONLY)
target_link_libraries(attnkit_cuda_primitives_tests PRIVATE CUDA::cudart_static)

attnkit_add_test(attnkit_cuda_choice_tests choice_test.cpp ${PROJECT_SOURCE_DIR}/src/cuda/choice.cpp)
target_sources(attnkit_cuda_choice_tests PRIVATE
  attention_choice_test.cpp ${PROJECT_SOURCE_DIR}/src/cuda/attention/choice.cpp)
target_sources(attnkit_cuda_choice_tests PRIVATE
  latent_choice_test.cpp ${PROJECT_SOURCE_DIR}/src/cuda/latent/choice.cpp)
