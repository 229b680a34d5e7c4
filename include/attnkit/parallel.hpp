// Runs one layer on several ranks, each with a thread or a process, a context and a cache.
//
// All ranks make the same calls in the same order. A rank on which a layer's call fails, even for a
// bad argument, aborts its communicators, as the others would wait for it.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "attnkit/layer.hpp"

namespace attnkit {

namespace detail {
struct PieceTable;
}

/// One rank's end of a group. One thread uses it at a time, but any may abort it. Derive from it
/// to bring another library.
///
/// The operations take contiguous tensors on the context's device, and run in the order of its
/// stream. Once one has failed, all throw kDevice.
class Communicator {
 public:
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  virtual ~Communicator();

  int rank() const { return rank_; }
  int size() const { return size_; }

  /// Replaces floating `values` by their sum over the ranks.
  void all_reduce(Context& context, const Tensor& values);
  /// Entry r of `all`, whose first axis counts the ranks, becomes rank r's `own`.
  void all_gather(Context& context, const Tensor& own, const Tensor& all);
  /// The first axes count the ranks. Entry r of `received` is what rank r has for this one.
  void all_to_all(Context& context, const Tensor& sent, const Tensor& received);

  /// Waits for the context's stream, and throws if the group has failed by then.
  void wait(Context& context);
  /// Gives the group up. The other ranks fail within its timeout.
  void abort(const std::string& reason) noexcept;
  /// What the operations so far have brought from other ranks. A sum counts as an all-to-all and
  /// an all-gather of its parts.
  std::int64_t bytes_received() const { return bytes_received_; }

 protected:
  Communicator(int rank, int size);

  // These get checked tensors that are not empty.
  virtual void sum(Context& context, const Tensor& values) = 0;
  virtual void gather(Context& context, const Tensor& own, const Tensor& all) = 0;
  virtual void exchange(Context& context, const Tensor& sent, const Tensor& received) = 0;
  /// Applies the timeout to all that the stream holds.
  virtual void watch(Context& /*context*/) {}
  /// Called once, at the first failure.
  virtual void stop(const std::string& /*reason*/) {}

 private:
  template <class Work>
  void attempt(const Work& work);

  int rank_;
  int size_;
  std::int64_t bytes_received_ = 0;
  std::mutex mutex_;
  std::optional<std::string> failure_;
};

/// How long an operation waits for the other ranks.
using Timeout = std::chrono::duration<double>;
constexpr Timeout kDefaultTimeout = std::chrono::seconds(60);

// Threads and MPI pass a GPU's data through the CPU, so they wait for the stream.

/// One for each of `ranks` threads of this process.
std::vector<std::shared_ptr<Communicator>> thread_communicators(int ranks,
                                                                Timeout timeout = kDefaultTimeout);

struct MpiOptions {
  /// MPI_Comm_c2f of the communicator whose processes all make this call; by default the world.
  std::optional<int> parent;
  /// Processes that give the same number form a group, in the parent's order.
  int group = 0;
  Timeout timeout = kDefaultTimeout;
};

/// It starts MPI if nobody has, and then also ends it with the process.
std::shared_ptr<Communicator> mpi_communicator(const MpiOptions& options = {});

/// NCCL among the ranks of `peers`, which only introduces them. Each needs a GPU of its own. Its
/// operations do not wait for the stream, and can be captured in a CUDA graph.
std::shared_ptr<Communicator> nccl_communicator(Context& context, Communicator& peers,
                                                Timeout timeout = kDefaultTimeout);
/// Uses an ncclComm_t, whose owner keeps it alive, watches its time, and aborts and destroys it.
std::shared_ptr<Communicator> adopt_nccl(Context& context, void* nccl_comm);

/// The groups that a rank belongs to; any may be left out. The tensor and prefill groups are the
/// rows and columns of a grid.
struct Ranks {
  /// Shares out the heads.
  std::shared_ptr<Communicator> tensor;
  /// Shares out a prefill's tokens, for KDA, GDN and sparse MLA.
  std::shared_ptr<Communicator> prefill;
  /// Shares out the positions in sparse MLA's caches. It is part of a tensor group, or one rank of
  /// each of several, or all ranks of several, one group after another.
  std::shared_ptr<Communicator> decode;
  /// The decode ranks take turns at holding this many positions. It must divide the page size.
  std::int64_t interleave = 1;
};

/// Which of a call's rows each prefill rank holds: those of the sequences that stay whole, and
/// then its pieces of the others. It serves every layer of the same kind and ranks.
///
/// KDA and GDN cut a sequence into a piece for each rank, in order. Sparse MLA, whose later tokens
/// cost more, cuts it into two for each, and rank r holds the r-th from either end.
class Pieces {
 public:
  /// The lengths of some sequences' pieces, by their index. An empty list keeps a sequence whole,
  /// as a speculative one must be.
  using Cuts = std::map<std::int64_t, std::vector<std::int64_t>>;

  /// Every prefill rank makes this call, with the new tokens of each sequence. Without `cuts`, one
  /// token stays whole and more are cut evenly. It waits for the device.
  Pieces(Context& context, const Layer& layer, std::span<const std::int64_t> lengths,
         const Cuts& cuts = {});

  std::span<const std::int64_t> lengths() const;
  /// The rows of the whole call that this rank holds, in order.
  std::span<const std::int32_t> rows() const;

 private:
  friend struct detail::PieceTable;
  std::shared_ptr<const detail::PieceTable> table_;
};

}  // namespace attnkit
