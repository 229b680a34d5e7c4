#include "attnkit/static_manager.hpp"

#include <algorithm>
#include <cmath>

#include "core/elements.hpp"
#include "core/fail.hpp"
#include "runtime/emitter.hpp"
#include "runtime/static_state.hpp"

namespace attnkit {
namespace {

using detail::ManagerState;

constexpr std::int64_t kMaxOffset = 1 << 30;

std::int64_t room_of(const ManagerState& state) {
  const std::int64_t end = std::min(state.exact_until + 1, state.model.max_positions);
  return std::max<std::int64_t>(end - state.position, 0);
}

// A prefill or decode, from its first check to its end.
class Run {
 public:
  Run(ManagerState& state, const StepFunction& model) : state_(state), model_(model) {
    state.check_idle();
    require(model != nullptr, "the step function is empty");
    require(state.model.vocab_size > 0, "prefill and decode need a model with a vocab_size");
    state.running = true;
  }
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;
  ~Run() {
    state_.running = false;
    // A call that was refused leaves the caller's own prepared step as it was.
    if (stepped_) state_.prepared = nullptr;
  }

  // Each sequence's tokens begin `stride` after those of the one before. Returns the logits.
  const Tensor& step(const StepRows& rows, const Token* tokens, std::int64_t stride = 0) {
    stepped_ = true;
    const StaticStep& step = state_.prepare(rows);
    for (std::int64_t sequence = 0; sequence < state_.options.batch; ++sequence) {
      std::copy_n(tokens + sequence * stride, rows.count(),
                  static_cast<Token*>(step.tokens.data()) + sequence * step.length);
    }
    model_(step);
    return step.logits;
  }

 private:
  ManagerState& state_;
  const StepFunction& model_;
  bool stepped_ = false;
};

void check_decode(const ManagerState& state, Token token) {
  require(state.options.batch == 1, "decoding needs a batch of 1, got ", state.options.batch);
  check_token(token, state.model.vocab_size);
}

class StaticTreeDecoder final : public TreeDecoder {
 public:
  StaticTreeDecoder(ManagerState& state, Run& run) : state_(state), run_(run) {}

  std::int64_t room() const override { return room_of(state_); }

  void run(std::span<const Token> tokens, const RowLinks& links) override {
    const std::int64_t longest = state_.steps.back().length;
    require(std::ssize(tokens) <= longest, "these lookahead sizes need a step of ", tokens.size(),
            " rows, but the longest has ", longest);
    logits_ = run_.step(StepRows(links), tokens.data()).select(0, 0);
  }

  Token best(std::int64_t row) const override { return greedy_token(logits_.select(0, row)); }
  void commit(std::int64_t row) override { state_.commit(row, 1); }

 private:
  ManagerState& state_;
  Run& run_;
  Tensor logits_;
};

void check_links(const RowLinks& links) {
  const std::size_t rows = links.offsets.size();
  require(links.sees.size() == rows * rows, "links.sees must have ", rows, " x ", rows,
          " entries, got ", links.sees.size());
  for (std::size_t row = 0; row < rows; ++row) {
    require(links.offsets[row] >= 0 && links.offsets[row] <= kMaxOffset, "links.offsets[", row,
            "] must be from 0 to ", kMaxOffset, ", got ", links.offsets[row]);
  }
}

void check_rows_see(const ManagerState& state, const StepRows& rows) {
  for (const MaskKind& kind : state.mask_kinds) {
    for (std::int64_t row = 0; row < rows.count(); ++row) {
      const std::int64_t offset = rows.offset(row);
      bool sees = std::min(state.position, kind.slots) > 0 && offset + 1 < kind.window;
      for (std::int64_t other = 0; other < rows.count() && !sees; ++other) {
        sees = rows.sees(row, other) && offset - rows.offset(other) < kind.window;
      }
      require(sees, "every row must see a key, but row ", row, " sees none");
    }
  }
}

template <class Load>
Token first_largest(std::int64_t count, const Load& load) {
  Token best = 0;
  auto largest = load(0);
  for (Token token = 0; token < count; ++token) {
    const auto value = load(token);
    if (value <= largest) continue;
    require(!std::isnan(value), "the logit of token ", token, " is NaN");
    best = token;
    largest = value;
  }
  return best;
}

}  // namespace

Token greedy_token(const Tensor& logits) {
  require(logits.rank() == 1 && logits.size(0) > 0 && is_floating(logits.dtype()) &&
              logits.device() == Device{} && logits.data() != nullptr,
          "logits must be floating-point [vocab_size] on the cpu, got ", logits.dtype(), " ",
          logits.shape());
  const std::int64_t stride = logits.stride(0);
  if (logits.dtype() == DType::kF32) {
    const auto* values = static_cast<const float*>(logits.data());
    return first_largest(logits.size(0), [=](Token token) { return values[token * stride]; });
  }
  return first_largest(logits.size(0), [&](Token token) {
    return load_element(logits.data(), logits.dtype(), token * stride);
  });
}

const Tensor& StaticStep::bind(std::string_view name, DType dtype, const Dims& shape) const {
  for (const std::vector<NamedTensor>* list : {&inputs, &outputs}) {
    const auto found = std::ranges::find(*list, name, &NamedTensor::name);
    if (found == list->end()) continue;
    const Tensor& tensor = found->tensor;
    require(tensor.dtype() == dtype && tensor.shape() == shape, "'", name, "' is ", dtype, " ",
            shape, " in the graph, but ", tensor.dtype(), " ", tensor.shape(), " in the manager");
    return tensor;
  }
  fail(ErrorKind::kInvalidArgument, "the graph has '", name, "', but the manager's step of ",
       length, " rows has no such input or output");
}

StaticManager::StaticManager(const StaticModel& model, const StaticOptions& options)
    : state_(std::make_unique<ManagerState>(model, options)) {}

StaticManager::StaticManager(StaticManager&&) noexcept = default;
StaticManager& StaticManager::operator=(StaticManager&&) noexcept = default;
StaticManager::~StaticManager() = default;

ManagerState& StaticManager::state() const {
  require(state_ != nullptr, "the manager was moved from");
  return *state_;
}

std::int64_t StaticManager::position() const { return state().position; }

std::int64_t StaticManager::room() const { return room_of(state()); }

const StaticStep& StaticManager::step(std::int64_t length) const {
  const std::vector<StaticStep>& steps = state().steps;
  const auto found = std::ranges::find(steps, length, &StaticStep::length);
  require(found != steps.end(), length, " is not one of the manager's step_lengths");
  return *found;
}

void StaticManager::reset() {
  ManagerState& s = state();
  s.check_idle();
  for (StaticCache& cache : s.caches) cache.clear();
  s.rewind();
}

Tensor StaticManager::prefill(const StepFunction& model, std::span<const Token> tokens,
                              const std::function<void(const Tensor& logits)>& on_logits) {
  ManagerState& s = state();
  Run run(s, model);
  require(!tokens.empty(), "the prompt is empty");
  const std::int64_t count = std::ssize(tokens) / s.options.batch;
  require(count * s.options.batch == std::ssize(tokens), "the prompt's ", tokens.size(),
          " tokens are not the same number for each of ", s.options.batch, " sequences");
  for (const Token token : tokens) check_token(token, s.model.vocab_size);
  const std::int64_t chunk = s.steps.back().length;
  s.check_fit(count, (count - 1) / chunk * chunk);

  Tensor logits;
  for (std::int64_t done = 0; done < count; done += chunk) {
    const std::int64_t rows = std::min(chunk, count - done);
    logits = run.step(StepRows(rows), tokens.data() + done, count)
                 .slice(1, 0, s.options.last_logits_only ? 1 : rows);
    s.commit(0, rows);
    if (on_logits) on_logits(logits);
  }
  return logits.select(1, logits.size(1) - 1);
}

Generation StaticManager::decode(const StepFunction& model, Token token,
                                 const DecodeOptions& options, const Sampler& sampler) {
  ManagerState& s = state();
  Run run(s, model);
  check_decode(s, token);
  require(sampler != nullptr, "the sampler is empty");
  if (options.max_tokens > 0) s.check_fit(1, 0);
  Emitter emitter(options, room_of(s));
  while (!emitter.done()) {
    token = sampler(run.step(StepRows(1), &token).select(0, 0).select(0, 0));
    check_token(token, s.model.vocab_size);
    emitter.count_step();
    s.commit(0, 1);
    emitter.emit(token);
  }
  return emitter.take();
}

Generation StaticManager::decode_lookahead(const StepFunction& model, Token token,
                                           const DecodeOptions& options, NgramPool& pool,
                                           std::int64_t window) {
  ManagerState& s = state();
  Run run(s, model);
  check_decode(s, token);
  require(!s.options.last_logits_only, "lookahead needs the logits of all rows");
  require(!s.options.evict, "lookahead cannot match greedy decoding while the cache evicts");
  require(pool.vocab_size() == s.model.vocab_size, "the pool has a vocab_size of ",
          pool.vocab_size(), ", but the model has ", s.model.vocab_size);
  if (options.max_tokens > 0) s.check_fit(1, 0);
  StaticTreeDecoder decoder(s, run);
  return attnkit::decode_lookahead(decoder, token, options, pool, window);
}

const StaticStep& StaticManager::prepare(std::int64_t rows) {
  ManagerState& s = state();
  s.check_idle();
  s.check_fit(rows, 0);
  return s.prepare(StepRows(rows));
}

const StaticStep& StaticManager::prepare(const RowLinks& links) {
  ManagerState& s = state();
  s.check_idle();
  check_links(links);
  s.check_fit(1, 0);
  check_rows_see(s, StepRows(links));
  return s.prepare(StepRows(links));
}

void StaticManager::commit(std::int64_t first_row, std::int64_t rows) {
  ManagerState& s = state();
  s.check_idle();
  require(s.prepared != nullptr, "commit: no step has been prepared");
  require(first_row >= 0 && rows >= 0 && rows <= s.prepared_rows - first_row, "commit: ", rows,
          " rows from row ", first_row, " are not among the ", s.prepared_rows, " prepared");
  require(rows <= s.model.max_positions - s.position, "context full: ", s.position, " tokens and ",
          rows, " more pass max_positions=", s.model.max_positions);
  if (rows > 0) s.commit(first_row, rows);
}

}  // namespace attnkit
