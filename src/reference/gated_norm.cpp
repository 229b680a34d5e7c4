#include "reference/operations.hpp"
#include "reference/support.hpp"

namespace attnkit::reference {

void gated_norm(const NormCall& call) {
  const NormPart& norm = call.norm;
  const auto activation = norm.activation == ops::GateActivation::kSilu ? silu : sigmoid;
  for_each_task(call.rows, [&](std::int64_t token) {
    for (int head = 0; head < call.heads; ++head) {
      Vector x = load_head(call.input, token, head, call.dim);
      const Vector gate = load_head(norm.gate, token, head, call.dim);
      const double rms = std::sqrt(sum_of_squares(x) / call.dim + norm.epsilon);
      for (int i = 0; i < call.dim; ++i) {
        x[i] = x[i] == 0 ? 0 : norm.weight[i] * x[i] / rms * activation(gate[i]);
      }
      store_head(call.output, token, head, x);
    }
  });
}

}  // namespace attnkit::reference
