#pragma once

#include <cstdint>
#include <initializer_list>

#include "attnkit/batch.hpp"
#include "core/calls.hpp"
#include "core/fail.hpp"
#include "core/step.hpp"

namespace attnkit::ops {

/// An expected size, named for error messages.
struct Axis {
  static constexpr std::int64_t kAny = -1;

  const char* name;
  std::int64_t size = kAny;
};

/// Checks one operation's arguments. Every error names the operation and the argument, and says
/// what was expected and what came.
class Checker {
 public:
  Checker(const Step& step, const char* operation);

  template <class... Parts>
  void that(bool holds, const Parts&... parts) const {
    require(holds, operation_, ": ", parts...);
  }

  /// The tensor is given, lives on the step's device, is aligned, and has this shape.
  void shape(const char* name, const Tensor& tensor, std::initializer_list<Axis> axes) const;
  void dtype(const char* name, const Tensor& tensor, DType expected) const;
  /// A floating type that the back end computes on.
  void floating(const char* name, const Tensor& tensor) const;
  void last_axis_contiguous(const char* name, const Tensor& tensor) const;
  /// No two elements share memory, as far as the strides can show.
  void writable(const char* name, const Tensor& tensor) const;
  /// A size that kernels index with 32 bits.
  int count(const char* name, std::int64_t size, std::int64_t least, std::int64_t most) const;

  /// A contiguous fp32 tensor of this shape.
  const float* weights(const char* name, const Tensor& tensor,
                       std::initializer_list<Axis> axes) const;
  /// The `contents` of a contiguous tensor with one axis.
  const void* list(const char* name, const Tensor& tensor, Axis axis, DType type) const;

  /// Whether this is the pass that should check the contents of a batch.
  bool reads_contents() const {
    return has_data_ && planning_ && (device_.kind != DeviceKind::kCuda || copies_ != nullptr);
  }
  /// The data of a caller's tensor. Only data from here may be read if `reads_contents`: while a
  /// call on a GPU is validated, it is a copy on the CPU.
  const void* contents(const Tensor& tensor) const;
  /// The contents of batch.offsets.
  void offsets(const std::int32_t* values, int sequences, int rows) const;
  /// What every kind of layer reads from a batch: the offsets and the bounds on rows.
  Sequences ragged_rows(const Batch& batch, std::int64_t rows) const;
  /// Checks the batch's shapes, and its contents too if they are on the CPU.
  Sequences sequences(const Batch& batch, std::int64_t rows, std::int64_t pool_slots) const;

 private:
  void batch_contents(const Sequences& sequences) const;

  const char* operation_;
  Device device_;
  bool has_data_;
  bool planning_;
  Backend& backend_;
  void* stream_;
  HostCopies* copies_;
};

}  // namespace attnkit::ops
