#pragma once

#include <gtest/gtest.h>

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "attnkit/context.hpp"

namespace attnkit::test {

/// Tensors that a test fills on the CPU and hands to a device, in one allocation and one copy.
/// Every byte starts as 0xFF, a NaN in each floating type, and guard bytes surround each tensor.
/// So reading a stray value spoils a result, and writing one is reported.
class Staging {
 public:
  /// Only the pages in use are touched, but qemu keeps a record of every page ever mapped.
  static constexpr std::size_t kUsualCapacity = std::size_t{256} << 20;

  explicit Staging(Context& context, std::size_t capacity = kUsualCapacity);

  /// Contiguous, on the CPU, `misalignment` elements past a multiple of 256 bytes.
  Tensor allocate(const std::string& name, DType dtype, const Dims& shape, int misalignment = 0);
  /// Allocates a copy of `values`, converted to `dtype`.
  Tensor add(const std::string& name, DType dtype, const Tensor& values, int misalignment = 0);
  /// Forgets the tensors. Allocating the same ones again gives the same addresses.
  void clear();

  void upload();
  /// The uploaded twin of any view of these tensors. An undefined tensor stays so.
  Tensor on_device(const Tensor& view) const;
  /// Brings the CPU side up to date. Fails if a byte outside the views in `written` has changed.
  testing::AssertionResult download(const std::vector<Tensor>& written);

 private:
  struct Block {
    std::string name;
    std::size_t begin;
  };

  Tensor rebased(const Tensor& view, void* base, Device device) const;

  Context& context_;
  std::size_t capacity_;
  std::shared_ptr<std::byte> host_;
  std::size_t used_ = 0;
  std::vector<Block> blocks_;
  std::shared_ptr<void> device_;
  std::size_t device_bytes_ = 0;
};

}  // namespace attnkit::test
