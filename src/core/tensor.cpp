#include "attnkit/tensor.hpp"

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <utility>

#include "core/fail.hpp"

namespace attnkit {
namespace {

struct DTypeNames {
  DType dtype;
  std::string_view short_name;
  std::string_view long_name;
  std::size_t bytes;
};

// In the order of the enumeration.
constexpr std::array<DTypeNames, 12> kDTypes = {{{DType::kF32, "f32", "float32", 4},
                                                 {DType::kBF16, "bf16", "bfloat16", 2},
                                                 {DType::kF16, "f16", "float16", 2},
                                                 {DType::kF64, "f64", "float64", 8},
                                                 {DType::kI32, "i32", "int32", 4},
                                                 {DType::kBool, "bool", "bool", 1},
                                                 {DType::kI64, "i64", "int64", 8},
                                                 {DType::kF8E4M3, "f8", "float8_e4m3fn", 1},
                                                 {DType::kI8, "i8", "int8", 1},
                                                 {DType::kU8, "u8", "uint8", 1},
                                                 {DType::kI16, "i16", "int16", 2},
                                                 {DType::kU16, "u16", "uint16", 2}}};

const DTypeNames& names_of(DType dtype) {
  const auto index = static_cast<std::size_t>(dtype);
  require(index < kDTypes.size(), "unknown dtype code ", index);
  return kDTypes[index];
}

std::int64_t product(const Dims& sizes) {
  std::int64_t count = 1;
  for (const std::int64_t size : sizes) count = checked_product(count, size);
  return count;
}

Dims contiguous_strides(const Dims& shape, std::int64_t innermost = 1) {
  Dims strides = shape;
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    strides[axis] = innermost;
    if (axis > 0) innermost = checked_product(innermost, std::max<std::int64_t>(shape[axis], 1));
  }
  return strides;
}

// `dims` with the entry at `axis` replaced by any number of others.
Dims splice(const Dims& dims, int axis, const Dims& replacement) {
  Dims result;
  for (int i = 0; i < axis; ++i) result.push_back(dims[i]);
  for (const std::int64_t value : replacement) result.push_back(value);
  for (int i = axis + 1; i < dims.size(); ++i) result.push_back(dims[i]);
  return result;
}

}  // namespace

Error::~Error() = default;

std::size_t size_of(DType dtype) { return names_of(dtype).bytes; }

std::string to_string(DType dtype) { return std::string(names_of(dtype).short_name); }

DType parse_dtype(std::string_view name) {
  for (const DTypeNames& names : kDTypes) {
    if (name == names.short_name || name == names.long_name) return names.dtype;
  }
  fail(ErrorKind::kInvalidArgument, "unknown dtype '", name,
       "'; expected bfloat16 (bf16), float16 (f16) or float32 (f32)");
}

std::string to_string(Device device) {
  if (device.kind == DeviceKind::kCuda) return concat("cuda:", device.index);
  return device.kind == DeviceKind::kCpu ? "cpu" : "reference";
}

Device parse_device(std::string_view name) {
  if (name == "cpu") return {DeviceKind::kCpu};
  if (name == "reference") return {DeviceKind::kReference};
  if (name == "cuda") return {DeviceKind::kCuda};
  constexpr std::string_view kPrefix = "cuda:";
  if (name.starts_with(kPrefix)) {
    int index = -1;
    const char* end = name.data() + name.size();
    const auto parsed = std::from_chars(name.data() + kPrefix.size(), end, index);
    if (parsed.ptr == end && index >= 0) return {DeviceKind::kCuda, index};
  }
  fail(ErrorKind::kInvalidArgument, "unknown device '", name,
       "'; expected cpu, cuda, cuda:N or reference");
}

Dims::Dims(std::initializer_list<std::int64_t> values) {
  for (const std::int64_t value : values) push_back(value);
}

void Dims::push_back(std::int64_t value) {
  require(size_ < kMaxRank, "a tensor has at most ", kMaxRank, " axes");
  values_[size_++] = value;
}

std::string to_string(const Dims& dims) {
  std::string text = "[";
  for (int axis = 0; axis < dims.size(); ++axis) text += concat(axis > 0 ? ", " : "", dims[axis]);
  return text + "]";
}

Tensor::Tensor(void* data, DType dtype, const Dims& shape, Device device)
    : Tensor(data, dtype, shape, contiguous_strides(shape), device) {}

Tensor::Tensor(void* data, DType dtype, const Dims& shape, const Dims& strides, Device device)
    : data_(data),
      shape_(shape),
      strides_(strides),
      device_(device.kind == DeviceKind::kCuda ? device : Device{}),
      dtype_(dtype),
      defined_(true) {
  require(shape.size() == strides.size(), "tensor: shape ", shape, " and strides ", strides,
          " differ in length");
  const auto element_bytes = static_cast<std::int64_t>(size_of(dtype));
  for (int axis = 0; axis < shape.size(); ++axis) {
    require(shape[axis] >= 0 && strides[axis] >= 0, "tensor: shape ", shape, " and strides ",
            strides, " must not be negative");
    // The spare factor keeps the sum over axes, and so any byte offset, from overflowing.
    checked_product(checked_product(shape[axis], strides[axis]), element_bytes * Dims::kMaxRank);
  }
  checked_product(numel(), element_bytes);
}

void Tensor::refuse_axis(int axis) const {
  fail(ErrorKind::kInvalidArgument, "tensor: no axis ", axis, " in shape ", shape_);
}

std::int64_t Tensor::numel() const { return product(shape_); }

bool Tensor::is_contiguous() const {
  std::int64_t expected = 1;
  for (int axis = rank() - 1; axis >= 0; --axis) {
    if (shape_[axis] != 1 && strides_[axis] != expected) return numel() == 0;
    expected *= shape_[axis];
  }
  return true;
}

Tensor Tensor::slice(int axis, std::int64_t begin, std::int64_t length) const {
  require(begin >= 0 && length >= 0 && begin <= size(axis) - length, "tensor: cannot take ", length,
          " entries from ", begin, " on axis ", axis, " of shape ", shape_);
  Tensor view = *this;
  view.shape_[axis] = length;
  if (data_ != nullptr) {
    view.data_ = static_cast<std::byte*>(data_) + begin * strides_[axis] * size_of(dtype_);
  }
  return view;
}

Tensor Tensor::select(int axis, std::int64_t index) const {
  Tensor view = slice(axis, index, 1);
  view.shape_ = splice(shape_, axis, {});
  view.strides_ = splice(strides_, axis, {});
  return view;
}

Tensor Tensor::transpose(int first_axis, int second_axis) const {
  Tensor view = *this;
  std::swap(view.shape_[checked_axis(first_axis)], view.shape_[checked_axis(second_axis)]);
  std::swap(view.strides_[first_axis], view.strides_[second_axis]);
  return view;
}

Tensor Tensor::unflatten(int axis, const Dims& sizes) const {
  require(product(sizes) == size(axis), "tensor: cannot split axis ", axis, " of shape ", shape_,
          " into ", sizes);
  return {data_, dtype_, splice(shape_, axis, sizes),
          splice(strides_, axis, contiguous_strides(sizes, strides_[axis])), device_};
}

Tensor Tensor::reshape(const Dims& shape) const {
  require(is_contiguous() && product(shape) == numel(), "tensor: cannot view shape ", shape_,
          " with strides ", strides_, " as ", shape);
  return {data_, dtype_, shape, device_};
}

}  // namespace attnkit
