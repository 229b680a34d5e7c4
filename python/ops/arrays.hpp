// Views of Python's arrays, without copies and without linking to the libraries that made them.
#pragma once

#include <nanobind/nanobind.h>

#include <cstddef>
#include <memory>
#include <string_view>

#include "attnkit/tensor.hpp"

namespace attnkit::python {

/// DLPack's table of C functions for one library's tensors.
struct ExchangeApi;

struct Array {
  Tensor tensor;
  bool writable = true;
  const ExchangeApi* library = nullptr;  // null for NumPy, and for torch before 2.11
};

/// Takes a NumPy array, or a tensor of torch or another library with DLPack's exchange table. The
/// caller keeps `object` alive. Errors call it `name`.
Array view_array(std::string_view name, nanobind::handle object);

/// The stream on which the library now queues work for a GPU.
void* current_stream(const ExchangeApi* library, Device device);

/// GPU memory from the library's allocator, which reuses it in stream order and knows about graphs.
std::shared_ptr<void> allocate(const ExchangeApi* library, Device device, std::size_t bytes);

}  // namespace attnkit::python
