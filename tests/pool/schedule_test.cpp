// Random schedules on every layer, against each sequence alone on the reference.
#include <algorithm>
#include <cmath>

#include "core/fail.hpp"
#include "pool/models.hpp"

namespace attnkit::test {
namespace {

constexpr int kSequences = 5;
constexpr int kTokens = 70;
constexpr int kDrafts = 6;

class Scheduler {
 public:
  Scheduler(Witness& witness, std::uint64_t seed) : witness_(witness), random_(seed) {}

  /// Does something, and says what. A refusal is "full" or "gone".
  std::string step() {
    const Lengths before = lengths();
    const std::int64_t free_pages = witness_.server.pool.free_pages();
    try {
      return act();
    } catch (const Error& error) {
      const std::string message = error.what();
      const bool full = message.starts_with("the pool is full");
      if (!full && message.find("cannot go back") == std::string::npos) throw;
      EXPECT_EQ(lengths(), before);
      EXPECT_EQ(witness_.server.pool.free_pages(), free_pages);
      if (full) release();
      return full ? "full" : "gone";
    }
  }

  void release_all() {
    while (!live_.empty()) release();
  }

 private:
  std::int64_t below(std::int64_t end) {
    return static_cast<std::int64_t>(random_.uniform(0, static_cast<double>(end)));
  }
  std::int64_t any_live() { return live_[below(std::ssize(live_))]; }
  Lengths lengths() const { return witness_.server.pool.lengths(); }

  // Up to `most` for each live sequence, and sometimes none.
  Lengths draw_lengths(double most) {
    Lengths drawn(kSequences);
    for (const std::int64_t i : live_) {
      drawn[i] = std::min(static_cast<std::int64_t>(random_.log_uniform(0.8, most + 1)),
                          kTokens - lengths()[i]);
    }
    return drawn;
  }

  std::string act() {
    switch (live_.empty() ? 0 : below(12)) {
      case 0:
        live_.push_back(witness_.add());
        return "add";
      case 1:
      case 2:
        live_.push_back(witness_.fork(any_live()));
        return "fork";
      case 3:
        release();
        return "release";
      case 4: {
        const std::int64_t sequence = any_live();
        witness_.rollback(sequence, std::max<std::int64_t>(lengths()[sequence] - below(7), 0));
        return "rollback";
      }
      case 5:
        pad();
        return "padding";
      case 6:
        witness_.forward(draw_lengths(30));
        return "chunk";
      case 7:
        save();
        return "save";
      case 8:
      case 9:
        witness_.forward(draw_lengths(1));
        return "decode";
      default:
        speculate();
        return "verify";
    }
  }

  void release() {
    const std::int64_t sequence = any_live();
    witness_.release(sequence);
    std::erase(live_, sequence);
  }

  void save() {
    const std::int64_t from = any_live();
    Lengths drawn = draw_lengths(20);
    drawn[from] = std::min<std::int64_t>(2 + below(20), kTokens - lengths()[from]);
    std::vector<SavePoint> saves;
    while (drawn[from] > 0 && live_.size() < kSequences && saves.size() < 2) {
      saves.push_back({from, 1 + below(drawn[from]), live_.emplace_back(witness_.add())});
    }
    witness_.forward(drawn, saves);
  }

  void speculate() {
    const Lengths drawn = draw_lengths(kDrafts);
    const bool trees = below(3) > 0;
    Lengths parents;
    Lengths kept;
    for (const std::int64_t count : drawn) {
      for (int i = 0; trees && i < count; ++i) parents.push_back(below(i + 1) - 1);
      kept.push_back(below(count + 1));
    }
    witness_.verify(drawn, parents);
    witness_.commit(kept);
  }

  // An engine's call on the same cache, of a padding sequence and a row that belongs to none.
  void pad() {
    Server& server = witness_.server;
    LoadedLayer engine(server.context, server.layer, {});
    engine.cache = server.pool.cache();
    Batch batch = engine.upload({{2}, {-1}});
    batch.context_lengths = engine.upload({0}, {1});
    batch.kv_pages.pages = batch.conv_pages.pages = engine.upload({0, 0}, {1, 2});
    const auto held = [&] {
      return pool_bytes(server.context, engine.cache, server.pool.cache_spec());
    };
    const auto before = held();
    const Array output =
        engine.forward_batch(batch, Array({3, server.layer.info().hidden_size}, NAN));
    EXPECT_EQ(root_mean_square(output.values()), 0);
    EXPECT_TRUE(held() == before) << "padding changed the cache";
  }

  Witness& witness_;
  Random random_;
  Lengths live_;
};

class Schedules : public TargetTest {};
ATTNKIT_ON_EVERY_TARGET(Schedules);

TEST_P(Schedules, MatchEachSequenceAloneOnTheReference) {
  std::uint64_t seed = 0;
  for_each_model(GetParam(), [&](const Model& model) {
    const bool paged =
        describe_layers(Checkpoint::from_memory(model.config, {}))[0].paging.has_value();
    const std::vector<std::int64_t> page_sizes =
        model.dtype == DType::kF32 ? Lengths{1, 4, 16} : Lengths{16};
    for (const std::int64_t page_size : page_sizes) {
      PoolOptions options{kSequences,
                          kTokens,
                          /*step_tokens=*/13,
                          {.draft_tokens = kDrafts - 1, .page_size = page_size}};
      if (paged && page_size == 4) options.pages = 20;  // so that it runs full
      Witness witness(context(), model, options);
      const std::int64_t all_pages = witness.server.pool.free_pages();
      Scheduler scheduler(witness, ++seed);
      std::string story = concat("seed ", seed, ":");
      for (int step = 0; step < 60; ++step) story += " " + scheduler.step();
      EXPECT_TRUE(witness.check()) << story;
      scheduler.release_all();
      EXPECT_EQ(witness.server.pool.free_pages(), all_pages) << story;
    }
  });
}

}  // namespace
}  // namespace attnkit::test
