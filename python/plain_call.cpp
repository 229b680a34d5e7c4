// Python would take longer over this call's checks and views than a small layer takes to decode.
// It declines whatever is unusual or wrong, which the package then converts or explains.
#include "plain_call.hpp"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include "attnkit/attnkit.hpp"
#include "gil.hpp"
#include "ops/arrays.hpp"

namespace attnkit {
namespace {

namespace nb = nanobind;
using Lengths = std::vector<std::int64_t>;

// The caller keeps the input's array alive.
struct PlainCall {
  Tensor input;
  Lengths lengths;
};

std::optional<Tensor> plain_rows(const Layer& layer, nb::handle x) {
  Tensor view;
  try {
    view = python::view_array("x", x).tensor;
  } catch (const Error&) {
    return std::nullopt;
  }
  const bool plain = view.device() == Device{} && view.dtype() == layer.dtype() &&
                     view.rank() == 2 && view.size(0) > 0 &&
                     view.size(1) == layer.info().hidden_size && view.is_contiguous() &&
                     view.data() != nullptr;
  if (!plain) return std::nullopt;
  return Tensor(view.data(), view.dtype(), view.shape());
}

std::optional<Lengths> plain_lengths(nb::handle given, std::size_t sequences, std::int64_t rows) {
  Lengths lengths;
  if (given.is_none()) {
    lengths = {rows};
  } else if (!(PyList_CheckExact(given.ptr()) || PyTuple_CheckExact(given.ptr())) ||
             !nb::try_cast(given, lengths, /*convert=*/false)) {
    return std::nullopt;
  }
  const auto fits = [](std::int64_t length) { return length >= 0 && length <= INT32_MAX; };
  const bool plain = lengths.size() == sequences && std::ranges::all_of(lengths, fits) &&
                     std::reduce(lengths.begin(), lengths.end()) == rows;
  if (!plain) return std::nullopt;
  return lengths;
}

std::optional<PlainCall> plain_call(const Layer& layer, std::size_t sequences, nb::handle x,
                                    nb::handle given_lengths) {
  const std::optional<Tensor> input = plain_rows(layer, x);
  if (!input) return std::nullopt;
  std::optional<Lengths> lengths = plain_lengths(given_lengths, sequences, input->size(0));
  if (!lengths) return std::nullopt;
  return PlainCall{*input, std::move(*lengths)};
}

// `y` is a new array like the input.
void run(const PlainCall& call, SequencePool& pool, Context& context, nb::handle y) {
  const Tensor& input = call.input;
  const Tensor output(python::view_array("y", y).tensor.data(), input.dtype(), input.shape());
  const python::ReleasedGil released;
  pool.forward(context, call.lengths, input, output);
}

}  // namespace

void bind_plain_call(nb::module_& module) {
  nb::class_<PlainCall>(module, "PlainCall")
      .def_prop_ro("rows", [](const PlainCall& self) { return self.input.size(0); })
      .def("run", run);
  module.def("plain_call", plain_call, nb::arg(), nb::arg(), nb::arg(), nb::arg().none());
}

}  // namespace attnkit
