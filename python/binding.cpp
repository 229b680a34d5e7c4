// attnkit._core. Locks are the Python package's business. Types and devices travel as their names.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <exception>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "attnkit/attnkit.hpp"
#include "contexts.hpp"
#include "gil.hpp"
#include "integers.hpp"
#include "ops/arrays.hpp"
#include "ops/binding.hpp"
#include "parallel/agreement.hpp"
#include "parallel_binding.hpp"
#include "runner.hpp"
#include "static_binding.hpp"

namespace attnkit {
namespace {

namespace nb = nanobind;

using Sizes = std::vector<std::int64_t>;
using python::WithoutGil;

Dims to_dims(const Sizes& sizes) {
  Dims dims;
  for (const std::int64_t size : sizes) dims.push_back(size);
  return dims;
}

void* to_pointer(std::uintptr_t address) { return reinterpret_cast<void*>(address); }

void translate_error(const std::exception_ptr& thrown, void* unsupported_error) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    PyObject* type = PyExc_ValueError;
    if (error.kind() == ErrorKind::kUnsupported) type = static_cast<PyObject*>(unsupported_error);
    if (error.kind() == ErrorKind::kDevice) type = PyExc_RuntimeError;
    PyErr_Format(type, "%s", error.what());  // unlike PyErr_SetString, it survives bad UTF-8
  }
}

// Asking for a GPU that is not there is bad input to some callers and a device failure to others.
void bind_errors(nb::module_& module) {
  const nb::tuple bases =
      nb::make_tuple(nb::handle(PyExc_ValueError), nb::handle(PyExc_RuntimeError));
  PyObject* type = PyErr_NewException("attnkit._core.UnsupportedError", bases.ptr(), nullptr);
  if (type == nullptr) throw nb::python_error();
  module.attr("UnsupportedError") = nb::handle(type);
  nb::register_exception_translator(translate_error, type);
}

std::vector<std::string> usable_devices() {
  std::vector<std::string> names;
  for (const DeviceInfo& info : list_devices()) {
    if (info.available) names.push_back(to_string(info.device));
  }
  return names;
}

void bind_tensors(nb::module_& module) {
  nb::class_<Tensor>(module, "Tensor")
      .def("__init__",
           [](Tensor* self, std::uintptr_t address, std::string_view dtype, const Sizes& shape,
              std::string_view device) {
             new (self) Tensor(to_pointer(address), parse_dtype(dtype), to_dims(shape),
                               parse_device(device));
           })
      .def("__init__",
           [](Tensor* self, std::uintptr_t address, std::string_view dtype, const Sizes& shape,
              const Sizes& strides, std::string_view device) {
             new (self) Tensor(to_pointer(address), parse_dtype(dtype), to_dims(shape),
                               to_dims(strides), parse_device(device));
           })
      .def_prop_ro("address",
                   [](const Tensor& self) { return reinterpret_cast<std::uintptr_t>(self.data()); })
      .def_prop_ro("dtype", [](const Tensor& self) { return to_string(self.dtype()); })
      .def_prop_ro("element_bytes", [](const Tensor& self) { return size_of(self.dtype()); })
      .def_prop_ro(
          "strides",
          [](const Tensor& self) { return Sizes(self.strides().begin(), self.strides().end()); })
      .def_prop_ro("shape", [](const Tensor& self) {
        return Sizes(self.shape().begin(), self.shape().end());
      });

  // A contiguous NumPy array. The caller keeps it alive.
  module.def("host_view", [](nb::handle array) {
    const Tensor view = python::view_array("the array", array).tensor;
    return Tensor(view.data(), view.dtype(), view.shape());
  });

  module.def("integer_list", python::integer_list, nb::arg(), nb::arg().none());

  nb::class_<Buffer>(module, "Buffer").def_prop_ro("tensor", &Buffer::tensor);
}

void bind_context(nb::module_& module) {
  nb::class_<Context>(module, "Context")
      .def(
          "__init__",
          [](Context* self, std::string_view device, bool batch_invariant) {
            const python::ReleasedGil released;
            new (self) Context(parse_device(device), {.batch_invariant = batch_invariant});
          },
          nb::arg(), nb::arg() = false)
      .def("set_stream",
           [](Context& self, std::uintptr_t stream) { self.set_stream(to_pointer(stream)); })
      .def("reserve_workspace", &Context::reserve_workspace, WithoutGil())
      .def("copy", &Context::copy, WithoutGil());
  module.def("context_on", [](std::string_view device, bool batch_invariant) {
    return python::context_on(parse_device(device), batch_invariant);
  });
}

void bind_layer(nb::module_& module) {
  nb::class_<Layer>(module, "Layer")
      .def_static("load",
                  [](Context& context, const nb::bytes& folder, int index, std::string_view dtype,
                     const Ranks& ranks, bool partial_output) {
                    const std::string path(folder.c_str(), folder.size());
                    const python::ReleasedGil released;
                    std::optional<Checkpoint> checkpoint;
                    parallel::agree(context, ranks, [&] {
                      checkpoint = Checkpoint::open(path);
                      return std::string();
                    });
                    return Layer::load(
                        context, checkpoint.value(), index,
                        {.dtype = parse_dtype(dtype), .partial_output = partial_output}, ranks);
                  })
      .def_prop_ro("kind", [](const Layer& self) { return self.info().kind; })
      .def_prop_ro("hidden_size", [](const Layer& self) { return self.info().hidden_size; })
      .def_prop_ro("dtype", [](const Layer& self) { return to_string(self.dtype()); })
      .def_prop_ro("device", [](const Layer& self) { return to_string(self.device()); })
      .def_prop_ro("paged", [](const Layer& self) { return self.info().paging.has_value(); })
      .def_prop_ro(
          "top_k",
          [](const Layer& self) { return self.info().sparsity.value_or(Sparsity{}).top_k; })
      .def_prop_ro("owns_indexer",
                   [](const Layer& self) {
                     return self.info().sparsity.value_or(Sparsity{0, false}).owns_indexer;
                   })
      .def_prop_ro("conv_width", [](const Layer& self) {
        return self.info().paging.value_or(Paging{}).conv_width;
      });
}

void make_pool(SequencePool* self, Context& context, const Layer& layer, std::int64_t sequences,
               std::int64_t tokens, std::optional<std::int64_t> page_size,
               const std::optional<std::string>& kv_dtype, float k_scale, float v_scale,
               std::optional<float> q_scale, bool quantise_index, std::optional<std::int64_t> pages,
               std::int64_t draft_tokens, bool deferred) {
  const python::ReleasedGil released;
  CacheOptions cache{.draft_tokens = draft_tokens,
                     .k_scale = k_scale,
                     .v_scale = v_scale,
                     .q_scale = q_scale,
                     .quantise_index = quantise_index,
                     .deferred = deferred};
  cache.page_size = page_size.value_or(cache.page_size);
  if (kv_dtype) cache.kv_dtype = parse_dtype(*kv_dtype);
  new (self) SequencePool(
      context, layer, {.sequences = sequences, .tokens = tokens, .cache = cache, .pages = pages});
}

std::vector<std::string> pool_names(const SequencePool& pool) {
  std::vector<std::string> names;
  for (const PoolSpec& spec : pool.cache_spec().pools) names.push_back(spec.name);
  return names;
}

void bind_pool(nb::module_& module) {
  nb::class_<SequencePool>(module, "Pool")
      .def("__init__", make_pool, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(),
           nb::arg().none(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg().none(),
           nb::arg(), nb::arg())
      .def_prop_ro("free_pages", &SequencePool::free_pages)
      .def_prop_ro("lengths", &SequencePool::lengths)
      .def_prop_ro("names", pool_names)
      .def_prop_ro("bytes", [](const SequencePool& self) { return self.cache_spec().bytes(); })
      .def("workspace_bytes", &SequencePool::workspace_bytes)
      .def("memory",
           [](const SequencePool& self, std::string_view name) { return self.cache().pool(name); })
      .def("add", &SequencePool::add, WithoutGil())
      .def("fork", &SequencePool::fork, WithoutGil())
      .def("release", &SequencePool::release)
      .def("rollback", &SequencePool::rollback, WithoutGil())
      .def("reset", &SequencePool::reset, WithoutGil())
      .def("read", &SequencePool::read, WithoutGil())
      // For bench/call_cost.py: the call as C++ makes it.
      .def(
          "forward",
          [](SequencePool& self, Context& context, const Sizes& lengths, const Tensor& input,
             const Tensor& output) { self.forward(context, lengths, input, output); },
          WithoutGil())
      .def(
          "keep",
          [](SequencePool& self, Context& context, const Sizes& kept) {
            self.commit(context, kept);
          },
          WithoutGil());
}

}  // namespace
}  // namespace attnkit

NB_MODULE(_core, module) {
  nanobind::set_leak_warnings(false);  // daemon threads keep their contexts to the end
  attnkit::bind_errors(module);
  attnkit::bind_tensors(module);
  attnkit::bind_context(module);
  attnkit::bind_parallel(module);
  attnkit::bind_layer(module);
  attnkit::bind_pool(module);
  attnkit::bind_runner(module);
  attnkit::bind_static(module);
  attnkit::bind_operations(module);
  module.def("version", attnkit::version);
  module.def("usable_devices", attnkit::usable_devices, attnkit::WithoutGil());
  module.def(
      "best_device", [] { return to_string(attnkit::best_device()); }, attnkit::WithoutGil());
}
