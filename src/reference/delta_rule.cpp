// For each token, with the state S a key_dim x value_dim matrix and g the log-decay:
//
//   S = diag(exp(g)) S;   u = beta (v - S^T k);   S = S + k u^T;   output = S^T q
#include <algorithm>

#include "reference/operations.hpp"
#include "reference/support.hpp"

namespace attnkit::reference {
namespace {

using State = std::vector<Vector>;  // [key][value]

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

void advance(const DeltaRuleCall& call, int token, int head, State& state) {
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

void run_head(const DeltaRuleCall& call, int index, int head) {
  const Sequence sequence = call.sequences.at(index);
  if (!sequence.live()) return;
  State state(call.key_dim, Vector(call.value_dim));
  if (!sequence.fresh) load_state(call, sequence.resume_slot, head, state);
  for (int token = 0; token < sequence.length; ++token) {
    advance(call, sequence.begin + token, head, state);
    if (!sequence.speculative) continue;
    const int slot = call.sequences.slot_at(index, token);
    if (slot >= 0) store_state(call, slot, head, state);
  }
  if (!sequence.speculative) store_state(call, sequence.slot, head, state);
}

}  // namespace

void delta_rule(const DeltaRuleCall& call) {
  const int heads = call.value_heads;
  clear_rows(call.output, call.sequences.rows, heads, call.value_dim);
  for_each_task(std::int64_t{call.sequences.count} * heads, [&](std::int64_t task) {
    run_head(call, static_cast<int>(task / heads), static_cast<int>(task % heads));
  });
}

}  // namespace attnkit::reference
