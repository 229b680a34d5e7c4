// Inkling's attention over a full cache. KV heads and sequences do not interact, so the reference
// can decode single rows against one KV head of one sequence.
#include <algorithm>
#include <cmath>

#include "attnkit/attention.hpp"
#include "cli/bench/data.hpp"
#include "cli/bench/workload.hpp"
#include "core/sequences.hpp"

namespace attnkit::cli {
namespace {

constexpr std::int64_t kMostSampledRows = 12;

// The query heads of one KV head at one position, on the CPU.
struct SampledRow {
  int position;
  Buffer q, r, output;
};

class AttentionWorkload final : public Workload {
 public:
  AttentionWorkload(Context& context, const BenchCase& c, std::int64_t copies)
      : context_(context),
        case_(c),
        sizes_(*c.inkling),
        batches_(context, c, copies),
        cache_noise_(c.kv_dtype, {batches_.pages(), sizes_.kv_heads, kPageSize, 2 * sizes_.dim}, 1,
                     1),
        cache_(cache_noise_.upload(context)),
        // Scores and biases both get a deviation of 1.
        q_(random({c.tokens(), sizes_.heads, sizes_.dim}, std::sqrt(sizes_.dim), 2)),
        r_(random({c.tokens(), sizes_.heads, sizes_.profiles}, 1, 3)),
        profiles_(random({sizes_.extent, sizes_.profiles}, 1 / std::sqrt(sizes_.profiles), 4)),
        output_(context.allocate(DType::kBF16, q_.tensor().shape())),
        args_(args_for(sizes_, q_, r_, profiles_, cache_, output_)) {
    context.reserve_workspace(ops::workspace_bytes(context, batches_.at(0), args_));
  }

  std::int64_t copies() const override { return batches_.copies(); }
  Work work() const override { return compulsory_work(case_, 0); }
  void launch(std::int64_t copy) override {
    ops::paged_attention(context_, batches_.at(copy), args_);
  }

  std::vector<Check> launch_and_sample() override {
    launch(0);
    return {sample(0, 0), sample(case_.sequences() - 1, sizes_.kv_heads - 1)};
  }

 private:
  Buffer random(const Dims& shape, double deviation, unsigned seed) const {
    return Noise(DType::kBF16, shape, static_cast<float>(deviation), seed).upload(context_);
  }

  static ops::PagedAttentionArgs args_for(const InklingConfig& sizes, const Buffer& q,
                                          const Buffer& r, const Buffer& profiles,
                                          const Buffer& cache, const Buffer& output) {
    const std::int64_t dim = sizes.dim;
    return {.q = q.tensor(),
            .cache = {cache.tensor().slice(3, 0, dim), cache.tensor().slice(3, dim, dim)},
            .scale = 1.0F / static_cast<float>(dim),
            .window = sizes.window(),
            .bias = {r.tensor(), profiles.tensor()},
            .output = output.tensor()};
  }

  Check sample(std::int64_t sequence, std::int64_t kv_head) {
    const std::int64_t group = sizes_.heads / sizes_.kv_heads;
    const std::int64_t length = case_.lengths[sequence];
    const std::int64_t count = std::min(length, kMostSampledRows);
    std::vector<SampledRow> rows;
    for (std::int64_t i = 0; i < count; ++i) {
      const std::int64_t token = i * (length - 1) / std::max<std::int64_t>(count - 1, 1);
      const auto of_row = [&](const Buffer& all) {
        const Tensor row = all.tensor().slice(0, sequence * length + token, 1);
        return fetch(context_, row.slice(1, kv_head * group, group));
      };
      rows.push_back(
          {static_cast<int>(case_.past + token), of_row(q_), of_row(r_), of_row(output_)});
    }
    return [c = case_, noise = cache_noise_, sequence, kv_head, rows,
            profiles = fetch(context_, profiles_.tensor())] {
      const std::int64_t pages = c.pages_per_sequence();
      return error_of(c, rows, profiles, noise.head(sequence * pages, pages, kv_head));
    };
  }

  static double error_of(BenchCase alone, const std::vector<SampledRow>& rows,
                         const Buffer& profiles, const Buffer& cache) {
    Context reference({DeviceKind::kReference});
    alone.lengths.resize(1);
    const Batches batches(reference, alone, 1);
    Batch batch = batches.at(0);
    static_cast<std::int32_t*>(batch.offsets.data())[1] = 1;
    double worst = 0;
    for (const SampledRow& row : rows) {
      *static_cast<std::int32_t*>(batch.context_lengths.data()) = row.position + 1;
      const Buffer expected = allocate_on_host(DType::kF64, row.q.tensor().shape());
      ops::paged_attention(reference, batch,
                           args_for(*alone.inkling, row.q, row.r, profiles, cache, expected));
      worst = worse_error(worst, relative_error(row.output.tensor(), expected.tensor()));
    }
    return worst;
  }

  Context& context_;
  BenchCase case_;
  InklingConfig sizes_;
  Batches batches_;
  Noise cache_noise_;
  Buffer cache_, q_, r_, profiles_, output_;
  ops::PagedAttentionArgs args_;
};

}  // namespace

std::unique_ptr<Workload> make_attention_workload(Context& context, const BenchCase& bench_case,
                                                  std::int64_t rotation_bytes) {
  const bool rotates = bench_case.phase != Phase::kPrefill;
  const std::int64_t copies = rotates ? ceil_div(rotation_bytes, bench_case.state_bytes()) : 1;
  return std::make_unique<AttentionWorkload>(context, bench_case, copies);
}

}  // namespace attnkit::cli
