// The manager's caches, masks and RoPE rows against a plain list of the committed tokens.
#include <cmath>
#include <cstring>
#include <numbers>

#include "attnkit/static_manager.hpp"
#include "core/elements.hpp"
#include "support/errors.hpp"
#include "support/host_tensors.hpp"

namespace attnkit::test {
namespace {

using testing::ElementsAre;
using Values = std::vector<double>;

constexpr std::int64_t kDim = 4;
constexpr double kHidden = -std::numeric_limits<double>::infinity();
constexpr std::array kStyles = {CacheStyle::kShiftPointer, CacheStyle::kSmartMask};

StaticModel one_layer(std::optional<std::int64_t> window = {}, std::int64_t max_positions = 1000) {
  return {{{0, 1, window}}, kDim, {}, max_positions};
}

Values values_of(const Tensor& tensor) {
  const Array array(tensor);
  return {array.values().begin(), array.values().end()};
}

// One channel of each slot.
Values slots_of(const Tensor& cache) {
  return values_of(cache.select(0, 0).select(0, 0).select(1, 0));
}

// Commits a run of tokens whose keys are their positions plus 1, with -1 in the padding.
void feed(StaticManager& manager, std::int64_t rows) {
  const StaticStep& step = manager.prepare(rows);
  for (std::int64_t row = 0; row < step.length; ++row) {
    const Array key({1, 1, kDim},
                    row < rows ? static_cast<double>(manager.position() + row + 1) : -1);
    convert(step.layers[0].new_keys.select(2, row), key.tensor());
  }
  manager.commit(0, rows);
}

// Random sizes, layouts and commits, with the committed rows kept in lists.
class ListModel {
 public:
  explicit ListModel(std::uint64_t seed) : random_(seed), manager_(make_manager()) {}

  void run_step() {
    const std::int64_t rows = pick(1, options_.step_lengths[1]);
    const bool linked = pick(0, 2) == 0;
    RowLinks links;
    for (std::int64_t i = 0; i < rows; ++i) {
      links.offsets.push_back(linked ? pick(0, 9) : i);
      for (std::int64_t j = 0; j < rows; ++j) {
        links.sees.push_back(linked ? i == j || pick(0, 1) == 0 : j <= i);
      }
    }
    const StaticStep& step = linked ? manager_.prepare(links) : manager_.prepare(rows);
    ASSERT_EQ(step.length, options_.step_lengths[rows <= options_.step_lengths[0] ? 0 : 1]);
    for (std::size_t layer = 0; layer < step.layers.size(); ++layer) check_mask(step, layer, links);

    std::vector<Array> fresh;
    for (const StaticLayerIo& io : step.layers) {
      for (const Tensor& tensor : {io.new_keys, io.new_values}) {
        convert(tensor, Array::normal(random_, tensor.shape()).tensor());
        fresh.emplace_back(tensor);
      }
    }
    for (std::int64_t commits = pick(0, 2); commits > 0; --commits) {
      const std::int64_t first = pick(0, rows);
      const std::int64_t count = pick(0, rows - first);
      manager_.commit(first, count);
      for (std::int64_t row = first; row < first + count; ++row) {
        std::vector<Values>& token = tokens_.emplace_back();
        for (const Array& array : fresh) token.push_back(values_of(array.tensor().select(2, row)));
      }
    }
    if (pick(0, 15) == 0) {
      manager_.reset();
      tokens_.clear();
    }
    ASSERT_EQ(manager_.position(), std::ssize(tokens_));
    for (const std::int64_t length : options_.step_lengths) check_caches(manager_.step(length));
  }

 private:
  std::int64_t pick(std::int64_t least, std::int64_t most) {
    return least + static_cast<std::int64_t>(random_.uniform(0, 1) * (most - least + 1));
  }

  StaticManager make_manager() {
    model_ = {.head_dim = kDim, .max_positions = 10'000};
    const std::int64_t shorter = pick(1, 4);
    options_ = {.step_lengths = {shorter, shorter + pick(1, 7)},
                .batch = pick(1, 2),
                .style = kStyles[pick(0, 1)],
                .evict = true,
                .split_heads = pick(0, 1) == 0,
                .transposed_keys = pick(0, 1) == 0,
                .cache_dtype = pick(0, 1) == 0 ? DType::kF32 : DType::kBF16};
    for (int index = 0; index < 3; ++index) {
      const std::int64_t slots = options_.cache_lengths.emplace_back(pick(0, 9));
      const auto window = pick(0, 1) == 0 ? std::optional(pick(1, slots + 1)) : std::nullopt;
      model_.layers.push_back({index, pick(1, 3), window});
    }
    return {model_, options_};
  }

  // The position in each slot, or -1, found by storing the tokens one at a time.
  std::vector<std::int64_t> positions(std::size_t layer) const {
    std::vector<std::int64_t> slots(options_.cache_lengths[layer], -1);
    for (std::int64_t position = 0; position < std::ssize(tokens_) && !slots.empty(); ++position) {
      if (options_.style == CacheStyle::kSmartMask) {
        slots[position % std::ssize(slots)] = position;
      } else {
        slots.erase(slots.begin());
        slots.push_back(position);
      }
    }
    return slots;
  }

  void check_mask(const StaticStep& step, std::size_t layer, const RowLinks& links) const {
    const std::int64_t window = model_.layers[layer].window.value_or(1000);
    const std::int64_t rows = std::ssize(links.offsets);
    for (std::int64_t i = 0; i < rows; ++i) {
      Values expected;
      for (const std::int64_t held : positions(layer)) {
        const std::int64_t distance = std::ssize(tokens_) + links.offsets[i] - held;
        expected.push_back(held >= 0 && distance < window ? 0 : kHidden);
      }
      for (std::int64_t j = 0; j < step.length; ++j) {
        const bool seen = j < rows && links.sees[i * rows + j] != 0 &&
                          links.offsets[i] - links.offsets[j] < window;
        expected.push_back(seen ? 0 : kHidden);
      }
      ASSERT_EQ(values_of(step.layers[layer].mask.select(0, i)), expected) << "row " << i;
    }
    for (std::int64_t i = rows; i < step.length; ++i) {
      ASSERT_THAT(values_of(step.layers[layer].mask.select(0, i)), testing::Contains(0.0));
    }
  }

  void check_caches(const StaticStep& step) const {
    for (std::size_t cache = 0; cache < 2 * step.layers.size(); ++cache) {
      const bool is_keys = cache % 2 == 0;
      const Tensor& view = is_keys ? step.layers[cache / 2].keys : step.layers[cache / 2].values;
      std::int64_t slot = 0;
      for (const std::int64_t held : positions(cache / 2)) {
        const Values actual = values_of(view.select(2, slot++));
        ASSERT_EQ(actual, held < 0 ? Values(actual.size()) : tokens_[held][cache]);
      }
      // A graph gets the same memory, as contiguous tensors.
      const Tensor stored = is_keys && options_.transposed_keys ? view.transpose(2, 3) : view;
      for (std::int64_t head = 0; slot > 0 && head < (options_.split_heads ? view.size(1) : 1);
           ++head) {
        const Tensor part = options_.split_heads ? stored.select(1, head) : stored;
        const std::string name =
            (is_keys ? "k_l" : "v_l") + std::to_string(cache / 2) + "_h" + std::to_string(head);
        const Tensor& bound = step.bind(name, part.dtype(), part.shape());
        ASSERT_TRUE(bound.is_contiguous() && part.is_contiguous() && bound.data() == part.data());
      }
    }
  }

  Random random_;
  StaticModel model_;
  StaticOptions options_;
  StaticManager manager_;
  std::vector<std::vector<Values>> tokens_;  // by position, then by cache
};

TEST(StaticManager, CachesAndMasksMatchAListModel) {
  for (std::uint64_t seed = 0; seed < 200; ++seed) {
    ListModel model(seed);
    for (int step = 0; step < 25; ++step) {
      ASSERT_NO_FATAL_FAILURE(model.run_step()) << "seed " << seed << ", step " << step;
    }
  }
}

TEST(StaticManager, AnEvictingCacheEndsWithTheNewestTokens) {
  const std::array<Values, 2> expected = {Values{13, 14, 15, 16, 17, 18, 19, 20},
                                          Values{17, 18, 19, 20, 13, 14, 15, 16}};
  for (std::size_t i = 0; i < kStyles.size(); ++i) {
    StaticManager manager(one_layer(), {{4}, {8}, 1, kStyles[i], /*evict=*/true});
    const void* address = manager.step(4).layers[0].keys.data();
    for (int chunk = 0; chunk < 5; ++chunk) feed(manager, 4);
    EXPECT_EQ(slots_of(manager.step(4).layers[0].keys), expected[i]);
    EXPECT_EQ(address == manager.step(4).layers[0].keys.data(),
              kStyles[i] == CacheStyle::kSmartMask);
  }
}

TEST(StaticManager, ACacheShorterThanTheStepHoldsNoPadding) {
  const std::array<Values, 2> expected = {Values{0, 1, 2, 3}, Values{1, 2, 3, 0}};
  for (std::size_t i = 0; i < kStyles.size(); ++i) {
    StaticManager manager(one_layer(), {{8}, {4}, 1, kStyles[i]});
    feed(manager, 3);
    EXPECT_THAT([&] { manager.commit(3, 1); }, fails_with("not among the 3 prepared"));
    EXPECT_EQ(slots_of(manager.step(8).layers[0].keys), expected[i]);
  }
}

TEST(StaticManager, AWindowIsTheSameInChunksOfAnyLength) {
  for (const CacheStyle style : kStyles) {
    for (const std::int64_t chunk : {1, 4, 11}) {
      StaticManager manager(one_layer(8), {{chunk}, {7}, 1, style});
      while (manager.position() < 20) {
        const std::int64_t past = manager.position();
        const std::int64_t rows = std::min(chunk, 20 - past);
        const StaticLayerIo& io = manager.prepare(rows).layers[0];
        Values tokens = slots_of(io.keys);
        for (std::int64_t row = 0; row < chunk; ++row) tokens.push_back(past + row + 1.0);
        for (std::int64_t row = 0; row < rows; ++row) {
          const Values mask = values_of(io.mask.select(0, row));
          Values seen;
          Values expected;
          for (std::size_t i = 0; i < mask.size(); ++i) {
            if (mask[i] == 0) seen.push_back(tokens[i] - 1);
          }
          for (std::int64_t t = past + row; t >= 0 && t > past + row - 8; --t)
            expected.push_back(t);
          EXPECT_THAT(seen, testing::UnorderedElementsAreArray(expected));
        }
        feed(manager, rows);
      }
    }
  }
}

TEST(StaticManager, AFullCacheOrContextIsRefusedAndKept) {
  StaticManager manager(one_layer(), {{3}, {3}});
  feed(manager, 3);
  EXPECT_EQ(manager.room(), 1);
  feed(manager, 2);
  EXPECT_THAT([&] { manager.prepare(1); }, fails_with("cache full"));
  EXPECT_EQ(manager.position(), 5);
  EXPECT_THAT(slots_of(manager.step(3).layers[0].keys), ElementsAre(3, 4, 5));

  StaticManager short_context(one_layer({}, 4), {{3}, {9}});
  feed(short_context, 3);
  EXPECT_THAT([&] { short_context.prepare(2); }, fails_with("max_positions=4"));
  // Padding may reach past the limit, and takes the last position's angles.
  const Tensor& sin = short_context.prepare(1).layers[0].sin;
  EXPECT_EQ(values_of(sin.select(0, 2)), values_of(sin.select(0, 0)));
}

TEST(StaticManager, MasksTakeAnyTypeAndValuesAndAreShared) {
  StaticModel model = one_layer();
  model.layers = {{0, 1}, {5, 2}, {7, 1, 2}};
  StaticManager manager(model, {.step_lengths = {2},
                                .cache_lengths = {1},
                                .mask_dtype = DType::kU16,
                                .mask_visible = 65535,
                                .mask_hidden = 7});
  const StaticStep& step = manager.prepare(2);
  const auto* mask =
      static_cast<const std::uint16_t*>(step.bind("mask_c1", DType::kU16, {2, 3}).data());
  EXPECT_THAT(std::vector(mask, mask + 6), ElementsAre(7, 65535, 7, 7, 65535, 65535));
  EXPECT_EQ(step.layers[1].mask.data(), mask);
  EXPECT_EQ(step.layers[2].mask.data(), step.bind("mask_c1_w2", DType::kU16, {2, 3}).data());
  EXPECT_THAT([&] { step.bind("mask_c1", DType::kF32, {2, 3}); }, fails_with("in the graph"));
  EXPECT_THAT([&] { step.bind("k_l1_h0", DType::kF32, {}); }, fails_with("no such input"));
}

TEST(StaticManager, TakesAllMemoryFromTheAllocator) {
  std::vector<std::span<std::byte>> blocks;
  StaticOptions options{{2}, {3}};
  options.allocate = [&](std::size_t bytes) {
    const std::shared_ptr<std::byte[]> memory(new std::byte[bytes]);
    std::memset(blocks.emplace_back(memory.get(), bytes).data(), 0xFF, bytes);
    return std::shared_ptr<void>(memory, memory.get());
  };
  StaticManager manager(one_layer(), options);
  feed(manager, 2);
  const StaticStep& step = manager.step(2);
  EXPECT_THAT(slots_of(step.layers[0].keys), ElementsAre(0, 1, 2));
  for (const auto* list : {&step.inputs, &step.outputs}) {
    for (const NamedTensor& named : *list) {
      const auto* data = static_cast<const std::byte*>(named.tensor.data());
      EXPECT_TRUE(std::ranges::any_of(blocks, [&](std::span<std::byte> block) {
        return data >= block.data() &&
               data + 4 * named.tensor.numel() <= block.data() + block.size();
      })) << named.name;
    }
  }
}

TEST(StaticManager, RefusesWhatItCannotServe) {
  const auto refuses = [](const StaticModel& model, const StaticOptions& options, const char* why) {
    EXPECT_THAT([&] { StaticManager(model, options); }, fails_with(why));
  };
  refuses({{}, kDim, {}, 9}, {{1}, {1}}, "no static attention layer");
  refuses({{{3}, {3}}, kDim, {}, 9}, {{1}, {1}}, "two layers have the index 3");
  refuses({{{0}}, 5, {}, 9}, {{1}, {1}}, "head_dim must be even");
  refuses(one_layer(8), {{1}, {6}}, "at least 7 slots");
  refuses(one_layer(), {{}, {1}}, "step_lengths");
  refuses(one_layer(), {{0}, {1}}, "a step length");
  refuses(one_layer(), {{1}, {1, 1}}, "cache_lengths");
  refuses(one_layer(), {.step_lengths = {1}, .cache_lengths = {1}, .mask_dtype = DType::kU8},
          "mask_hidden must be a value of");
  StaticManager manager(one_layer(), {{2}, {4}});
  EXPECT_THAT([&] { manager.commit(0, 1); }, fails_with("no step has been prepared"));
  EXPECT_THAT([&] { manager.prepare(3); }, fails_with("from 1 to 2 rows"));
  EXPECT_THAT([&] { manager.prepare(RowLinks{{0, 1}, {1, 0, 0, 0}}); },
              fails_with("row 1 sees none"));
}

TEST(Rope, RowsHaveLlama3ScalingInBothLayouts) {
  // With theta 1000 and six channels the frequencies are 1, 0.1 and 0.01: one in each band.
  StaticModel model{{{0}}, 6, {1000, Llama3Scaling{8, 1, 4, 128}}, 100};
  const double kept = (12.8 / (2 * std::numbers::pi) - 1) / 3;
  const Values frequencies = {1, 0.1 * (kept + (1 - kept) / 8), 0.01 / 8};
  for (const RopeLayout layout : {RopeLayout::kHalfSplit, RopeLayout::kInterleaved}) {
    StaticManager manager(model,
                          {.step_lengths = {8}, .cache_lengths = {0}, .rope_layout = layout});
    const StaticLayerIo& io = manager.prepare(8).layers[0];
    const Values cos = values_of(io.cos.select(0, 7));
    const Values sin = values_of(io.sin.select(0, 7));
    ASSERT_EQ(cos.size(), layout == RopeLayout::kHalfSplit ? 6 : 3);
    for (std::size_t i = 0; i < cos.size(); ++i) {
      EXPECT_NEAR(cos[i], std::cos(7 * frequencies[i % 3]), 1e-7);
      EXPECT_NEAR(sin[i], std::sin(7 * frequencies[i % 3]), 1e-7);
    }
  }
}

TEST(Rope, LayoutsConvertHeadByHead) {
  Array numbers({12});
  for (int i = 0; i < 12; ++i) numbers.values()[i] = i;
  const Array half_split({12});
  const Array back({12});
  convert_rope_layout(half_split.tensor(), numbers.tensor(), 6, RopeLayout::kHalfSplit);
  EXPECT_THAT(values_of(half_split.tensor()), ElementsAre(0, 2, 4, 1, 3, 5, 6, 8, 10, 7, 9, 11));
  convert_rope_layout(back.tensor(), half_split.tensor(), 6, RopeLayout::kInterleaved);
  EXPECT_EQ(values_of(back.tensor()), values_of(numbers.tensor()));
}

}  // namespace
}  // namespace attnkit::test
