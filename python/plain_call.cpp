// Python would take longer over this call's checks and views than a small layer takes to decode.
// It declines whatever is unusual or wrong, which the package then converts or explains.
#include "host_step.hpp"

#include <nanobind/stl/vector.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <numeric>
#include <optional>
#include <vector>

#include "attnkit/attnkit.hpp"
#include "ops/arrays.hpp"
#include "ops/contexts.hpp"

namespace attnkit {
namespace {

namespace nb = nanobind;
using Lengths = std::vector<std::int64_t>;

// Unlike a thread's id, it is never used again.
std::uint64_t thread_number() {
  static std::atomic<std::uint64_t> threads = 0;
  thread_local const std::uint64_t number = ++threads;
  return number;
}

class HostStep {
 public:
  HostStep(SequencePool& pool, const Layer& layer, bool batch_invariant)
      : pool_(&pool),
        device_(layer.device()),
        dtype_(layer.dtype()),
        hidden_size_(layer.info().hidden_size),
        sequences_(pool.lengths().size()),
        batch_invariant_(batch_invariant) {}

  // Gives the output, or None if it declines. The caller holds the cache's lock.
  nb::object run(nb::handle x, nb::handle given_lengths, nb::handle empty_like) {
    const std::optional<Tensor> input = plain_rows(x);
    if (!input) return nb::none();
    const std::int64_t rows = input->size(0);
    const std::optional<Lengths> lengths = plain_lengths(given_lengths, rows);
    if (!lengths) return nb::none();

    nb::object y = empty_like(x);
    const Tensor output(python::view_array("y", y).tensor.data(), dtype_, input->shape());
    {
      const nb::gil_scoped_release released;
      Context& context = python::context_on(device_, batch_invariant_);
      context.reserve_workspace(workspace_bytes(context, rows));
      pool_->forward(context, *lengths, *input, output);
      python::release_large_workspace(context);
    }
    return y;
  }

 private:
  std::optional<Tensor> plain_rows(nb::handle x) const {
    Tensor view;
    try {
      view = python::view_array("x", x).tensor;
    } catch (const Error&) {
      return std::nullopt;
    }
    const bool plain = view.device() == Device{} && view.dtype() == dtype_ && view.rank() == 2 &&
                       view.size(0) > 0 && view.size(1) == hidden_size_ && view.is_contiguous() &&
                       view.data() != nullptr;
    if (!plain) return std::nullopt;
    return Tensor(view.data(), dtype_, view.shape());
  }

  std::optional<Lengths> plain_lengths(nb::handle given, std::int64_t rows) const {
    Lengths lengths;
    if (given.is_none()) {
      lengths = {rows};
    } else if (!(PyList_CheckExact(given.ptr()) || PyTuple_CheckExact(given.ptr())) ||
               !nb::try_cast(given, lengths, /*convert=*/false)) {
      return std::nullopt;
    }
    const auto fits = [](std::int64_t length) { return length >= 0 && length <= INT32_MAX; };
    const bool plain = lengths.size() == sequences_ && std::ranges::all_of(lengths, fits) &&
                       std::reduce(lengths.begin(), lengths.end()) == rows;
    if (!plain) return std::nullopt;
    return lengths;
  }

  // Asking walks the whole layer, so it remembers the latest answer.
  std::size_t workspace_bytes(Context& context, std::int64_t rows) {
    if (recent_.thread != thread_number() || recent_.rows != rows) {
      recent_ = {thread_number(), rows, pool_->workspace_bytes(context, rows)};
    }
    return recent_.bytes;
  }

  struct Workspace {
    std::uint64_t thread = 0;
    std::int64_t rows = 0;
    std::size_t bytes = 0;
  };

  SequencePool* pool_;
  Device device_;
  DType dtype_;
  std::int64_t hidden_size_;
  std::size_t sequences_;
  bool batch_invariant_;
  Workspace recent_;
};

}  // namespace

void bind_host_step(nb::module_& module) {
  nb::class_<HostStep>(module, "HostStep")
      .def(nb::init<SequencePool&, const Layer&, bool>(), nb::keep_alive<1, 2>())
      .def("run", &HostStep::run, nb::arg(), nb::arg().none(), nb::arg());
}

}  // namespace attnkit
