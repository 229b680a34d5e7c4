// cuBLASLt is column-major, so it sees each row-major matrix transposed and is asked for
// output^T = weight * input^T.
#include "cuda/linear.hpp"

#include <algorithm>
#include <climits>
#include <utility>
#include <vector>

#include "core/elements.hpp"
#include "core/fail.hpp"
#include "cuda/choice.hpp"
#include "cuda/latent/kernels.hpp"
#include "cuda/ordered/ordered_linear.hpp"
#include "cuda/refusals.hpp"
#include "cuda/skinny_linear.hpp"

namespace attnkit::cuda {
namespace {

constexpr std::size_t kMiB = std::size_t{1} << 20;
constexpr std::size_t kStagingBytes = 4 * kMiB;
// A server meets ever new token counts, so the cache is emptied when it reaches this size.
constexpr std::size_t kMaxPlans = 4096;

void check(cublasStatus_t status, const char* action) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  fail(ErrorKind::kDevice, "cuBLASLt failed to ", action, ": ", cublasLtGetStatusString(status));
}

template <class Value>
void set_attribute(cublasLtMatmulDesc_t product, cublasLtMatmulDescAttributes_t attribute,
                   Value value) {
  check(cublasLtMatmulDescSetAttribute(product, attribute, &value, sizeof(value)),
        "describe a product");
}

class DeviceMatrix final : public PackedMatrix {
 public:
  DeviceMatrix(std::shared_ptr<void> memory, const Tensor& weights)
      : PackedMatrix(weights.size(1), weights.size(2)), buffer_(std::move(memory), weights) {}

  /// [heads, outputs, inputs].
  const Tensor& weights() const { return buffer_.tensor(); }

 private:
  Buffer buffer_;
};

void upload(const Tensor& to, const Tensor& from, cudaStream_t stream) {
  const std::size_t row_bytes = to.size(1) * size_of(to.dtype());
  if (from.dtype() == to.dtype() && from.is_contiguous()) {
    copy_and_wait(to.data(), from.data(), to.size(0) * row_bytes, stream);
    return;
  }
  const auto batch = static_cast<std::int64_t>(ceil_div(kStagingBytes, row_bytes));
  std::vector<std::byte> staging(std::min(batch, to.size(0)) * row_bytes);
  for (std::int64_t first = 0; first < to.size(0); first += batch) {
    const std::int64_t rows = std::min(batch, to.size(0) - first);
    const Tensor staged(staging.data(), to.dtype(), {rows, to.size(1)});
    convert(staged, from.slice(0, first, rows));
    upload(to.slice(0, first, rows), staged, stream);
  }
}

// cuBLASLt takes neither rows that overlap nor strides past 32 bits.
bool has_usable_stride(const Tensor& rows) {
  return rows.stride(0) >= rows.size(2) && rows.stride(0) <= INT_MAX;
}

// `input` and `output` are [tokens, heads, dim].
const Tensor& weights_for(const Step& step, const char* operation, const PackedMatrix* packed,
                          const Tensor& input, const Tensor& output) {
  const auto* matrix = dynamic_cast<const DeviceMatrix*>(packed);
  require(matrix != nullptr && matrix->weights().device() == step.backend.device(), operation,
          ": the weights were not packed for ", step.backend.device());
  const Tensor& weights = matrix->weights();
  require(weights.size(0) == input.size(1), operation, ": the weights were not packed for ",
          input.size(1), " heads, but for ", weights.size(0));
  require(input.dtype() == weights.dtype() && output.dtype() == weights.dtype(), operation,
          ": input and output must have type ", weights.dtype(), ", got ", input.dtype(), " and ",
          output.dtype());
  return weights;
}

Tensor as_one_head(const Tensor& rows) { return rows.unflatten(1, {1, rows.size(1)}); }

}  // namespace

std::unique_ptr<PackedMatrix> upload_matrix(int index, std::span<const Tensor> blocks, DType dtype,
                                            cudaStream_t stream, std::int64_t heads) {
  require(is_floating(dtype) && dtype != DType::kF64,
          "a GPU takes activations of type bf16, f16 or f32, got ", dtype);
  const std::int64_t inputs = blocks.front().size(1);
  std::int64_t outputs = 0;
  for (const Tensor& block : blocks) outputs += block.size(0);
  const std::shared_ptr<void> memory = allocate_on(index, outputs * inputs * size_of(dtype));
  const Tensor weights(memory.get(), dtype, {outputs, inputs}, {DeviceKind::kCuda, index});
  std::int64_t row = 0;
  for (const Tensor& block : blocks) {
    upload(weights.slice(0, row, block.size(0)), block, stream);
    row += block.size(0);
  }
  return std::make_unique<DeviceMatrix>(memory, weights.unflatten(0, {heads, outputs / heads}));
}

// The workspace sizes are those that cuBLAS recommends.
Projector::Projector(const Gpu& gpu)
    : gpu_(gpu), workspace_bytes_((gpu.compute_capability >= 90 ? 32 : 4) * kMiB) {
  gpu.batch_invariant ? load_ordered_linear(gpu) : load_skinny_linear();
  cublasLtHandle_t handle = nullptr;
  check(cublasLtCreate(&handle), "start");
  handle_.reset(handle);
  product_ = make_product(CUBLASLT_EPILOGUE_DEFAULT);
  biased_product_ = make_product(CUBLASLT_EPILOGUE_BIAS);
}

Projector::Product Projector::make_product(cublasLtEpilogue_t epilogue) {
  cublasLtMatmulDesc_t made = nullptr;
  check(cublasLtMatmulDescCreate(&made, CUBLAS_COMPUTE_32F, CUDA_R_32F), "describe a product");
  Product product(made);
  set_attribute(made, CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
  set_attribute(made, CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue);
  return product;
}

// The alignment is what every row's address is a multiple of, as far as any kernel cares.
Projector::Spacing Projector::Spacing::of(const Tensor& rows) {
  constexpr std::uintptr_t kVectorBytes = 16;
  const auto stride = [&](int axis) { return rows.size(axis) > 1 ? rows.stride(axis) : 0; };
  const std::uintptr_t bits = reinterpret_cast<std::uintptr_t>(rows.data()) |
                              (stride(0) | stride(1)) * size_of(rows.dtype()) | kVectorBytes;
  return {stride(0), stride(1), static_cast<std::uint32_t>(bits & -bits)};
}

Projector::Layout Projector::make_layout(const Problem& problem, std::int64_t rows,
                                         std::int64_t columns, const Spacing& spacing) {
  const cudaDataType type16 = problem.dtype == DType::kBF16 ? CUDA_R_16BF : CUDA_R_16F;
  cublasLtMatrixLayout_t made = nullptr;
  check(cublasLtMatrixLayoutCreate(&made, problem.dtype == DType::kF32 ? CUDA_R_32F : type16,
                                   columns, rows, spacing.row_stride),
        "describe a matrix");
  Layout layout(made);
  if (problem.heads == 1) return layout;
  const auto set = [&](cublasLtMatrixLayoutAttribute_t attribute, auto value) {
    check(cublasLtMatrixLayoutSetAttribute(made, attribute, &value, sizeof(value)),
          "describe a matrix");
  };
  set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<std::int32_t>(problem.heads));
  set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, spacing.head_stride);
  return layout;
}

Projector::Plan Projector::make_plan(const Problem& problem) const {
  const Spacing weights{problem.inputs, problem.outputs * problem.inputs, 0};
  Plan plan{make_layout(problem, problem.outputs, problem.inputs, weights),
            make_layout(problem, problem.tokens, problem.inputs, problem.input),
            make_layout(problem, problem.tokens, problem.outputs, problem.output)};
  cublasLtMatmulPreferenceOpaque_t preference{};
  check(cublasLtMatmulPreferenceInit(&preference), "describe a search");
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    check(cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof(value)),
          "describe a search");
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, std::uint64_t{workspace_bytes_});
  // The other schemes round partial sums to the output's type.
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
         std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, problem.input.alignment);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, problem.output.alignment);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, problem.output.alignment);

  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
      handle_.get(), product(problem.biased), plan.weight.get(), plan.input.get(),
      plan.output.get(), plan.output.get(), &preference, 1, &best, &found);
  if (status != CUBLAS_STATUS_NOT_SUPPORTED) check(status, "choose a kernel");
  if (found == 0) {
    fail(ErrorKind::kUnsupported, "linear: cuBLASLt has no kernel for ", problem.tokens, " ",
         problem.dtype, " rows of ", problem.inputs, " inputs and ", problem.outputs,
         " outputs, with row strides ", problem.input.row_stride, " and ",
         problem.output.row_stride);
  }
  plan.algorithm = best.algo;
  return plan;
}

const Projector::Plan& Projector::plan_for(const Problem& problem) {
  if (const auto known = plans_.find(problem); known != plans_.end()) return known->second;
  if (plans_.size() == kMaxPlans) plans_.clear();
  return plans_.emplace(problem, make_plan(problem)).first->second;
}

void Projector::run(Step& step, const LinearCall& call) {
  const Tensor input = as_one_head(call.input);
  const Tensor output = as_one_head(call.output);
  const Tensor weights =
      weights_for(step, "linear", call.weight, input, output).slice(1, 0, output.size(2));
  if (gpu_.batch_invariant) {
    run_ordered_linear(step, gpu_, input, weights, call.bias, output);
    return;
  }
  const Arena::Scope scope(step.arena);
  void* workspace = step.arena.take(workspace_bytes_);
  if (accepts(step.log, "cuda.skinny_linear",
              skinny_linear_declines(call.input, weights.size(1)))) {
    run_skinny_linear(step, gpu_, call.input, weights.select(0, 0), call.bias, call.output);
    return;
  }
  step.log.ran("cublaslt_linear");
  multiply(step, input, weights, call.bias, output, workspace);
}

void Projector::run(Step& step, const HeadLinearCall& call) {
  const auto& [input, weight, output] = call;
  const Tensor& weights = weights_for(step, "head_linear", weight, input, output);
  if (gpu_.batch_invariant) {
    run_ordered_linear(step, gpu_, input, weights, {}, output);
    return;
  }
  const Arena::Scope scope(step.arena);
  void* workspace = step.arena.take(workspace_bytes_);
  if (accepts(step.log, "cuda_skinny_heads", latent::skinny_heads_decline(input, output))) {
    latent::launch_skinny_heads(step, gpu_, input, weights, output);
    return;
  }
  step.log.ran("cublaslt_heads");
  multiply(step, input, weights, {}, output, workspace);
}

void Projector::multiply(Step& step, const Tensor& input, const Tensor& weights, const Tensor& bias,
                         const Tensor& output, void* workspace) {
  if (!step.has_data) return;

  const bool biased = bias.defined();
  if (biased) set_attribute(product(biased), CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias.data());

  // Chosen while planning too, so that a refusal comes before any state changes.
  const bool at_once = input.size(0) > 1 && has_usable_stride(input) && has_usable_stride(output);
  const std::int64_t tokens = at_once ? input.size(0) : 1;
  const auto spacing = [&](const Tensor& rows) {
    Spacing result = Spacing::of(rows);
    if (!at_once) result.row_stride = rows.size(2);
    return result;
  };
  const Plan& plan = plan_for({weights.dtype(), tokens, weights.size(0), weights.size(2),
                               weights.size(1), spacing(input), spacing(output), biased});
  if (step.planning) return;

  const float one = 1;
  const float zero = 0;
  for (std::int64_t row = 0; row < input.size(0); row += tokens) {
    const void* from = input.slice(0, row, tokens).data();
    void* to = output.slice(0, row, tokens).data();
    check(cublasLtMatmul(handle_.get(), product(biased), &one, weights.data(), plan.weight.get(),
                         from, plan.input.get(), &zero, to, plan.output.get(), to,
                         plan.output.get(), &plan.algorithm, workspace, workspace_bytes_,
                         static_cast<cudaStream_t>(step.stream)),
          "launch a product");
  }
}

}  // namespace attnkit::cuda
