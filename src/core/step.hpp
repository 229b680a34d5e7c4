#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "attnkit/context.hpp"
#include "core/fail.hpp"
#include "core/sequences.hpp"

namespace attnkit {

class Backend;

/// Hands out pieces of the workspace. Without memory it only counts, and returns addresses that
/// are aligned and distinct like real ones, but must not be followed.
class Arena {
 public:
  static constexpr std::size_t kAlignment = 256;

  /// Gives back everything taken during its lifetime. Stream order makes the reuse safe.
  class Scope {
   public:
    explicit Scope(Arena& arena) : arena_(arena), used_(arena.used_) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { arena_.used_ = used_; }

   private:
    Arena& arena_;
    std::size_t used_;
  };

  Arena() = default;
  Arena(void* data, std::size_t capacity)
      : base_(reinterpret_cast<std::uintptr_t>(data)), capacity_(capacity) {}

  void* take(std::size_t bytes) {
    const std::size_t begin = used_;
    used_ += ceil_div(bytes, kAlignment) * kAlignment;
    peak_ = used_ > peak_ ? used_ : peak_;
    require(used_ <= capacity_, "a kernel took more workspace than it planned for");
    return reinterpret_cast<void*>(base_ + begin);  // NOLINT(performance-no-int-to-ptr)
  }

  template <class T>
  T* take_array(std::size_t count) {
    return static_cast<T*>(take(count * sizeof(T)));
  }

  /// What is left to take. It means nothing while planning.
  std::size_t spare() const { return (capacity_ - used_) / kAlignment * kAlignment; }
  std::size_t peak() const { return peak_; }

 private:
  std::uintptr_t base_ = kAlignment;
  std::size_t capacity_ = SIZE_MAX;
  std::size_t used_ = 0;
  std::size_t peak_ = 0;
};

/// The kernels that one call considered. Names and reasons are string literals.
class KernelLog {
 public:
  void clear() { size_ = 0; }
  void ran(const char* kernel) { declined(kernel, nullptr); }
  void declined(const char* kernel, const char* reason) {
    if (size_ < choices_.size()) choices_[size_++] = {kernel, reason};
  }
  std::span<const KernelChoice> choices() const { return {choices_.data(), size_}; }

 private:
  std::array<KernelChoice, 32> choices_;
  std::size_t size_ = 0;
};

/// The CPU's copies of a batch on a GPU.
using HostCopies = std::vector<std::vector<std::byte>>;

/// One pass over a call. Every call makes two. The planning pass checks arguments, chooses kernels
/// and takes workspace, but touches no tensor; the second pass does the same, or a part of it, and
/// runs. So whatever can be refused is refused before any state changes, and size queries cannot
/// drift from calls.
struct Step {
  Backend& backend;
  void* stream;
  Arena arena;
  KernelLog& log;
  bool planning;
  /// False in a size query, whose tensors have shapes but perhaps no memory.
  bool has_data;
  /// Given in Context::validate, whose only pass plans.
  HostCopies* host_copies = nullptr;
};

}  // namespace attnkit
