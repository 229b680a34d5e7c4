// What must not change a bit of a sequence's output in the batch-invariant mode, on every layer.
#include <array>
#include <future>
#include <numeric>

#include "pool/models.hpp"

namespace attnkit::test {
namespace {

class Invariance : public TargetTest {
 protected:
  static void each(const std::function<void(const Model&)>& body) {
    for_each_model(GetParam(), body);
  }
  static Context invariant_context(int threads) {
    return new_context(GetParam(), {.threads = threads, .batch_invariant = true});
  }
  static bool on_gpu() { return GetParam().kind == DeviceKind::kCuda; }
};
ATTNKIT_ON_EVERY_TARGET(Invariance);

// The output of one sequence, at `place` among others, through a prefill, a decode step, a short
// chunk, a tree of drafts and another decode step.
Array follow(Context& context, const Layer& layer, int prompt, int sequences, int place,
             int most_other) {
  const std::int64_t hidden = layer.info().hidden_size;
  Server server(context, layer,
                {sequences, prompt + 4 * most_other + 20, 2048, {.draft_tokens = 3}});
  std::vector<Array> outputs;
  const auto call = [&](int length, int most, bool drafts) {
    Lengths lengths;
    Lengths parents;
    std::vector<Array> inputs;
    for (int i = 0; i < sequences; ++i) {
      lengths.push_back(i == place ? length : (37 * i + length) % (most + 1));
      inputs.push_back(random_input(lengths[i], hidden, i == place ? outputs.size() : 100 + i));
      for (int t = 0; t < lengths[i]; ++t) parents.push_back((t + 1) / 2 - 1);
    }
    const Array output = drafts ? server.verify(lengths, parents, stacked(inputs))
                                : server.forward(lengths, stacked(inputs));
    outputs.push_back(
        rows_of(output, std::reduce(lengths.begin(), lengths.begin() + place), length));
    if (drafts) server.pool.commit(context, lengths);
  };
  call(prompt, most_other, false);
  call(1, place % 2 == 0 ? 1 : most_other, false);
  call(5, most_other, false);
  call(4, 4, true);
  call(1, 1, false);
  return stacked(outputs);
}

TEST_P(Invariance, NeitherTheBatchNorTheThreadsChangeABit) {
  Context one = invariant_context(1);
  Context seven = invariant_context(7);
  const int most_other = on_gpu() ? 150 : 10;
  each([&](const Model& model) {
    const Layer layer = model.load(one);
    const Array alone = follow(one, layer, 200, 1, 0, 0);
    EXPECT_TRUE(close(follow(seven, layer, 200, 1, 0, 0), alone, 0)) << "on 7 threads";
    for (const int place : {0, 17, 31}) {
      EXPECT_TRUE(
          close(follow(place == 17 ? seven : one, layer, 200, 32, place, most_other), alone, 0))
          << "at place " << place;
    }
  });
}

// Here decode divides the keys, on a GPU in several launches. A sparse layer's lists are full.
TEST_P(Invariance, NorDoesTheBatchAtLongContexts) {
  if (GetParam().kind == DeviceKind::kReference) GTEST_SKIP() << "it divides no keys";
  Context context = invariant_context(2);
  const int prompt = on_gpu() ? 5000 : 1100;
  each([&](const Model& model) {
    const Layer layer = model.load(context);
    if (on_gpu() ? model.dtype == DType::kF32 : model.dtype != DType::kF32) return;
    EXPECT_TRUE(close(follow(context, layer, prompt, on_gpu() ? 140 : 3, on_gpu() ? 131 : 1, 20),
                      follow(context, layer, prompt, 1, 0, 0), 0));
    // The default mode, which other tests hold to the reference, differs only by rounding.
    if (!on_gpu() || layer.info().sparsity) return;
    EXPECT_TRUE(close(follow(context, layer, prompt, 1, 0, 0),
                      follow(Invariance::context(), layer, prompt, 1, 0, 0),
                      error_limit(model.dtype)));
  });
}

TEST_P(Invariance, EveryCutMatchesTheReference) {
  Context context = invariant_context(2);
  each([&](const Model& model) {
    Witness witness(context, model, {3, 200});
    witness.forward({64, 37, 199});
    witness.forward({136, 163, 0});
    witness.forward({0, 0, 1});
    EXPECT_TRUE(witness.check());
  });
}

TEST_P(Invariance, TheDocumentedCutsKeepTheBits) {
  Context context = invariant_context(2);
  const int first = on_gpu() ? 256 : 36;
  const int second = on_gpu() ? 77 : 9;
  each([&](const Model& model) {
    const Layer layer = model.load(context);
    const PoolOptions options{1, first + second, 2048, {.page_size = 128}};
    const Array input = random_input(first + second, layer.info().hidden_size);
    Server cut(context, layer, options);
    EXPECT_TRUE(close(stacked({cut.forward({first}, rows_of(input, 0, first)),
                               cut.forward({second}, rows_of(input, first, second))}),
                      Server(context, layer, options).forward({first + second}, input), 0));
  });
}

TEST_P(Invariance, ThreadsShareALayerEachWithItsOwnContext) {
  constexpr int kThreads = 4;
  std::vector<Context> contexts;
  contexts.reserve(kThreads);
  for (int i = 0; i < kThreads; ++i)
    contexts.push_back(new_context(GetParam(), {.threads = 1 + i % 2}));
  each([&](const Model& model) {
    const Layer layer = model.load(context());
    std::array<std::future<Array>, kThreads> outputs;
    for (int i = 0; i < kThreads; ++i) {
      outputs[i] = std::async(std::launch::async,
                              [&, i] { return follow(contexts[i], layer, 20 + i, 2, 1, 9); });
    }
    for (int i = 0; i < kThreads; ++i) {
      EXPECT_TRUE(close(outputs[i].get(), follow(context(), layer, 20 + i, 2, 1, 9), 0))
          << "thread " << i;
    }
  });
}

}  // namespace
}  // namespace attnkit::test
