#include "parallel_binding.hpp"

#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

#include "core/fail.hpp"
#include "gil.hpp"
#include "parallel/agreement.hpp"
#include "parallel/host_communicator.hpp"

namespace attnkit {
namespace {

namespace nb = nanobind;

using Group = std::shared_ptr<Communicator>;
using python::WithoutGil;
// nanobind takes the GIL to call, copy or drop one of these.
using Move = std::function<void(Tensor sent, Tensor received)>;

// Python's library moves bytes between CPU memories.
class HostCallbacks final : public parallel::HostCommunicator {
 public:
  HostCallbacks(int rank, int size, Move gather, Move exchange)
      : HostCommunicator(rank, size), gather_(std::move(gather)), exchange_(std::move(exchange)) {}

 private:
  // Sizes that differ would make gloo end the process, so the intents go first.
  void deal(const Intent& intent, bool apart) override {
    const auto bytes = [](void* data, std::int64_t count) {
      return Tensor(data, DType::kU8, {count});
    };
    Intent own = intent;
    std::vector<Intent> intents(size());
    constexpr std::int64_t kIntentBytes = sizeof(Intent);
    gather_(bytes(&own, kIntentBytes), bytes(intents.data(), kIntentBytes * size()));
    check_intents(intents);
    const std::int64_t all = intent.bytes * size();
    (apart ? exchange_ : gather_)(bytes(buffers()->sent.data(), apart ? all : intent.bytes),
                                  bytes(buffers()->received.data(), all));
  }

  Move gather_;
  Move exchange_;
};

// Python's library works on the device's memory, in the order of its stream.
class DeviceCallbacks final : public Communicator {
 public:
  DeviceCallbacks(int rank, int size, std::function<void(Tensor)> sum, Move gather, Move exchange)
      : Communicator(rank, size),
        sum_(std::move(sum)),
        gather_(std::move(gather)),
        exchange_(std::move(exchange)) {}

 private:
  void sum(Context& /*context*/, const Tensor& values) override { sum_(values); }
  void gather(Context& /*context*/, const Tensor& own, const Tensor& all) override {
    gather_(own, all);
  }
  void exchange(Context& /*context*/, const Tensor& sent, const Tensor& received) override {
    exchange_(sent, received);
  }

  std::function<void(Tensor)> sum_;
  Move gather_;
  Move exchange_;
};

void bind_communicators(nb::module_& module) {
  nb::class_<Communicator>(module, "Communicator")
      .def_prop_ro("rank", &Communicator::rank)
      .def_prop_ro("size", &Communicator::size);
  module.def("thread_communicators", [](int ranks, double seconds) {
    return thread_communicators(ranks, Timeout(seconds));
  });
  module.def(
      "mpi_communicator",
      [](int group, double seconds) {
        return mpi_communicator({.group = group, .timeout = Timeout(seconds)});
      },
      WithoutGil());
  module.def("host_callbacks", [](int rank, int size, Move gather, Move exchange) -> Group {
    return std::make_shared<HostCallbacks>(rank, size, std::move(gather), std::move(exchange));
  });
  module.def(
      "device_callbacks",
      [](int rank, int size, std::function<void(Tensor)> sum, Move gather, Move exchange) -> Group {
        return std::make_shared<DeviceCallbacks>(rank, size, std::move(sum), std::move(gather),
                                                 std::move(exchange));
      });
}

}  // namespace

void bind_parallel(nb::module_& module) {
  bind_communicators(module);
  nb::class_<Ranks>(module, "Ranks")
      .def(nb::init<Group, Group, Group, std::int64_t>(), nb::arg().none(), nb::arg().none(),
           nb::arg().none(), nb::arg())
      .def("abort", parallel::abort_all, WithoutGil())
      .def(
          "agree",
          [](const Ranks& self, Context& context, const std::string& failure) {
            parallel::agree(context, self, [&] {
              require(failure.empty(), failure);
              return std::string();
            });
          },
          WithoutGil());
  nb::class_<Pieces>(module, "Pieces")
      .def("__init__",
           [](Pieces* self, Context& context, const Layer& layer,
              const std::vector<std::int64_t>& lengths, const Pieces::Cuts& cuts) {
             const python::ReleasedGil released;
             new (self) Pieces(context, layer, lengths, cuts);
           })
      .def_prop_ro("rows", [](const Pieces& self) {
        return nb::bytes(self.rows().data(), self.rows().size_bytes());
      });
}

}  // namespace attnkit
