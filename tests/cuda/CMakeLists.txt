find_package(CUDAToolkit REQUIRED)

attnkit_add_test(attnkit_cuda_primitives_tests primitives_test.cpp)
attnkit_cuda_sources(attnkit_cuda_primitives_tests primitives_portable.cu)
attnkit_cuda_sources(attnkit_cuda_primitives_tests primitives_hopper.cu HOPPER_ONLY)
target_link_libraries(attnkit_cuda_primitives_tests PRIVATE CUDA::cudart_static)

set(cuda ${PROJECT_SOURCE_DIR}/src/cuda)
attnkit_add_test(attnkit_cuda_choice_tests
  attention_choice_test.cpp attention_cuts_test.cpp ${cuda}/attention/choice.cpp
  choice_test.cpp ${cuda}/choice.cpp
  chunked_route_test.cpp ${cuda}/chunked/route.cpp
  latent_choice_test.cpp ${cuda}/latent/choice.cpp
  select_choice_test.cpp ${cuda}/select/choice.cpp
  sparse_choice_test.cpp ${cuda}/sparse/choice.cpp)
