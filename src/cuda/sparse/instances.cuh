// Each tensor-core kernel exists for two activation types, with a 16-bit or an FP8 cache.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "attnkit/tensor.hpp"

namespace attnkit::cuda::sparse {

template <class T, bool kFp8>
struct Instance {};

template <class Body>
void with_instance(DType activations, DType cache, const Body& body) {
  const auto with_type = [&]<class T>(T /*type*/) {
    size_of(cache) == 1 ? body(Instance<T, true>()) : body(Instance<T, false>());
  };
  activations == DType::kF16 ? with_type(__half{}) : with_type(__nv_bfloat16{});
}

template <class Body>
void for_each_instance(const Body& body) {
  for (const DType activations : {DType::kBF16, DType::kF16}) {
    for (const DType cache : {activations, DType::kF8E4M3}) with_instance(activations, cache, body);
  }
}

}  // namespace attnkit::cuda::sparse
