// Reusing and rolling back state, on every layer.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "pool/models.hpp"
#include "support/errors.hpp"

namespace attnkit::test {
namespace {

using testing::ElementsAre;

class Reuse : public TargetTest {
 protected:
  static void each(const std::function<void(const Model&)>& body) {
    for_each_model(GetParam(), body);
  }
};
ATTNKIT_ON_EVERY_TARGET(Reuse);

Lengths only(std::int64_t sequences, std::int64_t sequence, std::int64_t length) {
  Lengths lengths(sequences);
  lengths[sequence] = length;
  return lengths;
}

TEST_P(Reuse, GarbageInTheCacheChangesNoBit) {
  each([](const Model& model) {
    const Layer layer = model.load(context());
    if (!layer.info().paging) return;
    const auto output_on = [&](std::uint8_t byte) {
      Server server(context(), layer, {2, 40, 2048, {.page_size = 16}});
      server.forward({1, 0}, random_input(1, layer.info().hidden_size));  // takes page 0
      fill_pools(context(), server.pool.cache(), server.pool.cache_spec(), byte);
      return stacked({server.forward({0, 13}, random_input(13, layer.info().hidden_size)),
                      server.forward({0, 1}, random_input(1, layer.info().hidden_size))});
    };
    EXPECT_TRUE(close(output_on(0xFF), output_on(0), 0));
  });
}

TEST_P(Reuse, ANewSequenceTakesNothingFromAUsedPlace) {
  each([](const Model& model) {
    Witness witness(context(), model, {2, 40, 2048, {.draft_tokens = 3, .page_size = 8}});
    witness.forward({3, 0});
    for (const int length : {1, 2, 3, 4}) {
      witness.server.forward({0, 9}, Array({9, witness.server.layer.info().hidden_size}, NAN));
      witness.release(1);
      ASSERT_EQ(witness.add(), 1);
      witness.forward({1, length});
      for (int step = 0; step < 5; ++step) witness.forward({1, 1});
      witness.rollback(1, 0);
    }
    EXPECT_TRUE(witness.check());
  });
}

TEST_P(Reuse, SavePointsAnywhereInOnePrefill) {
  each([](const Model& model) {
    const PoolOptions options{6, 210};
    const std::vector<SavePoint> saves = {{0, 150, 1}, {0, 1, 2}, {0, 64, 3}, {0, 37, 4}};
    Witness witness(context(), model, options);
    witness.forward(only(6, 0, 200), saves);
    for (const std::int64_t saved : {1, 2, 3, 4, 4}) {
      ASSERT_EQ(witness.fork(saved), 5);
      witness.forward(only(6, 5, 9));
      witness.release(5);
    }
    witness.forward({1, 1, 1, 1, 1, 0});
    EXPECT_TRUE(witness.check());

    const Layer& layer = witness.server.layer;
    const Array input = random_input(200, layer.info().hidden_size);
    EXPECT_TRUE(close(Server(context(), layer, options).forward(only(6, 0, 200), input, saves),
                      Server(context(), layer, options).forward(only(6, 0, 200), input), 0));
  });
}

// One sequence for each outcome, all forks of one.
void commit_every_path(Context& context, const Model& model, const Lengths& tree) {
  const std::int64_t nodes = std::ssize(tree);
  Witness witness(context, model,
                  {nodes + 1, 20, 2048, {.draft_tokens = nodes - 1, .page_size = 4}});
  witness.forward(only(nodes + 1, 0, 3));
  Lengths parents = tree;
  for (int i = 0; i < nodes; ++i) {
    witness.fork(0);
    parents.insert(parents.end(), tree.begin(), tree.end());
  }
  witness.verify(Lengths(nodes + 1, nodes), parents);
  Lengths kept(nodes + 1);
  std::iota(kept.begin(), kept.end(), 0);
  witness.commit(kept);
  witness.forward(Lengths(nodes + 1, 2));
  EXPECT_TRUE(witness.check());
}

TEST_P(Reuse, EveryPrefixOfAChainCanBeKept) {
  each([](const Model& model) { commit_every_path(context(), model, {-1, 0, 1, 2, 3, 4, 5, 6}); });
}

TEST_P(Reuse, EveryPathOfATreeCanBeKept) {
  each([](const Model& model) {
    commit_every_path(context(), model, {-1, 0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6});
  });
}

// The most rows come from a stem with leaves on it, and the most pages from roots alone.
TEST_P(Reuse, TheWorstTreesFitTheWorkspaceAndThePages) {
  each([](const Model& model) {
    Witness witness(context(), model, {1, 16, 2, {.draft_tokens = 6, .page_size = 4}});
    witness.forward({3});
    for (const Lengths& tree :
         {Lengths{-1, 0, 1, 2, 2, 2, 2}, Lengths(7, -1), {-1, 0, 0, 0, 0, 0, 0}}) {
      witness.verify({7}, tree);
      witness.commit({0});
    }
    EXPECT_TRUE(witness.check());
  });
}

TEST_P(Reuse, EachDraftOfATreeHasItsOwnListOfKeys) {
  each([](const Model& model) {
    if (model.name != "sparse mla") return;
    const Layer layer = model.load(context());
    const std::int64_t hidden = layer.info().hidden_size;
    const Dims shape = {4, layer.info().sparsity.value().top_k};
    const Buffer lists = context().allocate(DType::kI32, shape);
    const auto listed = [&](std::int64_t row) {
      std::vector<std::int32_t> keys(shape[1]);
      context().copy(Tensor(keys.data(), DType::kI32, {shape[1]}), lists.tensor().select(0, row));
      return keys;
    };
    Server server(context(), layer, {1, 40, 2048, {.draft_tokens = 3, .page_size = 8}});
    server.forward({30}, random_input(30, hidden));
    const auto verify = [&](const Lengths& parents, const Array& input, bool reuse) {
      Array output = server.verify({std::ssize(parents)}, parents, input,
                                   {lists.tensor(), reuse, /*force_sparse=*/true});
      server.pool.commit(context(), Lengths{0});
      return output;
    };
    const Array drafts = random_input(4, hidden, 2);
    const Array output = verify({-1, 0, 0, 1}, drafts, false);
    EXPECT_TRUE(close(verify({-1, 0, 0, 1}, drafts, true), output, 0));
    const std::vector path_lists = {listed(0), listed(1), listed(3)};
    verify({-1, 0, 1}, stacked({rows_of(drafts, 0, 2), rows_of(drafts, 3, 1)}), false);
    EXPECT_THAT(path_lists, ElementsAre(listed(0), listed(1), listed(2)));
  });
}

TEST_P(Reuse, ForksSharePagesUntilOneIsWrittenAndAFullPoolChangesNothing) {
  each([](const Model& model) {
    const std::optional<Paging> paging = model.load(context()).info().paging;
    if (!paging || paging->window) return;
    Witness witness(context(), model, {3, 40, 2048, {.page_size = 8}, /*pages=*/4});
    const SequencePool& pool = witness.server.pool;
    witness.forward({20, 0, 0});
    witness.fork(0);
    witness.fork(0);
    EXPECT_EQ(pool.free_pages(), 1);
    const auto before = pool_bytes(context(), pool.cache(), pool.cache_spec());
    EXPECT_THAT([&] { witness.add(); }, fails_with("all of its 3 sequences are in use"));
    EXPECT_THAT([&] { witness.forward({1, 1, 1}); }, fails_with("more than its 4 pages"));
    EXPECT_TRUE(pool_bytes(context(), pool.cache(), pool.cache_spec()) == before);
    EXPECT_THAT(pool.lengths(), ElementsAre(20, 20, 20));
    witness.forward({0, 2, 0});
    EXPECT_EQ(pool.free_pages(), 0);
    witness.release(2);
    witness.forward({4, 1, 0});  // the last holder writes in place
    EXPECT_TRUE(witness.check());
  });
}

TEST_P(Reuse, RollbackGoesAsFarAsTheCacheReaches) {
  each([](const Model& model) {
    Witness witness(context(), model, {2, 120, 2048, {.page_size = 4}});
    const std::optional<Paging> paging = witness.server.layer.info().paging;
    witness.forward({100, 0});
    witness.fork(0);
    if (paging && !paging->window && paging->conv_width == 1) {
      witness.rollback(1, 5);
    } else {
      EXPECT_THAT([&] { witness.rollback(1, 5); }, fails_with("cannot go back from 100 to 5"));
    }
    witness.forward({3, 3});
    EXPECT_TRUE(witness.check());
  });
}

TEST_P(Reuse, ARecordedStepServesLaterForks) {
  each([](const Model& model) {
    const Layer layer = model.load(context());
    const std::int64_t hidden = layer.info().hidden_size;
    Server server(context(), layer, {2, 20, 2048, {.page_size = 8}});
    SequencePool& pool = server.pool;
    const auto next_plan = [&] { return pool.plan(Lengths{1, 1}, /*for_graph=*/true); };
    const Buffer table = context().allocate(DType::kI32, next_plan().table().shape());
    const Buffer x = context().allocate(layer.dtype(), {2, hidden});
    const Buffer y = context().allocate(layer.dtype(), {2, hidden});
    const Buffer workspace = context().allocate(
        DType::kU8, {static_cast<std::int64_t>(pool.workspace_bytes(context(), 2))});
    const auto recording = record(context(), [&] {
      context().use_workspace(workspace.tensor().data(), workspace.tensor().numel());
      pool.run(context(), next_plan(), table.tensor(), x.tensor(), y.tensor());
      context().use_workspace(nullptr, 0);
    });
    Server plain(context(), layer, {2, 20});
    const Array prompt = random_input(5, hidden);
    plain.forward({5, 5}, stacked({prompt, prompt}));
    server.forward({5, 0}, prompt);
    pool.fork(context(), 0);
    for (int step = 0; step < 2; ++step) {
      const SequencePool::Plan plan = next_plan();
      const Array input = random_input(2, hidden, 5 + step);
      context().copy(table.tensor(), plan.table());
      context().copy(x.tensor(), input.tensor());
      recording->replay();
      pool.commit(plan);
      Array output(Dims{2, hidden});
      context().copy(output.tensor(), y.tensor());
      EXPECT_TRUE(close(output, plain.forward({1, 1}, input), error_limit(model.dtype)));
    }
  });
}

TEST_P(Reuse, AWrongCallIsNamedAndChangesNothing) {
  each([](const Model& model) {
    Witness witness(context(), model, {3, 12, 2048, {.draft_tokens = 3}});
    witness.forward({9, 0, 0});
    witness.release(2);
    const auto verifying = [&](const Lengths& lengths, const Lengths& parents) {
      return [&, lengths, parents] { witness.verify(lengths, parents); };
    };
    const auto saving = [&](const std::vector<SavePoint>& saves) {
      return [&, saves] { witness.forward({2, 0, 0}, saves); };
    };
    EXPECT_THAT(verifying({0, 5, 0}, {}), fails_with("cannot verify 5 tokens, only 4"));
    EXPECT_THAT(verifying({4, 0, 0}, {}), fails_with("has 9 tokens and cannot take 4 more"));
    EXPECT_THAT(verifying({2, 0, 0}, {-1}), fails_with("one entry for each of the 2 drafts"));
    EXPECT_THAT(verifying({1, 2, 0}, {-1, -1, 1}), fails_with("parents[2] must be from -1 to 0"));
    EXPECT_THAT(verifying({0, 0, 1}, {}), fails_with("sequence 2 was released"));
    EXPECT_THAT(saving({{0, 3, 1}}), fails_with("after 1 to 2 new tokens of sequence 0, got 3"));
    EXPECT_THAT(saving({{0, 1, 0}}), fails_with("cannot save into sequence 0"));
    EXPECT_THAT(saving({{0, 1, 1}, {0, 2, 1}}), fails_with("cannot save into sequence 1"));
    EXPECT_THAT(saving({{0, 1, 3}}), fails_with("must be from 0 to 2, got 3"));
    EXPECT_THAT([&] { witness.fork(2); }, fails_with("sequence 2 was released"));
    EXPECT_THAT([&] { witness.rollback(0, 10); }, fails_with("from 0 to the 9 tokens"));
    EXPECT_THAT([&] { witness.commit({0, 0, 0}); }, fails_with("there are no drafts"));

    witness.verify({4, 0, 0}, {-1, 0, 0, 2});
    EXPECT_THAT(saving({}), fails_with("commit them first"));
    EXPECT_THAT([&] { witness.fork(0); }, fails_with("commit them first"));
    EXPECT_THAT([&] { witness.commit({5, 0, 0}); }, fails_with("kept[0] must be from 0 to the 4"));
    EXPECT_THAT([&] { witness.commit({1}); }, fails_with("one entry for each"));
    witness.commit({3, 0, 0});
    witness.forward({1, 1, 0});
    EXPECT_TRUE(witness.check());
  });
}

TEST(Drafts, TakeLessMemoryThanOneMoreState) {
  constexpr DeltaSizes kSizes{8, 32, 32, 128, 128, 4};
  constexpr std::int64_t kStateBytes = 2 << 20;
  Context cpu({DeviceKind::kCpu}, {.threads = 1});
  for (const std::string& config : {gdn_config(kSizes), kda_config(kSizes)}) {
    const Layer layer = Layer::load(cpu, seeded_checkpoint(config), 0);
    const auto bytes = [&](const CacheOptions& options) {
      return SequencePool(cpu, layer, {1, 100, 2048, options}).cache_spec().bytes();
    };
    for (const std::int64_t drafts : {8, 15}) {
      EXPECT_LT(bytes({.draft_tokens = drafts - 1, .deferred = true}) - bytes({}), kStateBytes);
    }
  }
}

}  // namespace
}  // namespace attnkit::test
