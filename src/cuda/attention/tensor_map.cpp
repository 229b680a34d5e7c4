#include "cuda/attention/tensor_map.hpp"

#include <array>

#include "core/fail.hpp"
#include "cuda/device.hpp"

namespace attnkit::cuda::attention {

CUtensorMap describe_pool(const PagedAttentionCall& call, const PagedPool& pool, int box_rows) {
  static const auto encode =
      driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const auto count = [](int size) { return static_cast<cuuint64_t>(size); };
  const auto bytes = [&](std::int64_t stride) -> cuuint64_t {
    return stride == 0 ? 16 : stride * size_of(pool.dtype);  // an axis of size 1 has none
  };
  const PageMap& pages = call.cache.pages;
  const std::array sizes = {count(call.dim), count(pages.page_size), count(call.kv_heads),
                            count(pages.pool_pages)};
  const std::array strides = {bytes(pool.token_stride), bytes(pool.head_stride),
                              bytes(pool.page_stride)};
  const std::array<cuuint32_t, 4> box = {64, static_cast<cuuint32_t>(box_rows), 1, 1};
  const std::array<cuuint32_t, 4> steps = {1, 1, 1, 1};
  CUtensorMap map{};
  const CUresult status = encode(
      &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, sizes.size(), pool.data, sizes.data(), strides.data(),
      box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
      CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    fail(ErrorKind::kDevice, "the NVIDIA driver failed to describe the KV cache to TMA, with code ",
         static_cast<int>(status));
  }
  return map;
}

}  // namespace attnkit::cuda::attention
