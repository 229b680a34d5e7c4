#include "sparse/rig.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "core/context_state.hpp"
#include "core/elements.hpp"
#include "cpu/instruction_sets.hpp"

namespace attnkit::test {
namespace {

constexpr std::int64_t kFarRowBytes = 1 << 25;
constexpr int kFarFirstPage = 3'300'000 / 64;
constexpr std::int64_t kFarPageBytes = 64 * 656;
constexpr double kCodeDeviation = 64;

std::int64_t element_bytes(DType dtype) { return static_cast<std::int64_t>(size_of(dtype)); }

// The bytes [first, first + count) of each row, as another type.
Tensor retyped(const Tensor& bytes, std::int64_t first, std::int64_t count, DType dtype) {
  const std::int64_t size = element_bytes(dtype);
  return {data_of<std::byte>(bytes) + first,
          dtype,
          {bytes.size(0), bytes.size(1), count / size},
          {bytes.stride(0) / size, bytes.stride(1) / size, 1},
          {}};
}

class CaseTest : public testing::Test {
 public:
  CaseTest(Target target, cpu::Target instructions, Setting setting, std::function<void(Rig&)> body)
      : target_(std::move(target)),
        instructions_(instructions),
        setting_(std::move(setting)),
        body_(std::move(body)) {}

  void SetUp() override { skip_if_absent(target_); }

  void TestBody() override {
    const std::vector<std::byte> first = results(0, false);
    if (setting_.twin == Twin::kNone || HasFailure()) return;
    const bool varies = setting_.twin == Twin::kThreads && target_.kind == DeviceKind::kCpu;
    for (const int threads : varies ? std::vector{1, 7} : std::vector{0}) {
      const std::vector<std::byte> again = results(threads, true);
      EXPECT_TRUE(first == again) << "the twin differs from byte "
                                  << std::ranges::mismatch(first, again).in1 - first.begin()
                                  << " of " << first.size() << "; threads: " << threads;
    }
  }

 private:
  std::vector<std::byte> results(int threads, bool is_twin) const {
    std::optional<Context> own;
    if (target_.kind == DeviceKind::kCpu) own = context_on(instructions_, threads);
    Context& context = own ? *own : context_of(target_);
    Rig rig(context, setting_, is_twin);
    body_(rig);
    if (HasFailure()) ADD_FAILURE() << describe_kernels(context);
    return rig.results();
  }

  Target target_;
  cpu::Target instructions_;
  Setting setting_;
  std::function<void(Rig&)> body_;
};

}  // namespace

BatchShape mixed_batch() {
  return {.sequences =
              {{1, 300}, {3, 126}, {0, 9}, {21, 0}, {2, 40, Flaw::kPadding}, {1, 0}, {19, 250}},
          .spare_rows = 3,
          .cut_rows = 2};
}

BatchShape decode_batch(int count, int context, int tokens) {
  BatchShape shape;
  for (int i = 0; i < count; ++i) {
    shape.sequences.push_back({tokens, context - tokens - i * 37 % (context / 2)});
  }
  return shape;
}

BatchShape flawed_batch() {
  return {{{2, 200}, {3, 70, Flaw::kTooLong}, {9, 150, Flaw::kPageOutside}, {1, 129}}};
}

Operation operation(const std::function<void(Step&)>& body) {
  return {[=](Context& context) { return plan_step(context, body); },
          [=](Context& context) { run_step(context, "test", body); }};
}

Rig::Rig(Context& context, const Setting& setting, bool is_twin)
    : staging(context),
      batch(stage_batch(staging, setting.batch)),
      live(live_rows(setting.batch)),
      context_(context),
      setting_(setting),
      is_twin_(is_twin) {
  if (setting.batch.hints == Hints::kTooSmall) batch.max_context.reset();  // it is no hint here
}

Rig::~Rig() { context_.use_workspace(nullptr, 0); }

Rig Rig::for_reference() const {
  Setting plain = setting_;
  plain.graph = false;
  for (Tokens& tokens : plain.batch.sequences) {
    if (tokens.flaw == Flaw::kTooLong) tokens.flaw = Flaw::kPadding;
  }
  return {reference_context(), plain};
}

void Rig::stage_pages(bool whole_context) {
  // Only the table is wanted, so the pools that come with it are empty.
  pages_ = Pages(staging, "kv", setting_.batch,
                 {PoolLayout::kSeparate, DType::kU8, 1, setting_.page_size, 0},
                 [&](const Tokens& tokens) { return whole_context ? 0 : tokens.past; });
  batch.kv_pages = {pages_.table};
  for (int i = 0; i < pages_.table.size(0) && !on_gpu(); ++i) {
    if (setting_.batch.sequences[i].flaw != Flaw::kPageOutside) continue;
    std::fill_n(data_of<int>(pages_.table.select(0, i)), pages_.table.size(1), -1);
  }
}

void Rig::for_each_run(const std::function<void(int, int, int)>& visit) const {
  int index = 0;
  for (const Tokens& tokens : setting_.batch.sequences) {
    const int end = tokens.flaw == Flaw::kNone && tokens.live() ? tokens.past + tokens.length : 0;
    for (int first = 0; first < end; first += setting_.page_size) {
      visit(pages_.entry(index, first), first, std::min(setting_.page_size, end - first));
    }
    ++index;
  }
}

Batch Rig::stage_decodes(const std::vector<LiveRow>& rows) {
  BatchShape shape;
  for (const LiveRow& row : rows) shape.sequences.push_back({1, row.position});
  Batch decodes = stage_batch(staging, shape);
  decodes.kv_pages.pages =
      staging.allocate("table", DType::kI32, {std::ssize(rows), pages_.table.size(1)});
  for (int i = 0; i < std::ssize(rows); ++i) {
    convert(decodes.kv_pages.pages.select(0, i), pages_.table.select(0, rows[i].sequence));
  }
  return decodes;
}

Tensor Rig::allocate(const std::string& name, DType dtype, const Dims& shape) {
  const int last = shape.size() - 1;
  const bool unaligned = setting_.layout == Layout::kUnaligned;
  Dims whole = shape;
  if (setting_.layout != Layout::kPlain) whole[last] += unaligned ? 1 : 32;
  if (setting_.layout == Layout::kStrided && last >= 2) ++whole[last - 1];
  Tensor view = staging.allocate(name, dtype, whole, unaligned ? 1 : 0);
  if (shape[0] == setting_.batch.rows()) send_far(view, false);
  for (int axis = 1; axis <= last; ++axis) view = view.slice(axis, 0, shape[axis]);
  return view;
}

Tensor Rig::activations(const std::string& name, DType dtype, const Dims& shape, double deviation) {
  const Tensor view = allocate(name, dtype, shape);
  Filler filler(random, dtype, deviation);
  for (const LiveRow& row : live) filler.fill(view.slice(0, row.row, 1));
  return view;
}

Tensor Rig::weights(const std::string& name, const Array& values) {
  return staging.add(name, kF32, values.tensor(), setting_.layout == Layout::kUnaligned ? 1 : 0);
}

Tensor Rig::pool(const std::string& name, DType dtype, const Dims& shape, int misalignment) {
  const Tensor whole = staging.allocate(name, dtype, shape, misalignment);
  if (is_twin_ && setting_.twin == Twin::kZeroed) {
    std::memset(whole.data(), 0, whole.numel() * size_of(dtype));
  }
  send_far(whole, true);
  return whole;
}

Tensor Rig::latent_pool(DType dtype, int row) {
  const bool strided = setting_.layout == Layout::kStrided;
  const int least_step = dtype == kScaledF8 ? 4 : 1;
  const int odd = setting_.layout == Layout::kUnaligned ? least_step : 0;
  const int width = dtype == kScaledF8 ? 656 : row;
  const int size = setting_.page_size;
  const Dims whole{pages_.keys.size(0), size + (strided ? 1 : 0), width + (strided ? 16 : odd)};
  return pool("latent pool", dtype, whole, odd).slice(1, 0, size).slice(2, 0, width);
}

Tensor Rig::index_pool(DType dtype, int dim) {
  const int odd = setting_.layout == Layout::kUnaligned ? 4 / static_cast<int>(size_of(dtype)) : 0;
  const int width = dtype == kScaledF8 ? dim + 4 : dim;
  const int page = setting_.page_size * width;
  const int gap = setting_.layout == Layout::kStrided ? 256 : odd;
  return pool("index pool", dtype, {pages_.keys.size(0), page + gap}, odd)
      .slice(1, 0, page)
      .unflatten(1, {setting_.page_size, width});
}

void Rig::send_far(const Tensor& staged, bool is_pool) {
  if (!is_twin_ || setting_.twin != Twin::kFar) return;
  const std::int64_t entries = staged.size(0);
  const std::int64_t bytes = staged.stride(0) * element_bytes(staged.dtype());
  const auto spread = [&](std::int64_t count, std::int64_t stride) {
    return far_buffers_.emplace_back(context_.allocate(DType::kU8, {count, stride})).tensor();
  };
  const Tensor near(staged.data(), DType::kU8, {entries, bytes});
  if (is_pool) {
    const Tensor far = spread(kFarFirstPage + entries, std::max(bytes, kFarPageBytes));
    far_blocks_.push_back({near, far.slice(1, 0, bytes), kFarFirstPage});
    return;
  }
  if (!far_rows_.defined()) far_rows_ = spread(entries, kFarRowBytes);
  far_blocks_.push_back({near, far_rows_.slice(1, 0, bytes), 0});
  const std::int64_t taken = ceil_div<std::int64_t>(bytes, 256) * 256;
  far_rows_ = far_rows_.slice(1, taken, far_rows_.size(1) - taken);
}

void Rig::copy_far_blocks(bool back) {
  for (const FarBlock& block : far_blocks_) {
    for (std::int64_t i = 0; i < block.near.size(0); ++i) {
      const Tensor near = staging.on_device(block.near.select(0, i));
      const Tensor far = block.far.select(0, block.first + i);
      std::vector<std::byte> bytes(near.numel());
      const Tensor between(bytes.data(), DType::kU8, near.shape());
      context_.copy(between, back ? far : near);
      context_.copy(back ? near : far, between);
    }
  }
}

void Rig::shift_pages(int by) const {
  for (int i = 0; !far_blocks_.empty() && pages_.table.defined() && i < pages_.table.size(0); ++i) {
    for (int& page : std::span(data_of<int>(pages_.table.select(0, i)), pages_.table.size(1))) {
      if (page > 0 && page < 1 << 30) page += by;
    }
  }
}

Tensor Rig::on_device(const Tensor& view) const {
  for (const FarBlock& block : far_blocks_) {
    const std::ptrdiff_t offset = data_of<std::byte>(view) - data_of<std::byte>(block.near);
    if (!view.defined() || offset < 0 || offset >= block.near.size(1)) continue;
    Dims shape = view.shape();
    Dims strides = view.strides();
    shape[0] += block.first;
    strides[0] = block.far.stride(0) / element_bytes(view.dtype());
    return {data_of<std::byte>(block.far) + offset, view.dtype(), shape, strides,
            context_.device()};
  }
  return staging.on_device(view);
}

void Rig::launch(const Operation& operation) {
  if (!setting_.graph) {
    operation.launch(context_);
    return;
  }
  const auto work = [&](void* stream) {
    context_.set_stream(stream);
    EXPECT_NO_THROW(operation.launch(context_));
    context_.set_stream(nullptr);
  };
  backend_of(context_).record(work)->replay();
}

void Rig::run(Batch* moved, const std::vector<Tensor*>& tensors, const std::vector<Tensor>& written,
              const std::function<Operation()>& bind) {
  shift_pages(kFarFirstPage);
  staging.upload();
  copy_far_blocks(false);
  for (Tensor* tensor : tensors) *tensor = on_device(*tensor);
  if (moved != nullptr) {
    for (Tensor* tensor : {&moved->offsets, &moved->context_lengths, &moved->kv_pages.pages,
                           &moved->kv_pages.token_slots}) {
      *tensor = staging.on_device(*tensor);
    }
  }
  const Operation operation = bind();
  const std::size_t bytes = operation.workspace_bytes(context_) + spare_workspace;
  Staging guarded(context_);
  const Tensor workspace =
      guarded.allocate("workspace", DType::kU8, {static_cast<std::int64_t>(bytes)});
  guarded.upload();
  context_.use_workspace(guarded.on_device(workspace).data(), bytes);
  launch(operation);
  context_.synchronize();
  context_.use_workspace(nullptr, 0);
  copy_far_blocks(true);
  EXPECT_TRUE(staging.download(written));
  EXPECT_TRUE(guarded.download({workspace}));
  shift_pages(-kFarFirstPage);
  if (setting_.twin == Twin::kNone || !results_.empty()) return;
  for (const Tensor& view : written) {
    const std::size_t before = results_.size();
    results_.resize(before + view.numel() * size_of(view.dtype()));
    convert(Tensor(results_.data() + before, view.dtype(), view.shape()), view);
  }
}

void register_case(const char* suite, const std::string& name, const Setting& setting,
                   const std::function<void(Rig&)>& body) {
  const auto add = [&](const Target& target, cpu::Target instructions) {
    if (target.kind == DeviceKind::kCuda ? setting.cpu_only : setting.gpu_only) return;
    testing::RegisterTest(suite, (name + "/" + target.name).c_str(), nullptr, nullptr, __FILE__,
                          __LINE__,
                          [=] { return new CaseTest(target, instructions, setting, body); });
  };
  // The reference, and the instruction sets that no option picks, take only the cases with odd
  // layouts and those without a batch.
  const bool everywhere = setting.layout != Layout::kPlain || setting.batch.sequences.empty();
  std::vector<cpu::Target> unpicked = cpu::supported_targets();
  for (const Target& target : all_targets()) {
    const cpu::Target picked = cpu::supported_targets(target.portable).back();
    std::erase(unpicked, picked);
    if (everywhere || target.kind != DeviceKind::kReference) add(target, picked);
  }
  if (!everywhere) return;
  for (const cpu::Target instructions : unpicked) {
    add({"cpu_" + short_name(instructions), DeviceKind::kCpu}, instructions);
  }
}

PoolParts split_latent_pool(const Tensor& pool) {
  return {retyped(pool, 0, 512, kF8), retyped(pool, 512, 16, kF32), retyped(pool, 528, 128, kBF16)};
}

PoolParts split_index_pool(const Tensor& pool) {
  const std::int64_t size = pool.size(1);
  const std::int64_t dim = pool.size(2) - 4;
  return {{pool.data(), kF8, {pool.size(0), size, dim}, {pool.stride(0), dim, 1}, {}},
          {data_of<std::byte>(pool) + size * dim,
           kF32,
           {pool.size(0), size, 1},
           {pool.stride(0) / 4, 1, 1},
           {}}};
}

ops::LatentCache stage_latent_cache(Rig& rig, DType dtype, int row, bool odd_scales,
                                    const std::vector<double>& block_sizes) {
  const ops::LatentCache cache{rig.latent_pool(dtype, row), dtype == kF8 ? 0.015F : 1};
  if (dtype != kScaledF8) {
    Filler filler(rig.random, dtype, 1 / cache.scale);
    rig.for_each_run([&](int page, int /*first*/, int count) {
      filler.fill(cache.rows.select(0, page).slice(0, 0, count));
    });
    return cache;
  }
  const PoolParts parts = split_latent_pool(cache.rows);
  Filler codes(rig.random, kF8, kCodeDeviation);
  Filler rotary(rig.random, kBF16, 1);
  rig.for_each_run([&](int page, int /*first*/, int count) {
    codes.fill(parts.codes.select(0, page).slice(0, 0, count));
    rotary.fill(parts.rotary.select(0, page).slice(0, 0, count));
    const Tensor scales = parts.scales.select(0, page);
    for (int i = 0; i < 4 * count; ++i) {
      const double exponent = rig.random.uniform(-1.4, 0.9);
      data_of<float>(scales)[i / 4 * scales.stride(0) + i % 4] =
          static_cast<float>(block_sizes[i % 4] / kCodeDeviation *
                             std::exp2(odd_scales ? exponent : std::round(exponent)));
    }
  });
  return cache;
}

std::vector<LiveRow> sample(const std::vector<LiveRow>& rows, double count) {
  const auto kept = static_cast<std::size_t>(std::max(count, 2.0));
  if (rows.size() <= kept) return rows;
  std::vector<LiveRow> result(kept);
  for (std::size_t i = 0; i < kept; ++i) result[i] = rows[i * (rows.size() - 1) / (kept - 1)];
  return result;
}

Array gather_rows(const Tensor& tensor, const std::vector<LiveRow>& rows) {
  Dims shape = tensor.shape();
  shape[0] = std::ssize(rows);
  Array result(shape);
  for (int i = 0; i < shape[0]; ++i) {
    convert(result.tensor().select(0, i), tensor.select(0, rows[i].row));
  }
  return result;
}

}  // namespace attnkit::test
