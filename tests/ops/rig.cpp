#include "ops/rig.hpp"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <utility>

#include "core/elements.hpp"
#include "core/fail.hpp"
#include "support/targets.hpp"

namespace attnkit::test {
namespace {

// A limit holds for a whole tensor. Parts are checked too, so that a long sequence cannot hide a
// wrong short one, with room for the scatter of a small sample.
constexpr double kPartScatter = 2;
constexpr int kLongestStepped = 8;  // on a GPU, longer sequences go to the chunked kernels
// The same for a core, at most.
constexpr int kLongestSteppedGdn = 24;
constexpr int kLongestSteppedKda = 32;
constexpr std::size_t kMostPartsShown = 8;

// The errors of equal parts of two runs of values, to show where a fault lies.
std::string errors_by_part(std::span<const double> actual, std::span<const double> expected,
                           std::size_t part_size) {
  std::ostringstream text;
  text << std::setprecision(2);
  const std::size_t end = std::min(actual.size(), kMostPartsShown * part_size);
  for (std::size_t begin = 0; begin < end; begin += part_size) {
    const std::size_t size = std::min(part_size, actual.size() - begin);
    text << ' ' << relative_error(actual.subspan(begin, size), expected.subspan(begin, size));
  }
  return text.str();
}

std::string output_errors_by_head(const Outputs& outputs, int begin, int length, int heads) {
  const auto head_major = [&](const Array& output) {
    const std::int64_t dim = std::ssize(output.rows(0)) / heads;
    const Tensor rows = output.tensor().slice(0, begin, length);
    return Array(rows.reshape({length, heads, dim}).transpose(0, 1));
  };
  const Array actual = head_major(outputs.actual);
  return errors_by_part(actual.values(), head_major(outputs.expected).values(),
                        actual.rows(0).size());
}

// Keeps a failure short when every sequence or slot is wrong.
void report(const std::vector<std::string>& faults) {
  if (faults.empty()) return;
  std::string text;
  for (std::size_t i = 0; i < std::min(faults.size(), kMostPartsShown); ++i)
    text += faults[i] + "\n";
  ADD_FAILURE() << text << faults.size() << " in all";
}

}  // namespace

Config oracle_config(Config config) {
  // The history's type is part of the definition: inputs are rounded to it.
  config.history_dtype = config.history_dtype.value_or(config.dtype);
  config.dtype = config.state_dtype = DType::kF64;
  config.f32_decay = config.f32_beta = false;
  config.layout = Layout::kSeparate;
  config.state_order = StateOrder::kValueKey;
  config.unaligned = config.history_channels_first = config.three_histories = config.deferred =
      false;
  config.slot_gap = 0;
  return config;
}

Rig::Rig(Context& context, const Config& config)
    : context_(context), config_(config), weights_(random_weights(config, random_)) {
  const int heads = config.op == Op::kConv ? 0 : config.value_heads;
  Array history =
      Array::normal(random_, {config.slots, config.width - 1 + config.drafts, config.channels()})
          .rounded_to(config.history_dtype.value_or(config.dtype));
  Array state = Array::normal(random_, {config.slots, heads, config.value_dim, config.key_dim}, 0.2)
                    .rounded_to(config.state_dtype);
  for (const int slot : config.nan_slots) {
    std::ranges::fill(history.rows(slot), NAN);
    std::ranges::fill(state.rows(slot), NAN);
  }
  device_ = std::make_unique<Runner>(context, config, weights_, history, state);
  oracle_ = std::make_unique<Runner>(reference_context(), oracle_config(config), weights_, history,
                                     state);
}

Inputs Rig::random_inputs(int tokens) {
  return test::random_inputs(config_, weights_, tokens, random_);
}

Outputs Rig::run(const Call& call, const Inputs& inputs) {
  stage(call, inputs);
  device_->launch();
  return verify();
}

bool Rig::is_real_slot(int slot) const {
  return slot >= (call_.slot_zero_is_padding ? 1 : 0) && slot < config_.slots;
}

// Worked out here from the interface's words, since the back ends share one reading of a batch.
bool Rig::is_padding(const Piece& piece) const {
  if (!is_real_slot(piece.slots[0])) return true;
  if (!piece.accepted) return false;
  const int resume_column = piece.fresh ? 0 : std::max(*piece.accepted, 1) - 1;
  return piece.length > config_.drafts + 1 || resume_column > config_.drafts ||
         !is_real_slot(piece.slots[resume_column]);
}

void Rig::stage(const Call& call, const Inputs& inputs) {
  call_ = call;
  oracle_call_ = {};
  live_.clear();
  is_live_row_.assign(call.rows(), false);
  const auto live_tokens = static_cast<int>(call.live_tokens.value_or(call.rows()));
  int begin = 0;
  for (int index = 0; index < std::ssize(call.pieces); ++index) {
    Piece piece = call.pieces[index];
    const int length = std::clamp(live_tokens - begin, 0, piece.length);
    const bool padding = is_padding(piece);
    for (int& slot : piece.slots) slot = !padding && is_real_slot(slot) ? slot : -1;
    if (!padding && length > 0) {
      std::vector<int> slots(piece.slots.begin(),
                             piece.slots.begin() + (piece.accepted ? length : 1));
      std::erase(slots, -1);
      live_.push_back({index, begin, length, slots});
      std::fill_n(is_live_row_.begin() + begin, length, true);
    }
    begin += std::exchange(piece.length, length);
    oracle_call_.pieces.push_back(piece);
  }
  oracle_call_.trailing_rows = call.rows() - oracle_call_.rows();

  inputs_ = inputs.rounded_for(config_);
  for (int row = 0; row < call.rows(); ++row) {
    if (!is_live_row_[row]) inputs_.spoil(row, 1);
  }
  device_->stage(call, inputs_);
}

Outputs Rig::verify() {
  SCOPED_TRACE(concat("call ", calls_verified_, "; ", describe_kernels(context_)));
  check_kernels();
  std::vector<int> history_slots;
  std::vector<int> state_slots;
  for (const Live& sequence : live_) {
    if (config_.op != Op::kCore) history_slots.push_back(sequence.state_slots[0]);
    if (config_.op == Op::kConv) continue;
    state_slots.insert(state_slots.end(), sequence.state_slots.begin(), sequence.state_slots.end());
  }
  device_->fetch(history_slots, state_slots);
  oracle_->stage(oracle_call_, inputs_);
  oracle_->launch();
  oracle_->fetch(history_slots, state_slots);

  Outputs outputs{device_->output(), oracle_->output()};
  check_output(outputs);
  check_history(history_slots);
  check_states(state_slots);
  ++calls_verified_;
  return outputs;
}

double Rig::limit() const {
  const double activations =
      std::max(error_limit(config_.dtype), config_.stress ? kStressLimit : 0);
  if (config_.op == Op::kConv || calls_verified_ == 0) return activations;
  if (config_.state_dtype == DType::kBF16) return kBf16PoolLimit;
  return std::max(activations, error_limit(config_.state_dtype));
}

void Rig::check_output(const Outputs& outputs) const {
  EXPECT_LE(relative_error(outputs.actual.values(), outputs.expected.values()), limit())
      << "the whole output";
  std::vector<std::string> faults;
  for (int row = 0; row < call_.rows(); ++row) {
    if (!is_live_row_[row] && root_mean_square(outputs.actual.rows(row)) != 0) {
      faults.push_back(concat("padding row ", row, " is not zero"));
    }
  }
  report(std::exchange(faults, {}));

  const double scale = root_mean_square(outputs.expected.values());
  for (const Live& sequence : live_) {
    const auto actual = outputs.actual.rows(sequence.begin, sequence.length);
    const auto expected = outputs.expected.rows(sequence.begin, sequence.length);
    const double error = relative_error(actual, expected, scale);
    if (error <= kPartScatter * limit()) continue;
    const int step = sequence.length > 128 ? 64 : 16;
    const int heads = config_.op == Op::kConv ? 1 : config_.value_heads;
    faults.push_back(concat(
        "output of sequence ", sequence.index, " (", sequence.length, " rows from ", sequence.begin,
        "): error ", error, "; by ", step,
        " tokens:", errors_by_part(actual, expected, step * outputs.actual.rows(0).size()),
        "; by head:", output_errors_by_head(outputs, sequence.begin, sequence.length, heads)));
  }
  report(faults);
}

void Rig::check_history(const std::vector<int>& slots) const {
  const Array actual = device_->history();
  const Array expected = oracle_->history();
  std::vector<std::string> faults;
  for (const int slot : slots) {
    if (same_values(actual.rows(slot), expected.rows(slot))) continue;
    faults.push_back(
        concat("history of slot ", slot, " differs; by row:",
               errors_by_part(actual.rows(slot), expected.rows(slot), config_.channels())));
  }
  report(faults);
}

void Rig::check_states(const std::vector<int>& slots) const {
  const double allowed = std::max(limit(), error_limit(config_.state_dtype));
  std::vector<std::string> faults;
  for (const int slot : slots) {
    const Array actual = device_->state(slot);
    const Array expected = oracle_->state(slot);
    const double error = relative_error(actual.values(), expected.values());
    if (error <= allowed) continue;
    faults.push_back(concat(
        "state of slot ", slot, ": error ", error, " over ", allowed,
        "; by head:", errors_by_part(actual.values(), expected.values(), actual.rows(0).size())));
  }
  report(faults);
}

// Results alone would not show that a fast kernel has stopped taking its cases.
void Rig::check_kernels() const {
  const bool on_gpu = context_.device().kind == DeviceKind::kCuda;
  if (!on_gpu || config_.op == Op::kConv || call_.hint == LengthHint::kTooSmall) return;
  const auto is_common = [](int dim) { return dim == 64 || dim == 128; };
  const bool can_chunk = size_of(config_.dtype) == 2 && !config_.unaligned &&
                         is_common(config_.key_dim) && is_common(config_.value_dim);
  const auto is_long = [&](const Live& sequence) {
    return sequence.length > kLongestStepped && !call_.pieces[sequence.index].accepted;
  };
  const bool can_fuse = config_.op == Op::kMixer && can_chunk && config_.key_dim == 128 &&
                        config_.value_dim == 128 && config_.width == 4 &&
                        config_.slot_gap % 4 == 0 && !config_.history_dtype &&
                        config_.value_heads == config_.key_heads * (config_.per_channel ? 1 : 2);
  const int longest = config_.per_channel ? kLongestSteppedKda : kLongestSteppedGdn;
  const auto must_chunk = [&](const Live& sequence) {
    return is_long(sequence) && (can_fuse || sequence.length > longest);
  };
  if (can_chunk && std::ranges::any_of(live_, must_chunk)) {
    const auto ran = [&](const char* name) { return ran_kernel(context_, name); };
    EXPECT_TRUE(runs_hopper_kernels(context_)
                    ? ran("scan_hopper") || ran("chunked_pipeline") || ran("chunked_fused")
                    : ran("scan_portable"));
  }
  if (config_.hopper_route != nullptr && runs_hopper_kernels(context_)) {
    EXPECT_TRUE(ran_kernel(context_, config_.hopper_route));
  }
  if (can_fuse && !live_.empty()) {
    EXPECT_TRUE(ran_kernel(context_, "recurrent_mixer")) << describe_kernels(context_);
  }
  if (!live_.empty() && std::ranges::none_of(live_, is_long)) {
    EXPECT_TRUE(ran_kernel(context_, "recurrent"));
  }
}

}  // namespace attnkit::test
