// Every tensor-core attention kernel exists for two activation types and two head sizes.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "attnkit/tensor.hpp"

namespace attnkit::cuda::attention {

template <class T, int kDim>
struct Instance {};

/// Calls `body` with the Instance of a type and head size.
template <class Body>
void with_instance(DType dtype, int dim, const Body& body) {
  const auto with_type = [&]<class T>(T /*type*/) {
    dim == 64 ? body(Instance<T, 64>()) : body(Instance<T, 128>());
  };
  dtype == DType::kF16 ? with_type(__half{}) : with_type(__nv_bfloat16{});
}

template <class Body>
void for_each_instance(const Body& body) {
  for (const DType dtype : {DType::kBF16, DType::kF16}) {
    for (const int dim : {64, 128}) with_instance(dtype, dim, body);
  }
}

}  // namespace attnkit::cuda::attention
