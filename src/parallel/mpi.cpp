// Ranks as MPI processes. Every collective is non-blocking and polled, so that a rank can run out
// of time, or hear that another has failed.
#include <mpi.h>

#include <array>
#include <atomic>
#include <climits>
#include <cstdlib>
#include <thread>

#include "core/fail.hpp"
#include "parallel/host_communicator.hpp"

namespace attnkit {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kAlarmTag = 1;
constexpr std::size_t kMaxAlarmBytes = 1000;
constexpr Timeout kLastWords = std::chrono::seconds(2);

std::atomic<bool> any_failed = false;

void check(int status, const char* action) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  fail(ErrorKind::kDevice, "MPI failed to ", action, ": ", text.data());
}

bool flag_of(int (*query)(int*)) {
  int flag = 0;
  return query(&flag) == MPI_SUCCESS && flag != 0;
}

// Whether it finished in time. `meanwhile` runs at every poll.
template <class Meanwhile>
bool finishes(MPI_Request& request, Timeout timeout, const Meanwhile& meanwhile) {
  for (const Clock::time_point start = Clock::now(); Clock::now() - start < timeout;) {
    int done = 0;
    check(MPI_Test(&request, &done, MPI_STATUS_IGNORE), "finish an operation");
    if (done != 0) return true;
    meanwhile();
    std::this_thread::yield();
  }
  return false;
}

bool all_arrive(MPI_Comm comm, Timeout timeout) {
  MPI_Request request = MPI_REQUEST_NULL;
  check(MPI_Ibarrier(comm, &request), "start a barrier");
  return finishes(request, timeout, [] {});
}

[[noreturn]] void fail_late(Timeout timeout) {
  any_failed = true;
  fail(ErrorKind::kDevice, "some ranks did not answer within ", timeout.count(), " s");
}

// After a failure MPI_Finalize could wait for ever. The launcher ends all ranks once one has gone,
// so they first get a moment to report.
void end_mpi() {
  if (flag_of(MPI_Finalized)) return;
  if (!any_failed) {
    MPI_Finalize();
    return;
  }
  try {
    all_arrive(MPI_COMM_WORLD, kLastWords);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    // The process is ending anyway.
  }
}

void start_mpi() {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  require(!flag_of(MPI_Finalized), "MPI has already been finalised");
  if (flag_of(MPI_Initialized)) return;
  int provided = 0;
  check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided), "start");
  MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
  std::atexit(end_mpi);
}

class MpiCommunicator final : public parallel::HostCommunicator {
 public:
  MpiCommunicator(int rank, int size, MPI_Comm comm, Timeout timeout)
      : HostCommunicator(rank, size),
        comm_(comm),
        timeout_(timeout),
        lent_(new Lent{buffers(), {}, std::vector<Intent>(size)}) {}

  ~MpiCommunicator() override {
    if (failed_) return;  // a collective cannot be cancelled, so MPI keeps its memory
    delete lent_;
    if (!flag_of(MPI_Finalized)) MPI_Comm_free(&comm_);
  }

 private:
  // What unfinished requests point to.
  struct Lent {
    std::shared_ptr<Buffers> buffers;
    Intent intent;
    std::vector<Intent> intents;
    std::string alarm;
  };

  void deal(const Intent& intent, bool apart) override {
    lent_->intent = intent;
    move(MPI_Iallgather, &lent_->intent, lent_->intents.data(), sizeof(Intent));
    check_intents(lent_->intents);
    if (intent.bytes > INT_MAX / size()) {
      fail(ErrorKind::kUnsupported, "MPI moves at most 2 GiB at a time, but the call needs ",
           intent.bytes * size(), " bytes; give it fewer tokens");
    }
    move(apart ? MPI_Ialltoall : MPI_Iallgather, buffers()->sent.data(), buffers()->received.data(),
         static_cast<int>(intent.bytes));
  }

  void move(decltype(&MPI_Iallgather) start, const void* sent, void* received, int bytes) {
    MPI_Request request = MPI_REQUEST_NULL;
    check(start(sent, bytes, MPI_BYTE, received, bytes, MPI_BYTE, comm_, &request),
          "start a collective");
    if (!finishes(request, timeout_, [&] { listen(); })) fail_late(timeout_);
  }

  void listen() {
    if (failed_) fail(ErrorKind::kDevice, "the group of ranks was aborted");
    int found = 0;
    MPI_Status status{};
    check(MPI_Iprobe(MPI_ANY_SOURCE, kAlarmTag, comm_, &found, &status), "look for an alarm");
    if (found == 0) return;
    std::array<char, kMaxAlarmBytes + 1> reason{};
    check(MPI_Recv(reason.data(), kMaxAlarmBytes, MPI_CHAR, status.MPI_SOURCE, kAlarmTag, comm_,
                   MPI_STATUS_IGNORE),
          "receive an alarm");
    alarmed_ = true;
    fail(ErrorKind::kDevice, "rank ", status.MPI_SOURCE, " failed: ", reason.data());
  }

  void stop(const std::string& reason) override {
    any_failed = failed_ = true;
    int level = 0;
    if (alarmed_ || flag_of(MPI_Finalized) || MPI_Query_thread(&level) != MPI_SUCCESS) return;
    if (level != MPI_THREAD_MULTIPLE && !flag_of(MPI_Is_thread_main)) return;
    std::string& alarm = lent_->alarm = reason.substr(0, kMaxAlarmBytes);
    std::vector<MPI_Request> requests(size(), MPI_REQUEST_NULL);
    for (int peer = 0; peer < size(); ++peer) {
      if (peer == rank()) continue;
      MPI_Isend(alarm.data(), static_cast<int>(alarm.size()), MPI_CHAR, peer, kAlarmTag, comm_,
                &requests[peer]);
    }
    const Clock::time_point start = Clock::now();
    for (MPI_Request& request : requests) {
      finishes(request, kLastWords - (Clock::now() - start), [] {});
    }
  }

  MPI_Comm comm_;
  Timeout timeout_;
  Lent* lent_;
  std::atomic<bool> failed_ = false;
  std::atomic<bool> alarmed_ = false;
};

}  // namespace

extern "C" Communicator* attnkit_mpi_communicator(const MpiOptions* options) {
  start_mpi();
  MPI_Comm parent = options->parent ? MPI_Comm_f2c(*options->parent) : MPI_COMM_WORLD;
  require(parent != MPI_COMM_NULL && parent != MPI_Comm(), "MPI has no communicator ",
          options->parent.value_or(0));
  // Splitting blocks, so it waits until all are known to be there.
  if (!all_arrive(parent, options->timeout)) fail_late(options->timeout);
  MPI_Comm comm = MPI_COMM_NULL;
  check(MPI_Comm_split(parent, options->group, 0, &comm), "make a group");
  MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
  int rank = 0;
  int size = 0;
  check(MPI_Comm_rank(comm, &rank), "find the rank");
  check(MPI_Comm_size(comm, &size), "count the ranks");
  return new MpiCommunicator(rank, size, comm, options->timeout);
}

}  // namespace attnkit
