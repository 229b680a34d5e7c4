#include "ops/serving_rig.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/elements.hpp"
#include "core/fail.hpp"
#include "support/targets.hpp"

namespace attnkit::test {

Piece chain(int length, int slot) {
  std::vector<int> parents(length);
  std::iota(parents.begin(), parents.end(), -1);
  return tree(parents, slot);
}

Piece tree(const std::vector<int>& parents, int slot) {
  return {.length = static_cast<int>(parents.size()), .slots = {slot}, .parents = parents};
}

Piece saving(Piece piece, const std::vector<Save>& checkpoints) {
  piece.checkpoints = checkpoints;
  return piece;
}

ServingRig::ServingRig(Context& context, const Config& config)
    : context_(context), config_(config), weights_(random_weights(config, random_)) {
  const int past = config.width - 1;
  const int heads = config.op == Op::kConv ? 0 : config.value_heads;
  Array history(Dims{config.slots, past + 1 + config.drafts, config.channels()}, NAN);
  Array state(Dims{config.slots, heads, config.value_dim, config.key_dim}, NAN);
  for (int slot = 0; slot < config.slots; ++slot) {
    const Memory& memory = slots_.emplace_back(
        Memory{Array::normal(random_, {1, past, config.channels()})
                   .rounded_to(config.history_dtype.value_or(config.dtype)),
               Array::normal(random_, {1, heads, config.value_dim, config.key_dim}, 0.2)
                   .rounded_to(config.state_dtype)});
    if (std::ranges::count(config.nan_slots, slot) > 0) continue;
    std::ranges::copy(memory.history.values(), history.rows(slot).begin());
    std::ranges::copy(memory.state.values(), state.rows(slot).begin());
  }
  device_ = std::make_unique<Runner>(context, config, weights_, history, state);
}

Inputs ServingRig::random_inputs(int tokens) {
  return test::random_inputs(config_, weights_, tokens, random_);
}

bool ServingRig::is_padding(const Piece& piece) const {
  for (int token = 0; token < std::ssize(piece.parents); ++token) {
    if (piece.parents[token] < -1 || piece.parents[token] >= token) return true;
  }
  return !is_slot(piece.slots[0]) || std::ssize(piece.parents) > 1 + config_.drafts;
}

ServingRig::Memory ServingRig::blank_memory() const {
  return {Array(slots_[0].history.tensor().shape()), Array(slots_[0].state.tensor().shape())};
}

Array ServingRig::advance(Memory& memory, const Inputs& inputs) const {
  Config config = oracle_config(config_);
  config.slots = 1;
  Runner oracle(reference_context(), config, weights_, memory.history, memory.state);
  oracle.stage({{resumed(static_cast<int>(inputs.qkv.tensor().size(0)), 0)}}, inputs);
  oracle.launch();
  const bool recurs = config.op != Op::kConv;
  oracle.fetch({0}, std::vector(recurs ? 1 : 0, 0));
  memory.history = oracle.history();
  if (recurs) std::ranges::copy(oracle.state(0).values(), memory.state.values().begin());
  return oracle.output();
}

Array ServingRig::expect_of(int index, const Inputs& inputs, std::vector<int>& written) {
  const Piece& piece = call_.pieces[index];
  Memory& memory = slots_[piece.slots[0]];
  written.push_back(piece.slots[0]);
  if (piece.fresh) memory = blank_memory();
  if (piece.parents.empty()) {
    for (const Save& save : piece.checkpoints) {
      if (!is_slot(save.slot) || save.length < 1 || save.length > piece.length) continue;
      advance(slots_[save.slot] = memory, inputs.slice(0, save.length));
      written.push_back(save.slot);
    }
    return advance(memory, inputs);
  }
  Array output(
      Dims{piece.length, config_.op == Op::kConv ? config_.channels() : config_.value_channels()});
  drafts_[index] = {memory};
  for (int token = 0; token < piece.length; ++token) {
    Memory node = drafts_[index][1 + piece.parents[token]];
    std::ranges::copy(advance(node, inputs.slice(token, 1)).values(), output.rows(token).begin());
    drafts_[index].push_back(node);
  }
  return output;
}

Array ServingRig::run(const Call& call, const Inputs& inputs) {
  call_ = call;
  drafts_.assign(call.pieces.size(), {});
  Inputs rounded = inputs.rounded_for(config_);
  std::vector<Array> expected(call.pieces.size());
  std::vector<int> written;
  int begin = 0;
  for (int index = 0; index < std::ssize(call.pieces); begin += call.pieces[index++].length) {
    const Piece& piece = call.pieces[index];
    if (is_padding(piece)) {
      rounded.spoil(begin, piece.length);
    } else if (piece.length > 0) {
      expected[index] = expect_of(index, rounded.slice(begin, piece.length), written);
    }
  }
  // The oracle shares the reference's context, and takes its workspace away, so it goes first.
  device_->stage(call, rounded);
  launch();
  SCOPED_TRACE(concat("call ", calls_++, "; ", describe_kernels(context_)));
  fetch(written);

  const Array output = device_->output();
  begin = 0;
  for (int index = 0; index < std::ssize(call.pieces); begin += call.pieces[index++].length) {
    const auto actual = output.rows(begin, call.pieces[index].length);
    if (actual.empty()) continue;
    if (is_padding(call.pieces[index])) {
      EXPECT_EQ(root_mean_square(actual), 0) << "padding sequence " << index;
    } else {
      EXPECT_LE(relative_error(actual, expected[index].values()), limit()) << "sequence " << index;
    }
  }
  return output;
}

void ServingRig::commit(const std::vector<std::int32_t>& kept) {
  ops::commit(context_, device_->batch, device_->commit_args(kept));
  std::vector<int> written;
  for (int index = 0; index < std::ssize(kept); ++index) {
    if (kept[index] < 0 || kept[index] >= std::ssize(drafts_[index])) continue;
    written.push_back(call_.pieces[index].slots[0]);
    slots_[written.back()] = drafts_[index][kept[index]];
    drafts_[index].clear();
  }
  fetch(written);
}

Array ServingRig::expect_slots(const std::vector<int>& slots) {
  SCOPED_TRACE(concat("after ", calls_, " calls"));
  const bool recurs = config_.op != Op::kConv;
  if (config_.deferred && recurs) ops::fold(context_, device_->fold_args(slots));
  fetch(slots);
  const Array history = device_->history();
  Array state;
  for (const int slot : slots) {
    const std::span<const double> rows = slots_[slot].history.values();
    EXPECT_TRUE(config_.op == Op::kCore || same_values(history.rows(slot).first(rows.size()), rows))
        << "the history of slot " << slot;
    if (!recurs) continue;
    state = device_->state(slot);
    EXPECT_LE(relative_error(state.values(), slots_[slot].state.values()), limit())
        << "the state of slot " << slot;
  }
  return state;
}

void ServingRig::fetch(const std::vector<int>& written) {
  const std::vector<int> none;
  device_->fetch(config_.op == Op::kCore ? none : written,
                 config_.op == Op::kConv ? none : written);
}

double ServingRig::limit() const {
  if (config_.state_dtype == DType::kBF16) return kBf16PoolLimit;
  return std::max({error_limit(config_.dtype), error_limit(config_.state_dtype),
                   config_.stress ? kStressLimit : 0});
}

}  // namespace attnkit::test
