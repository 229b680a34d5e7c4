// Intel's tile instructions, for Target::kAmx only. They are written as assembly because the
// intrinsics need a further compiler target, and GCC's do not say that they touch memory.
//
// A tile is 16 lines of 64 bytes. A product takes lines of 32 bf16 inputs on the left, and on the
// right a line for each pair of inputs with the pairs of 16 outputs. Its sums are fp32, and a line
// of them depends on no other line of the left tile.
#pragma once

#include <array>
#include <cstdint>

namespace attnkit::cpu::amx {

constexpr int kLines = 16;
constexpr int kLineBytes = 64;
constexpr int kTileBytes = kLines * kLineBytes;
constexpr int kStepInputs = 32;

#ifdef __x86_64__
/// This thread may use the tiles while it lives. Tiles 0 to 4 have `lines` lines.
class Session {
 public:
  explicit Session(int lines = kLines) {
    struct alignas(64) {
      std::array<std::uint8_t, 16> palette{1};
      std::array<std::uint16_t, 16> line_bytes{};
      std::array<std::uint8_t, 16> lines{};
    } config;
    for (int tile = 0; tile < 8; ++tile) {
      config.line_bytes[tile] = kLineBytes;
      config.lines[tile] = static_cast<std::uint8_t>(tile <= 4 ? lines : kLines);
    }
    asm volatile("ldtilecfg %0" : : "m"(config));
  }
  ~Session() { asm volatile("tilerelease"); }
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
};

template <int kTile>
void clear() {
  asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
}

/// Strides are in bytes.
template <int kTile>
void load(const void* from, std::int64_t stride = kLineBytes) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(kTile) : "memory");
}

/// The same for data that should not displace anything from L1.
template <int kTile>
void stream(const void* from, std::int64_t stride = kLineBytes) {
  asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(kTile) : "memory");
}

template <int kTile>
void store(void* to, std::int64_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(stride), "i"(kTile) : "memory");
}

template <int kSums, int kLeft, int kRight>
void multiply() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kLeft), "i"(kRight));
}
#endif

}  // namespace attnkit::cpu::amx
