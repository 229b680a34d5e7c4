// Every kind of layer behind a SequencePool, and a checker of what its sequences give.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "layers/fixtures.hpp"
#include "support/targets.hpp"

namespace attnkit::test {

using Lengths = std::vector<std::int64_t>;

struct Model {
  std::string name;
  std::string config;
  DType dtype;

  Layer load(Context& context) const;
};

/// All five kinds, with and without a window: in fp32 at sizes that are multiples of nothing, and
/// on `cpu` and the GPU in bf16 at those of the tuned kernels.
void for_each_model(const Target& target, const std::function<void(const Model&)>& body);

Context new_context(const Target& target, ContextOptions options);

/// Fills every pool with one byte. All ones are NaN in every type.
void fill_pools(Context& context, const Cache& cache, const CacheSpec& spec, std::uint8_t byte);
std::vector<std::uint8_t> pool_bytes(Context& context, const Cache& cache, const CacheSpec& spec);

/// Calls a pool with arrays on the CPU, and exactly the workspace that it asks for.
class Server {
 public:
  Server(Context& context, const Layer& layer, PoolOptions options);

  Array forward(const Lengths& lengths, const Array& input,
                const std::vector<SavePoint>& saves = {});
  Array verify(const Lengths& lengths, const Lengths& parents, const Array& input,
               const Selection& selection = {});

  Context& context;
  Layer layer;
  SequencePool pool;
};

/// Makes a pool's calls on random tokens, and remembers what each sequence got and gave. `check`
/// holds every history that there has been to that sequence alone, in one call on the reference.
class Witness {
 public:
  Witness(Context& context, const Model& model, const PoolOptions& options);

  void forward(const Lengths& lengths, const std::vector<SavePoint>& saves = {});
  void verify(const Lengths& lengths, const Lengths& parents);
  void commit(const Lengths& kept);
  std::int64_t add() { return server.pool.add(server.context); }
  std::int64_t fork(std::int64_t parent);
  void release(std::int64_t sequence);
  void rollback(std::int64_t sequence, std::int64_t length);

  testing::AssertionResult check();

  Server server;

 private:
  // Tokens form a forest, in which a sequence is the path to its last one.
  struct Token {
    int parent;  // -1 for a first one
    std::vector<double> input, output;
  };

  Array random_rows(const Lengths& lengths);
  int add_token(int parent, const Array& input, const Array& output, std::int64_t row);
  std::vector<int> path_to(int token) const;
  int ancestor(int token, std::int64_t length) const;

  Model model_;
  std::uint64_t seed_ = 0;
  std::vector<Token> tokens_;
  std::vector<int> last_;                 // of each sequence
  std::vector<std::vector<int>> drafts_;  // likewise
};

}  // namespace attnkit::test
