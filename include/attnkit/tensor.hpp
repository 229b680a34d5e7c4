#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>

namespace attnkit {

/// Only the reference back end computes on kF64. kBool takes one byte. kF8E4M3, which has no
/// infinities and ends at 448, is only for caches. The 8- and 16-bit integers are only for the
/// caches and masks of quantised graphs.
enum class DType : std::uint8_t {
  kF32,
  kBF16,
  kF16,
  kF64,
  kI32,
  kBool,
  kI64,
  kF8E4M3,
  kI8,
  kU8,
  kI16,
  kU16
};

std::size_t size_of(DType dtype);
std::string to_string(DType dtype);
/// Takes "f32", "bf16", "f16", "f64", "f8" and the long forms "float32", "bfloat16" and so on.
DType parse_dtype(std::string_view name);

/// The reference back end works on CPU memory, so tensors are only ever kCpu or kCuda.
enum class DeviceKind : std::uint8_t { kCpu, kCuda, kReference };

struct Device {
  DeviceKind kind = DeviceKind::kCpu;
  int index = 0;

  friend bool operator==(const Device&, const Device&) = default;
};

std::string to_string(Device device);
/// Takes "cpu", "reference", "cuda" and "cuda:N".
Device parse_device(std::string_view name);

/// A shape or a list of strides, held inline.
class Dims {
 public:
  static constexpr int kMaxRank = 6;

  Dims() = default;
  Dims(std::initializer_list<std::int64_t> values);

  void push_back(std::int64_t value);
  int size() const { return size_; }
  std::int64_t operator[](int axis) const { return values_[axis]; }
  std::int64_t& operator[](int axis) { return values_[axis]; }
  const std::int64_t* begin() const { return values_.data(); }
  const std::int64_t* end() const { return values_.data() + size_; }

  friend bool operator==(const Dims&, const Dims&) = default;

 private:
  std::array<std::int64_t, kMaxRank> values_{};
  int size_ = 0;
};

std::string to_string(const Dims& dims);

/// A view of memory that someone else owns. Strides count elements and are never negative.
/// A default-constructed tensor stands for an optional argument that is left out.
class Tensor {
 public:
  Tensor() = default;
  /// Contiguous, last axis fastest.
  Tensor(void* data, DType dtype, const Dims& shape, Device device = {});
  Tensor(void* data, DType dtype, const Dims& shape, const Dims& strides, Device device);

  bool defined() const { return defined_; }
  void* data() const { return data_; }
  DType dtype() const { return dtype_; }
  Device device() const { return device_; }
  int rank() const { return shape_.size(); }
  const Dims& shape() const { return shape_; }
  const Dims& strides() const { return strides_; }
  std::int64_t size(int axis) const { return shape_[checked_axis(axis)]; }
  std::int64_t stride(int axis) const { return strides_[checked_axis(axis)]; }
  std::int64_t numel() const;
  bool is_contiguous() const;

  /// `length` entries of `axis`, from `begin`.
  Tensor slice(int axis, std::int64_t begin, std::int64_t length) const;
  /// One entry of `axis`, which disappears.
  Tensor select(int axis, std::int64_t index) const;
  Tensor transpose(int first_axis, int second_axis) const;
  /// Replaces `axis` by several whose sizes multiply to its own.
  Tensor unflatten(int axis, const Dims& sizes) const;
  /// The same elements under another shape; the tensor must be contiguous.
  Tensor reshape(const Dims& shape) const;

 private:
  int checked_axis(int axis) const {
    if (axis < 0 || axis >= rank()) refuse_axis(axis);
    return axis;
  }
  [[noreturn]] void refuse_axis(int axis) const;

  void* data_ = nullptr;
  Dims shape_;
  Dims strides_;
  Device device_;
  DType dtype_ = DType::kF32;
  bool defined_ = false;
};

}  // namespace attnkit
