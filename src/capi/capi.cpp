#include <array>
#include <climits>
#include <cstdio>
#include <new>
#include <span>
#include <string>

#include "attnkit/attnkit.h"
#include "attnkit/sequence_pool.hpp"
#include "core/fail.hpp"

// NOLINTBEGIN(readability-identifier-naming): the C header names them.
struct attnkit_context {
  attnkit::Context context;
  std::string device;
};

struct attnkit_layer {
  attnkit::Layer layer;
};

struct attnkit_cache {
  attnkit::Layer layer;
  attnkit::SequencePool pool;
  // The latest answer, because asking takes longer than a decode step on a GPU.
  struct {
    const attnkit_context* context = nullptr;
    std::int64_t tokens = 0;
    std::size_t bytes = 0;
  } workspace;
};

struct attnkit_buffer {
  attnkit::Buffer buffer;
};
// NOLINTEND(readability-identifier-naming)

namespace {

using attnkit::DType;
using attnkit::ErrorKind;
using attnkit::require;
using attnkit::Tensor;

// Of a fixed size, so that reporting a lack of memory needs none.
thread_local std::array<char, 2048> last_error;

attnkit_status status_of(ErrorKind kind) {
  switch (kind) {
    case ErrorKind::kInvalidArgument:
      return ATTNKIT_INVALID_ARGUMENT;
    case ErrorKind::kUnsupported:
      return ATTNKIT_UNSUPPORTED;
    case ErrorKind::kFile:
      return ATTNKIT_BAD_FILE;
    case ErrorKind::kDevice:
      return ATTNKIT_DEVICE_ERROR;
  }
  return ATTNKIT_INTERNAL_ERROR;
}

template <class Work>
attnkit_status guarded(const char* function, const Work& work) noexcept {
  const auto failed = [&](attnkit_status status, const char* message) {
    std::snprintf(last_error.data(), last_error.size(), "%s: %s", function, message);
    return status;
  };
  try {
    work();
    return ATTNKIT_OK;
  } catch (const attnkit::Error& error) {
    return failed(status_of(error.kind()), error.what());
  } catch (const std::bad_alloc&) {
    return failed(ATTNKIT_DEVICE_ERROR, "out of memory");
  } catch (const std::exception& error) {
    return failed(ATTNKIT_INTERNAL_ERROR, error.what());
  }
}

template <class T>
T& given(const char* name, T* pointer) {
  require(pointer != nullptr, name, " is NULL");
  return *pointer;
}

template <class Handle, class Make>
attnkit_status create(const char* function, Handle** result, const Make& make) {
  return guarded(function, [&] {
    given("the result", result) = nullptr;
    *result = new Handle(make());  // NOLINT(bugprone-unhandled-exception-at-new)
  });
}

attnkit::Context& context_of(attnkit_context* context) { return given("context", context).context; }

DType dtype_of(attnkit_dtype dtype) {
  constexpr std::array kTypes = {DType::kF32, DType::kBF16, DType::kF16};
  require(dtype >= 0 && dtype < std::ssize(kTypes),
          "dtype must be ATTNKIT_F32, ATTNKIT_BF16 or ATTNKIT_F16, got ", dtype);
  return kTypes[dtype];
}

Tensor on_device(const attnkit::Context& context, const void* data, DType dtype,
                 const attnkit::Dims& shape) {
  const attnkit::Device device = context.device();
  return {const_cast<void*>(data), dtype, shape,
          device.kind == attnkit::DeviceKind::kCuda ? device : attnkit::Device{}};
}

std::int64_t count_rows(std::span<const std::int64_t> lengths) {
  std::int64_t rows = 0;
  for (std::size_t i = 0; i < lengths.size(); ++i) {
    require(lengths[i] >= 0 && lengths[i] < INT32_MAX - rows, "lengths[", i, "] must be from 0 to ",
            INT32_MAX - rows - 1, ", got ", lengths[i]);
    rows += lengths[i];
  }
  return rows;
}

std::int64_t top_k_of(const attnkit::Layer& layer) {
  return layer.info().sparsity.value_or(attnkit::Sparsity{}).top_k;
}

}  // namespace

const char* attnkit_version() { return attnkit::version(); }

const char* attnkit_last_error() { return last_error.data(); }

attnkit_status attnkit_context_create(const char* device, attnkit_context** context) {
  return create(__func__, context, [&] {
    const attnkit::Device chosen =
        device == nullptr ? attnkit::best_device() : attnkit::parse_device(device);
    return attnkit_context{attnkit::Context(chosen), to_string(chosen)};
  });
}

void attnkit_context_destroy(attnkit_context* context) { delete context; }

const char* attnkit_context_device(const attnkit_context* context) {
  return context == nullptr ? nullptr : context->device.c_str();
}

attnkit_status attnkit_context_set_stream(attnkit_context* context, void* stream) {
  return guarded(__func__, [&] { context_of(context).set_stream(stream); });
}

attnkit_status attnkit_context_synchronize(attnkit_context* context) {
  return guarded(__func__, [&] { context_of(context).synchronize(); });
}

attnkit_status attnkit_layer_load(attnkit_context* context, const char* folder, int32_t index,
                                  attnkit_dtype dtype, attnkit_layer** layer) {
  return create(__func__, layer, [&] {
    const auto checkpoint = attnkit::Checkpoint::open(&given("folder", folder));
    return attnkit_layer{
        attnkit::Layer::load(context_of(context), checkpoint, index, {.dtype = dtype_of(dtype)})};
  });
}

void attnkit_layer_destroy(attnkit_layer* layer) { delete layer; }

const char* attnkit_layer_kind(const attnkit_layer* layer) {
  return layer == nullptr ? nullptr : layer->layer.info().kind.c_str();
}

int64_t attnkit_layer_hidden_size(const attnkit_layer* layer) {
  return layer == nullptr ? 0 : layer->layer.info().hidden_size;
}

int64_t attnkit_layer_top_k(const attnkit_layer* layer) {
  return layer == nullptr ? 0 : top_k_of(layer->layer);
}

attnkit_status attnkit_cache_create(attnkit_context* context, const attnkit_layer* layer,
                                    int64_t sequences, int64_t tokens, attnkit_cache** cache) {
  return create(__func__, cache, [&] {
    const attnkit::Layer& weights = given("layer", layer).layer;
    return attnkit_cache{weights,
                         attnkit::SequencePool(context_of(context), weights,
                                               {.sequences = sequences, .tokens = tokens})};
  });
}

void attnkit_cache_destroy(attnkit_cache* cache) { delete cache; }

attnkit_status attnkit_cache_length(const attnkit_cache* cache, int64_t sequence, int64_t* length) {
  return guarded(__func__, [&] {
    const std::vector<std::int64_t> lengths = given("cache", cache).pool.lengths();
    require(sequence >= 0 && sequence < std::ssize(lengths), "sequence must be from 0 to ",
            lengths.size() - 1, ", got ", sequence);
    given("length", length) = lengths[sequence];
  });
}

attnkit_status attnkit_cache_reset(attnkit_context* context, attnkit_cache* cache,
                                   int64_t sequence) {
  return guarded(__func__,
                 [&] { given("cache", cache).pool.reset(context_of(context), sequence); });
}

attnkit_status attnkit_forward(attnkit_context* context, attnkit_cache* cache,
                               const int64_t* lengths, int64_t sequences, const void* input,
                               void* output, int32_t* selection) {
  return guarded(__func__, [&] {
    attnkit::Context& on = context_of(context);
    auto& [layer, pool, workspace] = given("cache", cache);
    const std::int64_t held = std::ssize(pool.lengths());
    require(sequences == held, "the cache has ", held, " sequences, got ", sequences);
    const std::span counts(&given("lengths", lengths), sequences);
    const std::int64_t rows = count_rows(counts);
    attnkit::Selection lists;
    if (selection != nullptr) {
      lists.indices = on_device(on, selection, DType::kI32, {rows, top_k_of(layer)});
    }
    if (workspace.context != context || workspace.tokens != rows) {
      workspace = {context, rows, pool.workspace_bytes(on, rows)};
    }
    on.reserve_workspace(workspace.bytes);
    const attnkit::Dims shape{rows, layer.info().hidden_size};
    pool.forward(on, counts, on_device(on, input, layer.dtype(), shape),
                 on_device(on, output, layer.dtype(), shape), lists);
  });
}

attnkit_status attnkit_buffer_create(attnkit_context* context, size_t bytes,
                                     attnkit_buffer** buffer) {
  return create(__func__, buffer, [&] {
    require(bytes <= INT64_MAX, "a buffer of ", bytes, " bytes is impossibly large");
    return attnkit_buffer{
        context_of(context).allocate(DType::kU8, {static_cast<std::int64_t>(bytes)})};
  });
}

void attnkit_buffer_destroy(attnkit_buffer* buffer) { delete buffer; }

void* attnkit_buffer_data(const attnkit_buffer* buffer) {
  return buffer == nullptr ? nullptr : buffer->buffer.tensor().data();
}

attnkit_status attnkit_upload(attnkit_context* context, void* to, attnkit_dtype dtype,
                              const float* from, int64_t count) {
  return guarded(__func__, [&] {
    attnkit::Context& on = context_of(context);
    on.copy(on_device(on, to, dtype_of(dtype), {count}),
            Tensor(const_cast<float*>(from), DType::kF32, {count}));
  });
}

attnkit_status attnkit_download(attnkit_context* context, float* to, const void* from,
                                attnkit_dtype dtype, int64_t count) {
  return guarded(__func__, [&] {
    attnkit::Context& on = context_of(context);
    on.copy(Tensor(to, DType::kF32, {count}), on_device(on, from, dtype_of(dtype), {count}));
  });
}
