// NCCL, opened at run time, so that the build needs none and a process that has torch's uses that.
#include <dlfcn.h>

#include <array>
#include <condition_variable>
#include <future>
#include <thread>
#include <utility>

#include "core/context_state.hpp"
#include "cuda/device.hpp"
#include "cuda/parallel/parallel.hpp"
#include "cuda/status.hpp"
#include "parallel/agreement.hpp"
#include "parallel/host_communicator.hpp"

namespace attnkit::cuda {
namespace {

using Clock = std::chrono::steady_clock;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;
using parallel::bytes_of;

// The part of NCCL's interface that has not changed since version 2.10.
struct UniqueId {
  std::array<char, 128> bytes;
};
enum NcclCode : std::uint8_t { kSuccess = 0, kInProgress = 7, kSum = 0 };
enum NcclType : std::uint8_t {
  kUint8 = 1,
  kFloat16 = 6,
  kFloat32 = 7,
  kFloat64 = 8,
  kBfloat16 = 9
};

void* open_nccl() {
  void* handle = dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) {
    fail(ErrorKind::kUnsupported, "cannot load NCCL: ", dlerror(),
         "; put libnccl.so.2 on the library path");
  }
  return handle;
}

struct Nccl {
  template <class... Args>
  using Function = int (*)(Args...);

  template <class Pointer>
  void bind(Pointer& function, const char* name) {
    function = reinterpret_cast<Pointer>(dlsym(handle, name));
    if (function == nullptr) fail(ErrorKind::kUnsupported, "this NCCL has no ", name);
  }

  Nccl() {
    bind(error_string, "ncclGetErrorString");
    bind(unique_id, "ncclGetUniqueId");
    bind(init_rank, "ncclCommInitRank");
    bind(destroy, "ncclCommDestroy");
    bind(abort, "ncclCommAbort");
    bind(async_error, "ncclCommGetAsyncError");
    bind(count, "ncclCommCount");
    bind(user_rank, "ncclCommUserRank");
    bind(device, "ncclCommCuDevice");
    bind(all_reduce, "ncclAllReduce");
    bind(all_gather, "ncclAllGather");
    bind(send, "ncclSend");
    bind(receive, "ncclRecv");
    bind(group_start, "ncclGroupStart");
    bind(group_end, "ncclGroupEnd");
  }

  void check(int status, const char* action) const {
    if (status == kSuccess) return;
    fail(ErrorKind::kDevice, "NCCL failed to ", action, ": ", error_string(status));
  }

  void* handle = open_nccl();
  const char* (*error_string)(int) = nullptr;
  Function<UniqueId*> unique_id = nullptr;
  Function<void**, int, UniqueId, int> init_rank = nullptr;
  Function<void*> destroy = nullptr, abort = nullptr;
  Function<void*, int*> async_error = nullptr, count = nullptr, user_rank = nullptr,
                        device = nullptr;
  Function<const void*, void*, std::size_t, int, int, void*, void*> all_reduce = nullptr;
  Function<const void*, void*, std::size_t, int, void*, void*> all_gather = nullptr;
  Function<void*, std::size_t, int, int, void*, void*> send = nullptr, receive = nullptr;
  Function<> group_start = nullptr, group_end = nullptr;
};

const Nccl& nccl() {
  static const Nccl library;
  return library;
}

int ask(Nccl::Function<void*, int*> query, void* comm) {
  int answer = 0;
  nccl().check(query(comm, &answer), "describe a communicator");
  return answer;
}

NcclType type_of(DType dtype) {
  if (dtype == DType::kBF16) return kBfloat16;
  if (dtype == DType::kF16) return kFloat16;
  return dtype == DType::kF32 ? kFloat32 : kFloat64;
}

// It uses a communicator that someone else owns.
class NcclCommunicator : public Communicator {
 public:
  NcclCommunicator(int index, void* comm)
      : Communicator(ask(nccl().user_rank, comm), ask(nccl().count, comm)),
        index_(index),
        comm_(comm) {}

 protected:
  int index() const { return index_; }
  void* comm() const { return comm_; }

  virtual void before_launch() {}

 private:
  template <class Launch>
  void run(Context& context, const char* action, const Launch& launch) {
    require(context.device() == Device{DeviceKind::kCuda, index_},
            "the NCCL communicator is on cuda:", index_, ", but the context is on ",
            context.device());
    const DeviceGuard guard(index_);
    before_launch();
    int status = launch(detail::ContextState::of(context).stream);
    // An adopted communicator may be non-blocking.
    while (status == kInProgress) status = ask(nccl().async_error, comm_);
    nccl().check(status, action);
    watch(context);
  }

  void sum(Context& context, const Tensor& values) override {
    run(context, "add", [&](void* stream) {
      return nccl().all_reduce(values.data(), values.data(), values.numel(),
                               type_of(values.dtype()), kSum, comm_, stream);
    });
  }

  void gather(Context& context, const Tensor& own, const Tensor& all) override {
    run(context, "gather", [&](void* stream) {
      return nccl().all_gather(own.data(), all.data(), bytes_of(own), kUint8, comm_, stream);
    });
  }

  void exchange(Context& context, const Tensor& sent, const Tensor& received) override {
    run(context, "exchange", [&](void* stream) {
      const Nccl& library = nccl();
      const std::size_t bytes = bytes_of(sent) / size();
      library.check(library.group_start(), "start a group");
      // The end of the group reports what these would.
      for (int peer = 0; peer < size(); ++peer) {
        library.send(sent.select(0, peer).data(), bytes, kUint8, peer, comm_, stream);
        library.receive(received.select(0, peer).data(), bytes, kUint8, peer, comm_, stream);
      }
      return library.group_end();
    });
  }

  int index_;
  void* comm_;
};

// NCCL's kernels wait for ever for a rank that has gone. A thread therefore aborts the communicator
// if the latest operation has not finished in time, which ends them.
class OwnedNcclCommunicator final : public NcclCommunicator {
 public:
  OwnedNcclCommunicator(int index, void* comm, Timeout timeout)
      : NcclCommunicator(index, comm), timeout_(timeout) {
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
    finished_.reset(event);
    watchdog_ = std::thread([this] { keep_watch(); });
  }

  ~OwnedNcclCommunicator() override {
    change([&] { closing_ = true; });
    watchdog_.join();
    if (!stopped_) nccl().destroy(comm());
  }

 private:
  template <class Change>
  void change(const Change& make) {
    const std::lock_guard lock(mutex_);
    make();
    changed_.notify_all();
  }

  void before_launch() override {
    const std::lock_guard lock(mutex_);
    if (stopped_) fail(ErrorKind::kDevice, "the group of ranks was aborted");
    launching_ = true;
    since_ = Clock::now();
  }

  void watch(Context& context) override {
    const DeviceGuard guard(index());
    const auto stream = static_cast<cudaStream_t>(detail::ContextState::of(context).stream);
    cudaStreamCaptureStatus capture{};
    check(cudaStreamIsCapturing(stream, &capture), "ask about a capture");
    const std::lock_guard lock(mutex_);
    if (capture == cudaStreamCaptureStatusNone) {
      check(cudaEventRecord(finished_.get(), stream), "record an event");
    }
    launching_ = false;
    since_ = Clock::now();
  }

  // It may be called on any thread, so the watchdog does the work.
  void stop(const std::string& /*reason*/) override {
    change([&] { stopped_ = true; });
  }

  bool pending() const {
    return launching_ || cudaEventQuery(finished_.get()) == cudaErrorNotReady;
  }

  void keep_watch() {
    cudaSetDevice(index());
    // Otherwise a query here would spoil another thread's capture.
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    const Timeout period = std::min<Timeout>(timeout_ / 4, std::chrono::milliseconds(100));
    std::unique_lock lock(mutex_);
    while (!stopped_) {
      if (closing_ && !pending()) return;
      int status = kSuccess;
      nccl().async_error(comm(), &status);
      const bool broken = status != kSuccess && status != kInProgress;
      if (!broken && (Clock::now() - since_ < timeout_ || !pending())) {
        changed_.wait_for(lock, period);
        continue;
      }
      stopped_ = true;
      lock.unlock();
      abort(broken ? concat("NCCL failed: ", nccl().error_string(status))
                   : concat("an NCCL operation did not finish within ", timeout_.count(), " s"));
      lock.lock();
    }
    lock.unlock();
    nccl().abort(comm());
  }

  Timeout timeout_;
  Event finished_;
  std::mutex mutex_;
  std::condition_variable changed_;
  Clock::time_point since_ = Clock::now();
  bool launching_ = false;
  bool stopped_ = false;
  bool closing_ = false;
  std::thread watchdog_;
};

// Joining blocks until all ranks have, so it runs on a thread that can be left behind.
void* join_in_time(int index, const Communicator& peers, const UniqueId& id, Timeout timeout) {
  std::packaged_task<void*()> join([=, rank = peers.rank(), size = peers.size()] {
    check(cudaSetDevice(index), "select the device");
    void* comm = nullptr;
    nccl().check(nccl().init_rank(&comm, size, id, rank), "start");
    return comm;
  });
  std::future<void*> joined = join.get_future();
  std::thread(std::move(join)).detach();
  // NCCL itself takes seconds to start.
  const Timeout limit = std::max(timeout, kDefaultTimeout);
  if (joined.wait_for(limit) != std::future_status::ready) {
    fail(ErrorKind::kDevice, "NCCL did not start within ", limit.count(), " s");
  }
  return joined.get();
}

}  // namespace

std::shared_ptr<Communicator> CudaParallelBackend::start_nccl(Context& context, Communicator& peers,
                                                              Timeout timeout) {
  const DeviceGuard guard(device_index_);
  const Ranks group{.tensor = {std::shared_ptr<void>(), &peers}};
  UniqueId id{};
  parallel::agree(context, group, [&] {
    const Nccl& library = nccl();
    if (peers.rank() == 0) library.check(library.unique_id(&id), "make an identifier");
    return std::string();
  });
  id = parallel::gather_values(context, peers, id).front();
  return std::make_shared<OwnedNcclCommunicator>(
      device_index_, join_in_time(device_index_, peers, id, timeout), timeout);
}

std::shared_ptr<Communicator> CudaParallelBackend::adopt_nccl(void* nccl_comm) {
  const int index = ask(nccl().device, nccl_comm);
  require(index == device_index_, "the NCCL communicator is on cuda:", index,
          ", but the context is on cuda:", device_index_);
  return std::make_shared<NcclCommunicator>(index, nccl_comm);
}

}  // namespace attnkit::cuda
