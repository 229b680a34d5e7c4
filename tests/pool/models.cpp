#include "pool/models.hpp"

#include <algorithm>
#include <numeric>

#include "core/fail.hpp"

namespace attnkit::test {
namespace {

std::string static_config(int hidden, int heads, int kv_heads, int dim, int window = 0) {
  return concat(R"({"model_type": "qwen3", "num_hidden_layers": 1, "max_window_layers": 0)",
                R"(, "hidden_size": )", hidden, R"(, "num_attention_heads": )", heads,
                R"(, "num_key_value_heads": )", kv_heads, R"(, "head_dim": )", dim,
                R"(, "use_sliding_window": )", window > 0 ? "true" : "false",
                R"(, "sliding_window": )", window, "}");
}

// hidden, heads, low_rank, latent, plain, rotary, value_dim, index_heads, index_dim, top_k
constexpr SparseMlaSizes kOddSparse{37, 3, 11, 13, 7, 6, 5, 5, 12, 9};
// Rounding to bf16 would change which keys are selected, so its lists hold whole contexts.
constexpr SparseMlaSizes kTunedSparse{72, 4, 32, 512, 32, 64, 32, 32, 128, 256};

// The limits are for the mean over a whole output, which single rows scatter around.
constexpr double kRowSlack = 2;

std::vector<Model> models(const Target& target) {
  std::vector<Model> all = {{"gdn", gdn_config(kOddSizes, "qwen3_5"), DType::kF32},
                            {"kda", kda_config(kOddSizes, "glm5_next"), DType::kF32},
                            {"inkling", inkling_config(kOddGlobal), DType::kF32},
                            {"local inkling", inkling_config(kOddLocal), DType::kF32},
                            {"static", static_config(37, 6, 2, 10), DType::kF32},
                            {"local static", static_config(37, 3, 3, 6, 8), DType::kF32},
                            {"sparse mla", sparse_mla_config(kOddSparse), DType::kF32}};
  if (target.kind != DeviceKind::kCuda && target.name != "cpu") return all;
  all.insert(all.end(), {{"gdn", gdn_config({72, 1, 2, 128, 128, 4}), DType::kBF16},
                         {"kda", kda_config({72, 1, 1, 128, 128, 4}), DType::kBF16},
                         {"inkling", inkling_config(kTunedGlobal), DType::kBF16},
                         {"local inkling", inkling_config(kTunedLocal), DType::kBF16},
                         {"static", static_config(72, 4, 2, 64), DType::kBF16},
                         {"sparse mla", sparse_mla_config(kTunedSparse), DType::kBF16}});
  return all;
}

PoolOptions serving_options(PoolOptions options) {
  // A key that is rounded to FP8 the other way would change a selection too.
  options.cache.quantise_index = false;
  options.cache.deferred |= options.cache.draft_tokens > 0;
  return options;
}

Tensor bytes_of(const Tensor& pool) {
  const auto size = static_cast<std::int64_t>(size_of(pool.dtype()));
  return {pool.data(), DType::kU8, {pool.numel() * size}, pool.device()};
}

}  // namespace

Layer Model::load(Context& context) const {
  return Layer::load(context, seeded_checkpoint(config), 0, {dtype});
}

void for_each_model(const Target& target, const std::function<void(const Model&)>& body) {
  for (const Model& model : models(target)) {
    SCOPED_TRACE(concat(model.name, " in ", model.dtype));
    EXPECT_NO_THROW(body(model));
  }
}

Context new_context(const Target& target, ContextOptions options) {
  options.portable = target.portable;
  return Context({target.kind}, options);
}

void fill_pools(Context& context, const Cache& cache, const CacheSpec& spec, std::uint8_t byte) {
  for (const PoolSpec& pool : spec.pools) {
    const Tensor bytes = bytes_of(cache.pool(pool.name));
    std::vector<std::uint8_t> values(bytes.numel(), byte);
    context.copy(bytes, Tensor(values.data(), DType::kU8, bytes.shape()));
  }
}

std::vector<std::uint8_t> pool_bytes(Context& context, const Cache& cache, const CacheSpec& spec) {
  std::vector<std::uint8_t> values(spec.bytes());
  std::uint8_t* next = values.data();
  for (const PoolSpec& pool : spec.pools) {
    const Tensor bytes = bytes_of(cache.pool(pool.name));
    context.copy(Tensor(next, DType::kU8, bytes.shape()), bytes);
    next += bytes.numel();
  }
  return values;
}

Server::Server(Context& context, const Layer& layer, PoolOptions options)
    : context(context), layer(layer), pool(context, layer, serving_options(options)) {}

Array Server::forward(const Lengths& lengths, const Array& input,
                      const std::vector<SavePoint>& saves) {
  return run_on_device(
      context, layer.dtype(), input, pool.workspace_bytes(context, input.tensor().size(0)),
      [&](const Tensor& x, const Tensor& y) { pool.forward(context, lengths, x, y, {}, saves); });
}

Array Server::verify(const Lengths& lengths, const Lengths& parents, const Array& input,
                     const Selection& selection) {
  return run_on_device(context, layer.dtype(), input,
                       pool.workspace_bytes(context, input.tensor().size(0)),
                       [&](const Tensor& x, const Tensor& y) {
                         pool.verify(context, lengths, parents, x, y, selection);
                       });
}

Witness::Witness(Context& context, const Model& model, const PoolOptions& options)
    : server(context, model.load(context), options), model_(model), last_(options.sequences, -1) {
  if (server.layer.info().paging)
    fill_pools(context, server.pool.cache(), server.pool.cache_spec(), 0xFF);
}

Array Witness::random_rows(const Lengths& lengths) {
  return random_input(std::reduce(lengths.begin(), lengths.end()), server.layer.info().hidden_size,
                      ++seed_);
}

int Witness::add_token(int parent, const Array& input, const Array& output, std::int64_t row) {
  const auto copy = [&](const Array& rows) {
    return std::vector(rows.rows(row).begin(), rows.rows(row).end());
  };
  tokens_.push_back({parent, copy(input), copy(output)});
  return static_cast<int>(tokens_.size()) - 1;
}

std::vector<int> Witness::path_to(int token) const {
  std::vector<int> path;
  for (; token >= 0; token = tokens_[token].parent) path.insert(path.begin(), token);
  return path;
}

int Witness::ancestor(int token, std::int64_t length) const {
  return length == 0 ? -1 : path_to(token)[length - 1];
}

void Witness::forward(const Lengths& lengths, const std::vector<SavePoint>& saves) {
  const Lengths before = server.pool.lengths();
  const Array input = random_rows(lengths);
  const Array output = server.forward(lengths, input, saves);
  std::int64_t row = 0;
  for (std::size_t i = 0; i < lengths.size(); ++i) {
    for (int t = 0; t < lengths[i]; ++t) last_[i] = add_token(last_[i], input, output, row++);
  }
  for (const SavePoint& save : saves) {
    last_[save.into] = ancestor(last_[save.sequence], before[save.sequence] + save.tokens);
  }
}

void Witness::verify(const Lengths& lengths, const Lengths& parents) {
  const Array input = random_rows(lengths);
  const Array output = server.verify(lengths, parents, input);
  drafts_.assign(lengths.size(), {});
  std::int64_t row = 0;
  for (std::size_t i = 0; i < lengths.size(); ++i) {
    for (int t = 0; t < lengths[i]; ++t, ++row) {
      const std::int64_t parent = parents.empty() ? t - 1 : parents[row];
      drafts_[i].push_back(
          add_token(parent < 0 ? last_[i] : drafts_[i][parent], input, output, row));
    }
  }
}

void Witness::commit(const Lengths& kept) {
  server.pool.commit(server.context, kept);
  for (std::size_t i = 0; i < kept.size(); ++i) {
    if (kept[i] > 0) last_[i] = drafts_[i][kept[i] - 1];
  }
}

std::int64_t Witness::fork(std::int64_t parent) {
  const std::int64_t child = server.pool.fork(server.context, parent);
  last_[child] = last_[parent];
  return child;
}

void Witness::release(std::int64_t sequence) {
  server.pool.release(server.context, sequence);
  last_[sequence] = -1;
}

void Witness::rollback(std::int64_t sequence, std::int64_t length) {
  server.pool.rollback(server.context, sequence, length);
  last_[sequence] = ancestor(last_[sequence], length);
}

testing::AssertionResult Witness::check() {
  for (std::size_t i = 0; i < last_.size(); ++i) {
    if (server.pool.lengths()[i] != std::ssize(path_to(last_[i]))) {
      return testing::AssertionFailure() << "sequence " << i << " has the wrong length";
    }
  }
  const Layer exact = Model{model_.name, model_.config, DType::kF64}.load(reference_context());
  const std::int64_t hidden = exact.info().hidden_size;
  std::vector<bool> checked(tokens_.size());
  for (int leaf = static_cast<int>(tokens_.size()) - 1; leaf >= 0; --leaf) {
    if (checked[leaf]) continue;
    const std::vector<int> path = path_to(leaf);
    const std::int64_t length = std::ssize(path);
    Array input(Dims{length, hidden});
    for (int t = 0; t < length; ++t)
      std::ranges::copy(tokens_[path[t]].input, input.rows(t).begin());
    const Array expected =
        Server(reference_context(), exact, {.tokens = length}).forward({length}, input);
    // Row by row, as one wrong token would be lost in a long history.
    for (int t = 0; t < length; ++t) {
      checked[path[t]] = true;
      const double error = relative_error(tokens_[path[t]].output, expected.rows(t),
                                          root_mean_square(expected.values()));
      if (error <= kRowSlack * error_limit(model_.dtype)) continue;
      return testing::AssertionFailure()
             << "token " << path[t] << ", at position " << t << ", has an error of " << error;
    }
  }
  return testing::AssertionSuccess();
}

}  // namespace attnkit::test
