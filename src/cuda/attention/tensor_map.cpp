#include "cuda/attention/tensor_map.hpp"

#include <array>

#include "core/fail.hpp"
#include "cuda/device.hpp"

namespace attnkit::cuda::attention {

CUtensorMap describe_rows(void* data, int channels, Axis tokens, Axis heads, Axis pages,
                          int box_rows) {
  static const auto encode =
      driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const auto count = [](int size) { return static_cast<cuuint64_t>(size); };
  const auto bytes = [](Axis axis) -> cuuint64_t {
    return axis.stride == 0 ? 16 : axis.stride * sizeof(std::uint16_t);  // none at size 1
  };
  const std::array sizes = {count(channels), count(tokens.size), count(heads.size),
                            count(pages.size)};
  const std::array strides = {bytes(tokens), bytes(heads), bytes(pages)};
  const std::array<cuuint32_t, 4> box = {64, static_cast<cuuint32_t>(box_rows), 1, 1};
  const std::array<cuuint32_t, 4> steps = {1, 1, 1, 1};
  CUtensorMap map{};
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, sizes.size(), data, sizes.data(), strides.data(),
             box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    fail(ErrorKind::kDevice, "the NVIDIA driver failed to describe a tensor to TMA, with code ",
         static_cast<int>(status));
  }
  return map;
}

CUtensorMap describe_pool(const PagedAttentionCall& call, const PagedPool& pool, int box_rows) {
  const PageMap& pages = call.cache.pages;
  return describe_rows(pool.data, call.dim, {pages.page_size, pool.token_stride},
                       {call.kv_heads, pool.head_stride}, {pages.pool_pages, pool.page_stride},
                       box_rows);
}

}  // namespace attnkit::cuda::attention
