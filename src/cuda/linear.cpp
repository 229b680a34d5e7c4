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
      : PackedMatrix(weights.size(0), weights.size(1)), buffer_(std::move(memory), weights) {}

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
bool has_usable_stride(const Tensor& matrix) {
  return matrix.stride(0) >= matrix.size(1) && matrix.stride(0) <= INT_MAX;
}

// What every row's address is a multiple of, as far as any kernel cares.
std::uint32_t row_alignment(const Tensor& matrix) {
  constexpr std::uintptr_t kVectorBytes = 16;
  const std::uintptr_t step = matrix.size(0) > 1 ? matrix.stride(0) * size_of(matrix.dtype()) : 0;
  const std::uintptr_t bits = reinterpret_cast<std::uintptr_t>(matrix.data()) | step | kVectorBytes;
  return static_cast<std::uint32_t>(bits & -bits);
}

}  // namespace

std::unique_ptr<PackedMatrix> upload_matrix(int index, std::span<const Tensor> blocks, DType dtype,
                                            cudaStream_t stream) {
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
  return std::make_unique<DeviceMatrix>(memory, weights);
}

// The workspace sizes are those that cuBLAS recommends.
Projector::Projector(const Gpu& gpu)
    : gpu_(gpu), workspace_bytes_((gpu.compute_capability >= 90 ? 32 : 4) * kMiB) {
  load_skinny_linear();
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

Projector::Layout Projector::make_layout(DType dtype, std::int64_t rows, std::int64_t columns,
                                         std::int64_t row_stride) {
  const cudaDataType type16 = dtype == DType::kBF16 ? CUDA_R_16BF : CUDA_R_16F;
  cublasLtMatrixLayout_t layout = nullptr;
  check(cublasLtMatrixLayoutCreate(&layout, dtype == DType::kF32 ? CUDA_R_32F : type16, columns,
                                   rows, row_stride),
        "describe a matrix");
  return Layout(layout);
}

Projector::Plan Projector::make_plan(const Problem& problem) const {
  Plan plan{make_layout(problem.dtype, problem.outputs, problem.inputs, problem.inputs),
            make_layout(problem.dtype, problem.tokens, problem.inputs, problem.input_stride),
            make_layout(problem.dtype, problem.tokens, problem.outputs, problem.output_stride)};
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
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, problem.input_alignment);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, problem.output_alignment);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, problem.output_alignment);

  cublasLtMatmulHeuristicResult_t best{};
  int found = 0;
  const cublasStatus_t status = cublasLtMatmulAlgoGetHeuristic(
      handle_.get(), product(problem.biased), plan.weight.get(), plan.input.get(),
      plan.output.get(), plan.output.get(), &preference, 1, &best, &found);
  if (status != CUBLAS_STATUS_NOT_SUPPORTED) check(status, "choose a kernel");
  if (found == 0) {
    fail(ErrorKind::kUnsupported, "linear: cuBLASLt has no kernel for ", problem.tokens, " ",
         problem.dtype, " rows of ", problem.inputs, " inputs and ", problem.outputs,
         " outputs, with row strides ", problem.input_stride, " and ", problem.output_stride);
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
  const auto* matrix = dynamic_cast<const DeviceMatrix*>(call.weight);
  require(matrix != nullptr && matrix->weights().device() == step.backend.device(),
          "linear: the weights were not packed for ", step.backend.device());
  const Tensor& weights = matrix->weights();
  const auto& [input, weight, output, bias] = call;
  require(input.dtype() == weights.dtype() && output.dtype() == weights.dtype(),
          "linear: input and output must have type ", weights.dtype(), ", got ", input.dtype(),
          " and ", output.dtype());
  const Arena::Scope scope(step.arena);
  void* workspace = step.arena.take(workspace_bytes_);
  if (accepts(step.log, "cuda.skinny_linear", skinny_linear_declines(input, weight->outputs()))) {
    run_skinny_linear(step, gpu_, input, weights, bias, output);
    return;
  }
  step.log.ran("cublaslt_linear");
  if (!step.has_data) return;

  const bool biased = bias.defined();
  if (biased) set_attribute(product(biased), CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias.data());

  // Chosen while planning too, so that a refusal comes before any state changes.
  const bool at_once = input.size(0) > 1 && has_usable_stride(input) && has_usable_stride(output);
  const std::int64_t tokens = at_once ? input.size(0) : 1;
  const Plan& plan = plan_for({weights.dtype(), tokens, weight->inputs(), weight->outputs(),
                               at_once ? input.stride(0) : weight->inputs(),
                               at_once ? output.stride(0) : weight->outputs(), row_alignment(input),
                               row_alignment(output), biased});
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
