// A bad call names its fault and changes nothing.
#include <functional>

#include "attention/attention_rig.hpp"
#include "attention/prepare_rig.hpp"
#include "support/errors.hpp"

namespace attnkit::test {
namespace {

using Attention = ops::PagedAttentionArgs;
using Prepare = ops::InklingPrepareArgs;

template <class Args>
struct Fault {
  std::string message;
  std::function<void(Batch&, Args&)> make;
};

void retype(Tensor& t, DType dtype) { t = {t.data(), dtype, t.shape(), t.strides(), t.device()}; }
void move_to(Tensor& t, const Tensor& other) {
  t = {other.data(), t.dtype(), t.shape(), t.strides(), t.device()};
}
void shorten(Tensor& t, int axis) { t = t.slice(axis, 0, t.size(axis) - 1); }
std::int32_t* integers(const Tensor& t) { return static_cast<std::int32_t*>(t.data()); }

// Faults in contents are made before the upload, and the others after it.
template <class Rig, class Case, class Args>
void expect_refused(Context& context, const Case& c, const std::vector<Fault<Args>>& faults,
                    bool in_contents) {
  for (const Fault<Args>& fault : faults) {
    SCOPED_TRACE(fault.message);
    Rig rig(context);
    rig.stage(c);
    if (in_contents) fault.make(rig.batch, rig.args);
    rig.upload();
    if (!in_contents) fault.make(rig.device_batch, rig.device_args);
    EXPECT_THAT([&] { rig.launch(); }, fails_with(fault.message));
    rig.written.clear();
    rig.download();
  }
}

BatchShape two_sequences() { return {{{10, 6}, {2, 0}}}; }

using BadArguments = TargetTest;

TEST_P(BadArguments, Attention) {
  const std::vector<Fault<Attention>> faults = {
      {"paged_attention: q has 7 heads, which must be a multiple of the cache's 2",
       [](Batch&, Attention& a) { shorten(a.q, 1); }},
      {"cache.keys must be [pages, kv_heads, page_size, dim=16]",
       [](Batch&, Attention& a) { shorten(a.cache.keys, 3); }},
      {"cache.values must be [pages=", [](Batch&, Attention& a) { shorten(a.cache.values, 2); }},
      {"cache.keys must have q's type (bf16), got f16",
       [](Batch&, Attention& a) { retype(a.cache.keys, DType::kF16); }},
      {"only for an FP8 cache", [](Batch&, Attention& a) { a.cache.k_scale = 2; }},
      {"cache.v_scale must be positive",
       [](Batch&, Attention& a) {
         retype(a.cache.keys, DType::kF8E4M3);
         a.cache.v_scale = 0;
       }},
      {"q must have type bf16, f16 or f32, got f8",
       [](Batch&, Attention& a) { retype(a.q, DType::kF8E4M3); }},
      {"scale must be positive, got 0", [](Batch&, Attention& a) { a.scale = 0; }},
      {"window must be positive, got 0", [](Batch&, Attention& a) { a.window = 0; }},
      {"output must not share memory with q", [](Batch&, Attention& a) { a.output = a.q; }},
      {"log_sum_exp must not share memory with output",
       [](Batch&, Attention& a) { move_to(a.log_sum_exp, a.output); }},
      {"bias.profiles is missing", [](Batch&, Attention& a) { a.bias.profiles = {}; }},
      {"bias.profiles must be [extent, profiles=15], got [48, 16]",
       [](Batch&, Attention& a) { shorten(a.bias.coefficients, 2); }},
      {"but not both", [](Batch&, Attention& a) { a.bias.table = a.bias.coefficients; }},
      {"log_sum_exp must be [tokens=12, heads=8]",
       [](Batch&, Attention& a) { shorten(a.log_sum_exp, 0); }},
      {"batch.context_lengths is missing", [](Batch& b, Attention&) { b.context_lengths = {}; }},
      {"batch.kv_pages.pages must be [sequences=2, columns]",
       [](Batch& b, Attention&) { shorten(b.kv_pages.pages, 0); }},
      {"batch.max_context must not be negative", [](Batch& b, Attention&) { b.max_context = -1; }}};
  expect_refused<AttentionRig>(context(), AttentionCase{.batch = two_sequences(), .dim = 16},
                               faults, false);
}

TEST_P(BadArguments, Prepare) {
  const std::vector<Fault<Prepare>> faults = {
      {"inkling_prepare: v must be [tokens=12, kv_heads=2, dim=16], got [12, 1, 16]",
       [](Batch&, Prepare& a) { shorten(a.v, 1); }},
      {"k_filter must be [kv_heads * dim=32, width]",
       [](Batch&, Prepare& a) { shorten(a.k_filter, 0); }},
      {"k_norm must have type f32", [](Batch&, Prepare& a) { retype(a.k_norm, DType::kBF16); }},
      {"k_history must have type bf16, f16 or f32, got f8",
       [](Batch&, Prepare& a) { retype(a.k_history, DType::kF8E4M3); }},
      {"give both r and r_output", [](Batch&, Prepare& a) { a.r_output = {}; }},
      {"cache.values must not share memory with cache.keys",
       [](Batch&, Prepare& a) { a.cache.values = a.cache.keys; }},
      {"v_history must not share memory with k_history",
       [](Batch&, Prepare& a) { a.v_history = a.k_history; }},
      {"q_output must not share memory with k",
       [](Batch&, Prepare& a) { move_to(a.q_output, a.k); }},
      {"q_output must not share memory with r",
       [](Batch&, Prepare& a) { move_to(a.q_output, a.r); }},
      {"r_output must not share memory with v",
       [](Batch&, Prepare& a) { move_to(a.r_output, a.v); }},
      {"r_output must not share memory with q",
       [](Batch&, Prepare& a) { move_to(a.r_output, a.q); }},
      {"q_output starts where its input does",
       [](Batch&, Prepare& a) {
         a.q_output = {a.q.data(), a.q.dtype(), a.q.shape(), a.q.device()};
       }},
      {"epsilon must be positive", [](Batch&, Prepare& a) { a.epsilon = 0; }},
      {"scaling.floor must be from 1", [](Batch&, Prepare& a) { a.scaling.floor = 0; }},
      {"at most one of scaling.floor", [](Batch&, Prepare& a) { a.scaling.factors = a.q_norm; }},
      {"batch.conv_pages.pages is missing", [](Batch& b, Prepare&) { b.conv_pages = {}; }},
      {"batch.kv_pages.token_slots must be [tokens=12]",
       [](Batch& b, Prepare&) { b.kv_pages.token_slots = b.offsets; }}};
  expect_refused<PrepareRig>(context(), PrepareCase{.batch = two_sequences(), .dim = 16}, faults,
                             false);
}

TEST_P(BadArguments, BatchContents) {
  if (GetParam().kind == DeviceKind::kCuda) GTEST_SKIP() << "contents are checked on the CPU";
  const std::vector<Fault<Attention>> attention = {
      {"batch.offsets[2] must be from 10 to tokens=12, got 13",
       [](Batch& b, Attention&) { integers(b.offsets)[2] = 13; }},
      {"batch.context_lengths[0] must be from the 10 new tokens to the 128 positions",
       [](Batch& b, Attention&) { integers(b.context_lengths)[0] = 9; }},
      {"got 129", [](Batch& b, Attention&) { integers(b.context_lengths)[1] = 129; }},
      {"batch.kv_pages.pages[0, 0] is -1, but the pool has 4 pages",
       [](Batch& b, Attention&) { integers(b.kv_pages.pages)[0] = -1; }},
      {"[0, 0] is 4", [](Batch& b, Attention&) { integers(b.kv_pages.pages)[0] = 4; }}};
  expect_refused<AttentionRig>(context(), AttentionCase{.batch = two_sequences(), .dim = 16},
                               attention, true);

  const std::vector<Fault<Prepare>> prepare = {
      {"batch.kv_pages.token_slots[3] is 64, but the pool has 64 slots",
       [](Batch& b, Prepare&) { integers(b.kv_pages.token_slots)[3] = 64; }},
      {"batch.kv_pages.token_slots stores two tokens in page",
       [](Batch& b, Prepare&) {
         integers(b.kv_pages.token_slots)[11] = integers(b.kv_pages.token_slots)[0];
       }},
      {"batch.conv_pages.pages[0, 0] is -1",
       [](Batch& b, Prepare&) { integers(b.conv_pages.pages)[0] = -1; }},
      {"over position 5 of sequence 0", [](Batch& b, Prepare&) {
         integers(b.conv_pages.token_slots)[9] = integers(b.conv_pages.token_slots)[0] - 1;
       }}};
  expect_refused<PrepareRig>(
      context(), PrepareCase{.batch = two_sequences(), .dim = 16, .stores = Stores::kSlots32},
      prepare, true);
}

ATTNKIT_ON_EVERY_TARGET(BadArguments);

}  // namespace
}  // namespace attnkit::test
