#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "attnkit/parallel.hpp"

namespace attnkit::parallel {

inline std::int64_t bytes_of(const Tensor& tensor) {
  return tensor.numel() * static_cast<std::int64_t>(size_of(tensor.dtype()));
}

void check_timeout(Timeout timeout);

/// A communicator over a library that moves bytes between CPU memories. It adds in the order of the
/// ranks and rounds once, so every rank and every run gets the same bits.
class HostCommunicator : public Communicator {
 protected:
  /// What a rank is about to do. All must be doing the same.
  struct Intent {
    enum Operation : std::int8_t { kAllReduce, kAllGather, kAllToAll };

    std::int64_t bytes = 0;  // that it gives to each rank
    Operation operation = kAllReduce;
    DType dtype = DType::kF32;

    friend bool operator==(const Intent&, const Intent&) = default;
  };

  struct Buffers {
    std::vector<std::byte> sent;
    std::vector<std::byte> received;
  };

  HostCommunicator(int rank, int size) : Communicator(rank, size) {}

  /// Makes part r of `received` what rank r has for this one: the start of its `sent`, or with
  /// `apart` this rank's part of it. It calls `check_intents` first.
  virtual void deal(const Intent& intent, bool apart) = 0;
  static void check_intents(std::span<const Intent> intents);

  /// A library that may still use them after a failure keeps a reference.
  const std::shared_ptr<Buffers>& buffers() const { return buffers_; }

 private:
  void sum(Context& context, const Tensor& values) final;
  void gather(Context& context, const Tensor& own, const Tensor& all) final;
  void exchange(Context& context, const Tensor& sent, const Tensor& received) final;

  void stage(Context& context, const Tensor& tensor, std::int64_t part_bytes);
  void unstage(Context& context, const Tensor& tensor);

  std::shared_ptr<Buffers> buffers_ = std::make_shared<Buffers>();
};

}  // namespace attnkit::parallel

// What the MPI library exports. It throws attnkit::Error, and the caller owns the result.
extern "C" attnkit::Communicator* attnkit_mpi_communicator(const attnkit::MpiOptions* options);
