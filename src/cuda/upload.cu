// A list travels in the arguments of a kernel. Unlike a copy, that needs no pinned memory, never
// waits, and lets the next kernel start early.
#include <algorithm>

#include "cuda/launch.hpp"
#include "cuda/threads.cuh"
#include "cuda/upload.hpp"

namespace attnkit::cuda {
namespace {

constexpr int kThreads = 128;
// A launch takes longer the more it carries, and may carry 32764 bytes.
constexpr int kSmall = 128;
constexpr int kMedium = 1000;
constexpr int kLarge = 8000;

template <int kCapacity>
struct Parcel {
  std::int32_t* to;
  int count;
  std::int32_t values[kCapacity];
};

template <int kCapacity>
__global__ void __launch_bounds__(kThreads)
    unpack(const __grid_constant__ Parcel<kCapacity> parcel) {
  wait_for_earlier_kernels();
  const int at = static_cast<int>(blockIdx.x * kThreads + threadIdx.x);
  if (at < parcel.count) parcel.to[at] = parcel.values[at];
}

template <int kCapacity>
void send(const Step& step, const Gpu& gpu, std::int32_t* to,
          std::span<const std::int32_t> values) {
  Parcel<kCapacity> parcel{to, static_cast<int>(values.size())};
  std::ranges::copy(values, parcel.values);
  launch(step, gpu, unpack<kCapacity>,
         {.blocks = ceil_div(parcel.count, kThreads), .threads = kThreads}, parcel);
}

}  // namespace

void load_upload_kernels() {
  load(unpack<kSmall>);
  load(unpack<kMedium>);
  load(unpack<kLarge>);
}

void run_upload(const Step& step, const Gpu& gpu, std::int32_t* to,
                std::span<const std::int32_t> values) {
  for (std::size_t first = 0; first < values.size(); first += kLarge) {
    const auto part = values.subspan(first, std::min<std::size_t>(kLarge, values.size() - first));
    const auto send_part = part.size() <= kSmall    ? send<kSmall>
                           : part.size() <= kMedium ? send<kMedium>
                                                    : send<kLarge>;
    send_part(step, gpu, to + first, part);
  }
}

}  // namespace attnkit::cuda
