// For each token, with the state S a key_dim x value_dim matrix and g the log-decay:
//
//   S = diag(exp(g)) S;   u = beta (v - S^T k);   S = S + k u^T;   output = S^T q
#include <algorithm>

#include "core/commit.hpp"
#include "reference/operations.hpp"
#include "reference/support.hpp"

namespace attnkit::reference {
namespace {

using State = std::vector<Vector>;  // [key][value]

struct Update {
  Vector u, k, decay;
};

double softplus(double x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))); }

Vector normalised(Vector values, double scale) {
  const double norm = std::sqrt(sum_of_squares(values) + kL2NormEpsilon);
  for (double& value : values) value *= scale / norm;
  return values;
}

double log_decay(const DeltaRuleCall& call, int head, std::int64_t bias_index, double x) {
  if (call.decay_gate == ops::DecayGate::kIdentity) return x;
  const double rate = std::exp(static_cast<double>(call.a_log[head]));
  const double biased = x + call.dt_bias[bias_index];
  if (call.decay_gate == ops::DecayGate::kSoftplus) return -rate * softplus(biased);
  return call.lower_bound * sigmoid(rate * biased);
}

// exp(g) for every key channel.
Vector decay_factors(const DeltaRuleCall& call, int token, int head) {
  const int count = call.per_channel ? call.key_dim : 1;
  Vector factors = load_head(call.decay, token, head, count);
  for (int i = 0; i < count; ++i) {
    factors[i] = std::exp(log_decay(call, head, std::int64_t{head} * count + i, factors[i]));
  }
  return call.per_channel ? factors : Vector(call.key_dim, factors[0]);
}

// S^T x.
Vector recall(const State& state, const Vector& x) {
  Vector result(state[0].size());
  for (std::size_t key = 0; key < state.size(); ++key) {
    for (std::size_t value = 0; value < result.size(); ++value) {
      result[value] += state[key][value] * x[key];
    }
  }
  return result;
}

Update advance(const DeltaRuleCall& call, int token, int head, State& state) {
  const int key_head = head / (call.value_heads / call.key_heads);
  const Vector q =
      normalised(load_head(call.q, token, key_head, call.key_dim), 1 / std::sqrt(call.key_dim));
  const Vector k = normalised(load_head(call.k, token, key_head, call.key_dim), 1);
  const Vector v = load_head(call.v, token, head, call.value_dim);
  const Vector decay = decay_factors(call, token, head);
  const double beta_input = load_head(call.beta, token, head, 1)[0];
  const double beta = call.beta_sigmoid ? sigmoid(beta_input) : beta_input;

  for (int key = 0; key < call.key_dim; ++key) {
    for (double& entry : state[key]) entry *= decay[key];
  }
  Vector u = recall(state, k);
  for (int value = 0; value < call.value_dim; ++value) u[value] = beta * (v[value] - u[value]);
  for (int key = 0; key < call.key_dim; ++key) {
    for (int value = 0; value < call.value_dim; ++value) state[key][value] += k[key] * u[value];
  }
  store_head(call.output, token, head, recall(state, q));
  return {u, k, decay};
}

void append(const DeltaRuleCall& call, const RingEntry& entry, Update update) {
  update.decay.resize(entry.decays);
  store_values(call.ring.data, call.ring.dtype, entry.u, update.u);
  store_values(call.ring.data, call.ring.dtype, entry.k, update.k);
  store_values(call.ring.data, call.ring.dtype, entry.decay, update.decay);
}

void replay(const DeltaRuleCall& call, int slot, int head, int pending, State& state) {
  const auto load = [&](std::int64_t at) {
    return load_element(call.ring.data, call.ring.dtype, at);
  };
  for (int index = 0; index < pending; ++index) {
    const RingEntry entry(call, slot, head, index);
    const Vector u = load_values(call.ring.data, call.ring.dtype, entry.u, call.value_dim);
    for (std::int64_t key = 0; key < call.key_dim; ++key) {
      const double k = load(entry.k + key);
      state[key] = scaled(state[key], load(entry.decay + key * entry.decay_stride));
      for (int value = 0; value < call.value_dim; ++value) state[key][value] += k * u[value];
    }
  }
}

void load_state(const DeltaRuleCall& call, int slot, int head, State& state) {
  const StatePool& pool = call.state;
  for (int key = 0; key < call.key_dim; ++key) {
    for (int value = 0; value < call.value_dim; ++value) {
      state[key][value] = load_element(pool.data, pool.dtype, pool.offset(slot, head, value, key));
    }
  }
}

void store_state(const DeltaRuleCall& call, int slot, int head, const State& state) {
  const StatePool& pool = call.state;
  for (int key = 0; key < call.key_dim; ++key) {
    for (int value = 0; value < call.value_dim; ++value) {
      store_element(pool.data, pool.dtype, pool.offset(slot, head, value, key), state[key][value]);
    }
  }
}

// Each token starts from its parent's state, and leaves its update in the ring.
void defer_tokens(const DeltaRuleCall& call, const Sequence& sequence, int head,
                  const RingStep& ring, const State& start) {
  const Lineage lineage(call.sequences, sequence);
  std::vector<State> states = {start};
  for (int token = 0; token < sequence.length; ++token) {
    State state = states[1 + lineage.parent(token)];
    append(call, RingEntry(call, sequence.slot, head, ring.first_entry + token),
           advance(call, sequence.begin + token, head, state));
    states.push_back(state);
  }
}

void apply_tokens(const DeltaRuleCall& call, int index, int head, State& state) {
  const Sequence sequence = call.sequences.at(index);
  for (int token = 0; token < sequence.length; ++token) {
    advance(call, sequence.begin + token, head, state);
    for_each_save_point(call.sequences, index, sequence, [&](const SavePoint& point) {
      if (point.length != token + 1) return;
      store_state(call, point.slot, head, state);
      if (call.ring.exists()) RingHeader().store(call.ring, point.slot, head);
    });
    if (!sequence.speculative) continue;
    const int slot = call.sequences.slot_at(index, token);
    if (slot >= 0) store_state(call, slot, head, state);
  }
  if (!sequence.speculative) store_state(call, sequence.slot, head, state);
}

void run_head(const DeltaRuleCall& call, int index, int head) {
  const Sequence sequence = sequence_with_drafts(call.sequences, index);
  if (!sequence.live()) return;
  const RingStep ring = RingStep::of(call, index, sequence, head);
  State state(call.key_dim, Vector(call.value_dim));
  if (!sequence.fresh) load_state(call, sequence.resume_slot, head, state);
  replay(call, sequence.slot, head, ring.pending, state);
  if (ring.folds_first) store_state(call, sequence.slot, head, state);
  ring.appends ? defer_tokens(call, sequence, head, ring, state)
               : apply_tokens(call, index, head, state);
  if (call.ring.exists()) ring.after.store(call.ring, sequence.slot, head);
}

void fold_head(const DeltaRuleCall& call, int slot, int head) {
  if (slot < 0) return;
  State state(call.key_dim, Vector(call.value_dim));
  load_state(call, slot, head, state);
  replay(call, slot, head, RingHeader::load(call.ring, slot, head).pending, state);
  store_state(call, slot, head, state);
  RingHeader().store(call.ring, slot, head);
}

}  // namespace

void delta_rule(const DeltaRuleCall& call) {
  const int heads = call.value_heads;
  clear_rows(call.output, call.sequences.rows, heads, call.value_dim);
  for_each_task(std::int64_t{call.sequences.count} * heads, [&](std::int64_t task) {
    run_head(call, static_cast<int>(task / heads), static_cast<int>(task % heads));
  });
}

void commit(const CommitCall& call) {
  for (int index = 0; index < call.sequences.count; ++index) {
    for (int head = 0; head < call.heads; ++head) HeadCommit(call, index, head).apply(0, 1);
  }
}

void fold(const FoldCall& call) {
  const DeltaRuleCall& rule = call.rule;
  const int heads = rule.value_heads;
  for_each_task(std::int64_t{rule.sequences.count} * heads, [&](std::int64_t task) {
    fold_head(rule, rule.sequences.slot_at(static_cast<int>(task / heads), 0),
              static_cast<int>(task % heads));
  });
}

}  // namespace attnkit::reference
