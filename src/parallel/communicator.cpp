// What all communicators share: their checks, their count of bytes, and how they fail.
#include <dlfcn.h>

#include <filesystem>

#include "attnkit/parallel.hpp"
#include "core/context_state.hpp"
#include "core/elements.hpp"
#include "core/parallel_backend.hpp"
#include "parallel/host_communicator.hpp"

namespace attnkit {
namespace {

using parallel::bytes_of;

void check_operand(const Context& context, const char* operation, const char* name,
                   const Tensor& tensor) {
  require(tensor.defined(), operation, ": ", name, " is missing");
  require(tensor.data() != nullptr || tensor.numel() == 0, operation, ": ", name, " has no data");
  require(tensor.device() == memory_of(context.device()), operation, ": ", name, " must be on ",
          memory_of(context.device()), ", but is on ", tensor.device());
  require(tensor.is_contiguous(), operation, ": ", name, " must be contiguous, got shape ",
          tensor.shape(), " with strides ", tensor.strides());
}

void check_result(const Context& context, const char* operation, const char* name,
                  const Tensor& result, const Tensor& source, const Dims& shape) {
  check_operand(context, operation, name, result);
  require(result.dtype() == source.dtype() && result.shape() == shape, operation, ": ", name,
          " must be ", source.dtype(), " ", shape, ", got ", result.dtype(), " ", result.shape());
  require(result.data() != source.data() || result.numel() == 0, operation, ": ", name,
          " must not share memory with what is sent");
}

// Never closed: MPI ends with the process.
decltype(&attnkit_mpi_communicator) open_mpi_library() {
  Dl_info self{};
  const bool found = dladdr(reinterpret_cast<void*>(&version), &self) != 0;
  const std::filesystem::path path =
      std::filesystem::path(found ? self.dli_fname : "").parent_path() / "libattnkit_mpi.so";
  std::error_code ignored;
  if (!std::filesystem::exists(path, ignored)) {
    fail(ErrorKind::kUnsupported, "this build has no MPI (", path.string(),
         " is missing); install libopenmpi-dev and build with -DATTNKIT_MPI=ON");
  }
  // Some MPI libraries have plug-ins that expect their symbols to be global.
  void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_GLOBAL);
  void* entry = handle != nullptr ? dlsym(handle, "attnkit_mpi_communicator") : nullptr;
  if (entry == nullptr) fail(ErrorKind::kUnsupported, "cannot load MPI: ", dlerror());
  return reinterpret_cast<decltype(&attnkit_mpi_communicator)>(entry);
}

}  // namespace

Communicator::Communicator(int rank, int size) : rank_(rank), size_(size) {
  require(rank >= 0 && rank < size, "a communicator of ", size, " ranks has no rank ", rank);
}

Communicator::~Communicator() = default;

template <class Work>
void Communicator::attempt(const Work& work) {
  {
    const std::lock_guard lock(mutex_);
    if (failure_) fail(ErrorKind::kDevice, "the group of ranks has failed: ", *failure_);
  }
  try {
    work();
  } catch (const std::exception& error) {
    abort(error.what());
    throw;
  }
}

void Communicator::all_reduce(Context& context, const Tensor& values) {
  attempt([&] {
    check_operand(context, "all_reduce", "values", values);
    require(is_floating(values.dtype()), "all_reduce: values must be floating, got ",
            values.dtype());
    if (values.numel() > 0) sum(context, values);
    const std::int64_t part = ceil_div<std::int64_t>(values.numel(), size_);
    bytes_received_ += 2 * part * (size_ - 1) * static_cast<std::int64_t>(size_of(values.dtype()));
  });
}

void Communicator::all_gather(Context& context, const Tensor& own, const Tensor& all) {
  attempt([&] {
    check_operand(context, "all_gather", "own", own);
    Dims shape = {size_};
    for (const std::int64_t size : own.shape()) shape.push_back(size);
    check_result(context, "all_gather", "all", all, own, shape);
    if (own.numel() > 0) gather(context, own, all);
    bytes_received_ += bytes_of(own) * (size_ - 1);
  });
}

void Communicator::all_to_all(Context& context, const Tensor& sent, const Tensor& received) {
  attempt([&] {
    check_operand(context, "all_to_all", "sent", sent);
    require(sent.rank() > 0 && sent.size(0) == size_, "all_to_all: sent must be [ranks=", size_,
            ", ...], got ", sent.shape());
    check_result(context, "all_to_all", "received", received, sent, sent.shape());
    if (sent.numel() > 0) exchange(context, sent, received);
    bytes_received_ += bytes_of(sent) / size_ * (size_ - 1);
  });
}

void Communicator::wait(Context& context) {
  attempt([&] {
    watch(context);
    context.synchronize();
  });
  attempt([] {});
}

void Communicator::abort(const std::string& reason) noexcept {
  try {
    {
      const std::lock_guard lock(mutex_);
      if (failure_) return;
      failure_ = reason;
    }
    stop(reason);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The other ranks were not told, and will run out of time.
  }
}

std::shared_ptr<Communicator> mpi_communicator(const MpiOptions& options) {
  parallel::check_timeout(options.timeout);
  require(options.group >= 0, "an MPI group's number must not be negative, got ", options.group);
  static const auto make = open_mpi_library();
  return std::shared_ptr<Communicator>(make(&options));
}

std::shared_ptr<Communicator> nccl_communicator(Context& context, Communicator& peers,
                                                Timeout timeout) {
  parallel::check_timeout(timeout);
  return parallel_backend(backend_of(context)).start_nccl(context, peers, timeout);
}

std::shared_ptr<Communicator> adopt_nccl(Context& context, void* nccl_comm) {
  require(nccl_comm != nullptr, "the NCCL communicator is null");
  return parallel_backend(backend_of(context)).adopt_nccl(nccl_comm);
}

}  // namespace attnkit
