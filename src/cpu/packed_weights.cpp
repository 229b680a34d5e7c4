#include "cpu/packed_weights.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <vector>

#include "core/elements.hpp"
#include "cpu/amx.hpp"

namespace attnkit::cpu {
namespace {

constexpr int kPanelOutputs = PackedWeights::kPanelOutputs;
// Inputs of a row that move at a time, so that their part of the panel stays in L1.
constexpr std::int64_t kPieceInputs = 256;

struct SourceRow {
  const std::byte* data;  // perhaps unaligned
  DType dtype;
};

std::vector<SourceRow> stack_rows(std::span<const Tensor> blocks) {
  std::vector<SourceRow> rows;
  for (const Tensor& block : blocks) {
    const auto* data = static_cast<const std::byte*>(block.data());
    const std::size_t row_bytes = block.stride(0) * size_of(block.dtype());
    for (std::int64_t row = 0; row < block.size(0); ++row) {
      rows.push_back({data + row * row_bytes, block.dtype()});
    }
  }
  return rows;
}

void read_floats(const SourceRow& row, std::int64_t first, std::int64_t count, float* to) {
  if (row.dtype == DType::kF32) {
    std::memcpy(to, row.data + first * sizeof(float), count * sizeof(float));
    return;
  }
  for (std::int64_t i = 0; i < count; ++i) {
    to[i] = static_cast<float>(load_element(row.data, row.dtype, first + i));
  }
}

bool is_exact_in_bf16(const SourceRow& row, std::int64_t inputs) {
  if (row.dtype == DType::kBF16) return true;
  std::array<float, kPieceInputs> values{};
  std::uint32_t bits = 0;
  for (std::int64_t first = 0; first < inputs; first += kPieceInputs) {
    read_floats(row, first, std::min(kPieceInputs, inputs - first), values.data());
    for (const float value : values) bits |= std::bit_cast<std::uint32_t>(value);
  }
  return (bits & 0xFFFF) == 0;
}

DType storage_type(const std::vector<SourceRow>& rows, std::int64_t inputs, DType activations) {
  const auto exact = [&](const SourceRow& row) { return is_exact_in_bf16(row, inputs); };
  const auto is_f16 = [](const SourceRow& row) { return row.dtype == DType::kF16; };
  if (activations == DType::kBF16) return DType::kBF16;
  if (std::all_of(rows.begin(), rows.end(), is_f16)) return DType::kF16;
  return std::all_of(rows.begin(), rows.end(), exact) ? DType::kBF16 : DType::kF32;
}

// Copies `bytes` into one output's column of a panel, kUnit bytes to each line.
template <std::size_t kUnit>
void scatter(const void* from, std::size_t bytes, std::byte* column) {
  const auto* source = static_cast<const std::byte*>(from);
  const std::size_t whole = bytes / kUnit * kUnit;
  for (std::size_t at = 0; at < whole; at += kUnit) {
    std::memcpy(column + at * kPanelOutputs, source + at, kUnit);
  }
  if (whole < bytes) std::memcpy(column + whole * kPanelOutputs, source + whole, bytes - whole);
}

void pack_piece(const PackedWeights& packed, const SourceRow& row, std::int64_t output,
                std::int64_t first) {
  const std::int64_t count = std::min(kPieceInputs, packed.inputs() - first);
  const std::size_t size = size_of(packed.dtype());
  const void* source = row.data + first * size;
  std::array<float, kPieceInputs> floats;
  std::array<std::uint16_t, kPieceInputs> rounded;
  if (row.dtype != packed.dtype()) {
    read_floats(row, first, count, floats.data());
    source = floats.data();
    if (packed.dtype() == DType::kBF16) {
      std::transform(floats.begin(), floats.begin() + count, rounded.begin(), float_to_bf16);
      source = rounded.data();
    }
  }
  std::byte* lines = packed.panel(output) + first * size * kPanelOutputs;
  const std::int64_t lane = output % kPanelOutputs;
  if (packed.dtype() == DType::kF16) {
    scatter<2>(source, count * size, lines + lane * 2);
  } else {
    scatter<4>(source, count * size, lines + lane * 4);
  }
}

}  // namespace

PackedWeights::PackedWeights(Backend& backend, std::int64_t outputs, std::int64_t inputs,
                             DType dtype)
    : PackedMatrix(outputs, inputs),
      dtype_(dtype),
      panel_bytes_(ceil_div<std::int64_t>(inputs, amx::kStepInputs) * amx::kStepInputs *
                   kPanelOutputs * static_cast<std::int64_t>(size_of(dtype))),
      memory_(backend.allocate(
          checked_product(groups() * (kGroupOutputs / kPanelOutputs), panel_bytes_))) {}

std::unique_ptr<PackedWeights> pack_weights(Backend& backend, const Threads& threads,
                                            std::span<const Tensor> blocks, DType activations) {
  require(!blocks.empty(), "pack: there are no weights");
  const std::int64_t inputs = blocks.front().size(1);
  for (const Tensor& block : blocks) {
    require(block.rank() == 2 && block.size(1) == inputs && inputs > 0 &&
                is_floating(block.dtype()) && (block.stride(1) == 1 || inputs == 1),
            "pack: weights must be floating [rows, inputs=", inputs, "] with contiguous rows, got ",
            block.dtype(), " ", block.shape(), " with strides ", block.strides());
  }
  const std::vector<SourceRow> rows = stack_rows(blocks);
  const auto outputs = static_cast<std::int64_t>(rows.size());
  auto packed = std::make_unique<PackedWeights>(backend, outputs, inputs,
                                                storage_type(rows, inputs, activations));
  // About a huge page at a time, so that threads do not wait on one page fault.
  const std::int64_t grain = ceil_div<std::int64_t>(2 << 20, packed->panel_bytes());
  const auto panels = ceil_div<std::int64_t>(outputs, kPanelOutputs);
  threads.parallel_for(panels, grain, [&](std::int64_t panel, int /*thread*/) {
    const std::int64_t end = std::min(outputs, (panel + 1) * kPanelOutputs);
    for (std::int64_t first = 0; first < inputs; first += kPieceInputs) {
      for (std::int64_t output = panel * kPanelOutputs; output < end; ++output) {
        pack_piece(*packed, rows[output], output, first);
      }
    }
  });
  return packed;
}

PackedHeads::PackedHeads(Backend& backend, const Threads& threads, std::span<const Tensor> heads,
                         DType activations)
    : PackedMatrix(heads.front().size(0), heads.front().size(1)) {
  std::vector<double> zeros(inputs());
  const Tensor padding(zeros.data(), heads.front().dtype(), {first_output(1) - outputs(), inputs()},
                       {0, 1}, {});
  std::vector<Tensor> blocks;
  for (const Tensor& head : heads) {
    require(head.shape() == heads.front().shape(), "pack: heads must have one shape, got ",
            heads.front().shape(), " and ", head.shape());
    blocks.insert(blocks.end(), {head, padding});
  }
  stacked_ = pack_weights(backend, threads, blocks, activations);
}

}  // namespace attnkit::cpu
