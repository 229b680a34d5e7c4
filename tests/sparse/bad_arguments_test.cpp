// A bad call names its fault and changes nothing.
#include <cmath>

#include "sparse/rig.hpp"
#include "support/errors.hpp"

namespace attnkit::test {
namespace {

constexpr int kRows = 5;

// Sound arguments of every public operation, on small tensors.
struct Arguments {
  Batch batch;
  ops::MlaPrepareKeysArgs keys;
  ops::MlaPrepareQueriesArgs queries;
  ops::IndexScoresArgs scores;
  ops::TopKArgs top_k;
  ops::SelectArgs select;
  ops::SparseAttentionArgs attention;
  ops::MergeAttentionArgs merge;
};

enum class Op : std::uint8_t { kKeys, kQueries, kScores, kTopK, kSelect, kAttend, kBySlot, kMerge };

struct Fault {
  Op op;
  const char* message;
  void (*make)(Arguments&);
};

Arguments stage(Rig& rig) {
  rig.stage_pages();
  const auto rows = [&](DType dtype, const Dims& shape) {
    const Tensor tensor = rig.allocate("argument", dtype, shape);
    std::fill_n(data_of<char>(tensor), tensor.numel() * size_of(dtype),
                dtype == DType::kI32 ? 0 : 0x31);
    return tensor;
  };
  const ops::LatentCache cache{rig.latent_pool(kBF16, 24)};
  const Tensor index_cache = rig.index_pool(kScaledF8, 16);
  const ops::MlaRope rope{rows(kF32, {4})};
  const ops::IndexQueries index{rows(kF8, {kRows, 2, 16}), rows(kF32, {kRows, 2})};
  const Tensor scores = rows(kF32, {kRows, 12});
  const Tensor indices = rows(DType::kI32, {kRows, 4});
  const Tensor q_latent = rows(kBF16, {kRows, 3, 16});
  const Tensor q_rotary = rows(kBF16, {kRows, 3, 8});
  const Tensor output = rows(kBF16, {kRows, 3, 16});
  const Tensor sums = rows(kF32, {kRows, 3});
  return {{.offsets = rig.batch.offsets,
           .context_lengths = rig.batch.context_lengths,
           .kv_pages = rig.batch.kv_pages},
          {rows(kBF16, {kRows, 16}), rows(kF32, {16}), rows(kBF16, {kRows, 8}), 1e-6F, rope, cache,
           rows(kBF16, {kRows, 16}), rows(kF32, {16}), rows(kF32, {16}), index_cache,
           rows(kBF16, {kRows, 10}), rows(kF32, {10})},
          {q_rotary, rope, rows(kBF16, {kRows, 2, 16}), rows(kBF16, {kRows, 2}), index, q_latent,
           rows(kF8, {kRows, 3, 24})},
          {index, index_cache, scores},
          {scores, rows(DType::kI32, {kRows}), indices},
          {index, index_cache, indices},
          {q_latent, q_rotary, 1, cache, indices, 0.1F, output, sums},
          {rows(kBF16, {2, kRows, 3, 16}), rows(kF32, {2, kRows, 3}), output, sums}};
}

void call(Context& context, Op op, const Arguments& a) {
  switch (op) {
    case Op::kKeys:
      return ops::mla_prepare_keys(context, a.batch, a.keys);
    case Op::kQueries:
      return ops::mla_prepare_queries(context, a.batch, a.queries);
    case Op::kScores:
      return ops::index_scores(context, a.batch, a.scores);
    case Op::kTopK:
      return ops::top_k(context, a.top_k);
    case Op::kSelect:
      return ops::select(context, a.batch, a.select);
    case Op::kAttend:
      return ops::sparse_attention(context, a.batch, a.attention);
    case Op::kBySlot:
      return ops::sparse_attention(context, a.attention);
    case Op::kMerge:
      return ops::merge_attention(context, a.merge);
  }
}

void retype(Tensor& t, DType dtype) { t = {t.data(), dtype, t.shape(), t.strides(), t.device()}; }
void shorten(Tensor& t, int axis, int by = 1) { t = t.slice(axis, 0, t.size(axis) - by); }
void restride(Tensor& t, const Dims& strides) {
  t = {t.data(), t.dtype(), t.shape(), strides, t.device()};
}

using A = Arguments&;

std::vector<Fault> faults_of_form() {
  return {
      {Op::kKeys, "mla_prepare_keys: latent is missing", [](A a) { a.keys.latent = {}; }},
      {Op::kKeys, "rotary must have type bf16, got f16", [](A a) { retype(a.keys.rotary, kF16); }},
      {Op::kKeys, "rotary must be even, got 7", [](A a) { shorten(a.keys.rotary, 1); }},
      {Op::kKeys, "latent + rotary=23]", [](A a) { shorten(a.keys.latent, 1); }},
      {Op::kKeys, "needs latent=512", [](A a) { retype(a.keys.cache.rows, kScaledF8); }},
      {Op::kKeys, "activations' type (bf16)", [](A a) { retype(a.keys.cache.rows, kF16); }},
      {Op::kKeys, "only for an FP8 cache", [](A a) { a.keys.cache.scale = 2; }},
      {Op::kKeys, "epsilon must be positive", [](A a) { a.keys.epsilon = 0; }},
      {Op::kKeys, "[rotary / 2=4], got [3]", [](A a) { shorten(a.keys.rope.frequencies, 0); }},
      {Op::kKeys, "index_norm_bias is missing, but index_key",
       [](A a) { a.keys.index_norm_bias = {}; }},
      {Op::kKeys, "multiple of 4, got 15", [](A a) { shorten(a.keys.index_key, 1); }},
      {Op::kKeys, "at least rotary=8, got 4", [](A a) { shorten(a.keys.index_key, 1, 12); }},
      {Op::kKeys, "index_cache must be [pages=", [](A a) { shorten(a.keys.index_cache, 0); }},
      {Op::kKeys, "low_rank_q is written", [](A a) { restride(a.keys.low_rank_q, {0, 1}); }},
      {Op::kQueries, "q_latent is missing, but fp8_output", [](A a) { a.queries.q_latent = {}; }},
      {Op::kQueries, "q_scale must be positive", [](A a) { a.queries.q_scale = NAN; }},
      {Op::kQueries, "index_q must be [tokens=5, index_heads=2",
       [](A a) { shorten(a.queries.index_q, 1); }},
      {Op::kScores, "queries.q must have type f8", [](A a) { retype(a.scores.queries.q, kBF16); }},
      {Op::kScores, "each page of cache must be contiguous",
       [](A a) { restride(a.scores.cache, {160, 24, 1}); }},
      {Op::kScores, "start on multiples of 4 bytes",
       [](A a) { restride(a.scores.cache, {81, 20, 1}); }},
      {Op::kTopK, "k must be from 1", [](A a) { shorten(a.top_k.indices, 1, 4); }},
      {Op::kTopK, "lengths must be [rows=5]", [](A a) { shorten(a.top_k.lengths, 0); }},
      {Op::kSelect, "indices must have type i32", [](A a) { retype(a.select.indices, kF32); }},
      {Op::kSelect, "must not be negative", [](A a) { a.batch.max_context = -1; }},
      {Op::kAttend, "scale must be positive", [](A a) { a.attention.scale = 0; }},
      {Op::kAttend, "only for FP8 queries", [](A a) { a.attention.q_scale = 2; }},
      {Op::kAttend, "FP8 queries need a cache of type f8",
       [](A a) {
         retype(a.attention.q_latent, kF8);
         retype(a.attention.q_rotary, kF8);
       }},
      {Op::kAttend, "output must not share memory with q_latent",
       [](A a) { a.attention.output = a.attention.q_latent; }},
      {Op::kAttend, "batch.kv_pages.pages is missing", [](A a) { a.batch.kv_pages = {}; }},
      {Op::kBySlot, "log_sum_exp must be [tokens=5, heads=3]",
       [](A a) { shorten(a.attention.log_sum_exp, 1); }},
      {Op::kMerge, "parts_log_sum_exp must be [parts=2",
       [](A a) { shorten(a.merge.parts_log_sum_exp, 0); }},
      {Op::kMerge, "output must not share memory with parts",
       [](A a) { a.merge.output = a.merge.parts.select(0, 0); }},
  };
}

std::vector<Fault> faults_of_contents() {
  return {
      {Op::kKeys, "context_lengths[0] is 12, but batch.max_context is 11",
       [](A a) { a.batch.max_context = 11; }},
      {Op::kQueries, "but batch.max_context is 11", [](A a) { a.batch.max_context = 11; }},
      {Op::kKeys, "stores two tokens in page",
       [](A a) {
         *data_of<int>(a.batch.kv_pages.pages.select(0, 1)) =
             data_of<int>(a.batch.kv_pages.pages)[2];
       }},
      {Op::kScores, "but the width of scores is 11", [](A a) { shorten(a.scores.scores, 1); }},
      {Op::kSelect, "pages[0, 1] is 99, but the pool has",
       [](A a) { data_of<int>(a.batch.kv_pages.pages)[1] = 99; }},
      {Op::kAttend, "pages[0, 0] is -1", [](A a) { *data_of<int>(a.batch.kv_pages.pages) = -1; }},
      {Op::kAttend, "indices[4, 1] is 2, but its sequence has 2 tokens",
       [](A a) { data_of<int>(a.attention.indices)[17] = 2; }},
      {Op::kBySlot, "indices[0, 3] is 24, but the cache has 24 slots",
       [](A a) { data_of<int>(a.attention.indices)[3] = 24; }},
      {Op::kTopK, "lengths[2] must be from 0 to columns=12, got 13",
       [](A a) { data_of<int>(a.top_k.lengths)[2] = 13; }},
  };
}

// The checks are the same code on every back end. The CPU's can also see the contents.
TEST(SparseBadArguments, AreRefusedAndChangeNothing) {
  Context context(Device{DeviceKind::kCpu});
  for (const std::vector<Fault>& faults : {faults_of_form(), faults_of_contents()}) {
    for (const Fault& fault : faults) {
      SCOPED_TRACE(fault.message);
      Rig rig(context, {{{{3, 9}, {2, 0}}}, 4});
      context.reserve_workspace(std::size_t{64} << 20);
      Arguments arguments = stage(rig);
      fault.make(arguments);
      // The call works on the staged tensors themselves, and the upload keeps what they held.
      rig.staging.upload();
      EXPECT_THAT([&] { call(context, fault.op, arguments); }, fails_with(fault.message));
      EXPECT_TRUE(rig.staging.download({}));
    }
  }
}

}  // namespace
}  // namespace attnkit::test
