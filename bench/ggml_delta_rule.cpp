// Times ggml's gated-delta-net operator on one sequence, and prints a line of JSON.
//
//   ggml_delta_rule gdn|kda TOKENS THREADS
//
// The operator takes fp32 inputs with the gates and the q/k norm already applied, so it does less
// than attnkit's core, which includes them.
#include <ggml-cpu.h>
#include <ggml.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <random>
#include <span>
#include <string_view>
#include <vector>

namespace {

constexpr std::int64_t kDim = 128;
constexpr std::int64_t kValueHeads = 32;
constexpr int kRepeats = 15;
constexpr double kErrorLimit = 1e-4;

struct Inputs {
  ggml_tensor *q, *k, *v, *log_decay, *beta;
};

std::span<float> floats(const ggml_tensor* tensor) {
  return {static_cast<float*>(tensor->data), static_cast<std::size_t>(ggml_nelements(tensor))};
}

Inputs random_inputs(ggml_context* context, bool per_channel, std::int64_t tokens) {
  std::mt19937 engine(1);
  const auto uniform = [&](std::int64_t dim, std::int64_t heads, float low, float high) {
    ggml_tensor* tensor = ggml_new_tensor_3d(context, GGML_TYPE_F32, dim, heads, tokens);
    std::ranges::generate(floats(tensor),
                          [&] { return std::uniform_real_distribution(low, high)(engine); });
    return tensor;
  };
  const std::int64_t key_heads = per_channel ? kValueHeads : kValueHeads / 2;
  const float unit = std::sqrt(3.0F / kDim);  // gives vectors of about unit length
  return {uniform(kDim, key_heads, -unit, unit), uniform(kDim, key_heads, -unit, unit),
          uniform(kDim, kValueHeads, -1, 1), uniform(per_channel ? kDim : 1, kValueHeads, -0.1F, 0),
          uniform(1, kValueHeads, 0, 1)};
}

// Later releases take the number of state snapshots as an argument, earlier ones as an axis.
template <class Operator>
ggml_tensor* add_operator(Operator delta_net, ggml_context* context, const Inputs& in) {
  ggml_tensor* state =
      ggml_set_zero(ggml_new_tensor_1d(context, GGML_TYPE_F32, kDim * kDim * kValueHeads));
  if constexpr (requires { delta_net(context, in.q, in.k, in.v, in.log_decay, in.beta, state); }) {
    return delta_net(context, in.q, in.k, in.v, in.log_decay, in.beta, state);
  } else {
    return delta_net(context, in.q, in.k, in.v, in.log_decay, in.beta,
                     ggml_reshape_3d(context, state, kDim, kDim, kValueHeads), 1);
  }
}

// The relative L2 error of the first head, which shows that the right thing was timed.
double first_head_error(const Inputs& in, const ggml_tensor* output) {
  std::vector<double> state(kDim * kDim);
  double error = 0;
  double size = 0;
  for (std::int64_t token = 0; token < in.q->ne[2]; ++token) {
    const auto at = [&](const ggml_tensor* tensor, std::int64_t i) -> double {
      return floats(tensor)[token * tensor->ne[0] * tensor->ne[1] + i % tensor->ne[0]];
    };
    std::vector<double> decay(kDim);
    for (std::int64_t i = 0; i < kDim; ++i) decay[i] = std::exp(at(in.log_decay, i));
    for (std::int64_t value = 0; value < kDim; ++value) {
      const std::span<double> row(&state[value * kDim], kDim);
      double recalled = 0;
      for (std::int64_t i = 0; i < kDim; ++i) recalled += (row[i] *= decay[i]) * at(in.k, i);
      const double update = at(in.beta, 0) * (at(in.v, value) - recalled);
      double expected = 0;
      for (std::int64_t i = 0; i < kDim; ++i) {
        row[i] += update * at(in.k, i);
        expected += row[i] * at(in.q, i) / std::sqrt(kDim);
      }
      error += std::pow(floats(output)[token * kValueHeads * kDim + value] - expected, 2);
      size += expected * expected;
    }
  }
  return std::sqrt(error / size);
}

double median_microseconds(ggml_cgraph* graph, int threads) {
  ggml_cplan plan = ggml_graph_plan(graph, threads, nullptr);
  std::vector<std::uint8_t> workspace(plan.work_size);
  plan.work_data = workspace.data();
  std::vector<double> times(kRepeats);
  for (double& time : times) {
    const auto start = std::chrono::steady_clock::now();
    ggml_graph_compute(graph, &plan);
    const auto elapsed = std::chrono::steady_clock::now() - start;
    time = std::chrono::duration<double, std::micro>(elapsed).count();
  }
  std::ranges::sort(times);
  return times[kRepeats / 2];
}

// Packaged builds often leave out the wide vectors, which makes them a weak baseline.
const char* instruction_set() {
  if (ggml_cpu_has_avx512() != 0) return "AVX-512";
  if (ggml_cpu_has_avx2() != 0) return "AVX2";
  return ggml_cpu_has_neon() != 0 ? "NEON" : "no AVX2";
}

}  // namespace

int main(int argc, char** argv) {
  const std::string_view layer = argc == 4 ? argv[1] : "";
  const long tokens = argc == 4 ? std::strtol(argv[2], nullptr, 10) : 0;
  const long threads = argc == 4 ? std::strtol(argv[3], nullptr, 10) : 0;
  if ((layer != "gdn" && layer != "kda") || tokens < 1 || tokens > 65536 || threads < 1 ||
      threads > GGML_MAX_N_THREADS) {
    std::fputs("usage: ggml_delta_rule gdn|kda TOKENS THREADS\n", stderr);
    return 2;
  }
  ggml_cpu_init();
  // Five activations and two states, with room for ggml's own records.
  const std::size_t bytes = (6 * tokens + 3 * kDim) * kValueHeads * kDim * sizeof(float);
  const std::unique_ptr<ggml_context, decltype(&ggml_free)> context(
      ggml_init({bytes, nullptr, false}), ggml_free);
  const Inputs inputs = random_inputs(context.get(), layer == "kda", tokens);
  ggml_tensor* output = add_operator(ggml_gated_delta_net, context.get(), inputs);
  ggml_cgraph* graph = ggml_new_graph(context.get());
  ggml_build_forward_expand(graph, output);
  const double median = median_microseconds(graph, static_cast<int>(threads));
  const double error = first_head_error(inputs, output);
  if (!(error < kErrorLimit)) {
    std::fprintf(stderr, "ggml's output has an error of %g; has its operator changed?\n", error);
    return 1;
  }
  std::printf(R"({"median_us": %.1f, "error": %.2g, "build": "%s, %s"})"
              "\n",
              median, error, ggml_version(), instruction_set());
  return 0;
}
