// Lookahead decoding: greedy decoding that spends a step's spare rows on guessing and checking
// n-grams. It knows no cache, and works with any model that implements TreeDecoder.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

namespace attnkit {

using Token = std::int64_t;

struct DecodeOptions {
  std::int64_t max_tokens = 1;
  /// Decoding ends after one of these, which is returned.
  std::vector<Token> stop_tokens;
  /// Optional. Gets each token as it comes, and returns whether to go on.
  std::function<bool(Token)> on_token;
};

enum class StopReason : std::uint8_t { kMaxTokens, kStopToken, kCapacity, kCallback };

struct Generation {
  /// Without the token that decoding started from. All but the last have been committed.
  std::vector<Token> tokens;
  StopReason reason = StopReason::kMaxTokens;
  std::int64_t steps = 0;  // calls of the model
};

/// How the rows of a step stand to each other, where they are not one run of tokens.
struct RowLinks {
  /// [rows]: each row's position, counted from the first that is not committed.
  std::vector<std::int64_t> offsets;
  /// [rows * rows]: entry i * rows + j is not 0 if row i sees row j.
  std::vector<std::uint8_t> sees;
};

/// A model of one sequence that can run linked rows and keep some of them.
class TreeDecoder {
 public:
  virtual ~TreeDecoder() = default;

  /// How many more tokens plain decoding could emit.
  virtual std::int64_t room() const = 0;
  /// Runs a token in each row, and commits none.
  virtual void run(std::span<const Token> tokens, const RowLinks& links) = 0;
  /// The greedy choice after a row of the latest run.
  virtual Token best(std::int64_t row) const = 0;
  /// Appends a row of the latest run to the sequence.
  virtual void commit(std::int64_t row) = 0;
};

/// The latest continuations of each token. It takes all its memory at once.
class NgramPool {
 public:
  /// It keeps `branches` continuations of `ngram - 1` tokens for each token below `vocab_size`.
  NgramPool(std::int64_t vocab_size, std::int64_t ngram, std::int64_t branches);

  std::int64_t vocab_size() const { return std::ssize(counts_); }
  std::int64_t ngram() const { return ngram_; }
  std::int64_t branches() const { return branches_; }

  /// Adds every n-gram of `text`. One that is there changes nothing; a full list drops its oldest.
  void add(std::span<const Token> text);
  /// A token's continuations end to end, oldest first. Valid until the next `add`.
  std::span<const Token> continuations(Token token) const;

 private:
  std::int64_t ngram_;
  std::int64_t branches_;
  std::vector<std::int32_t> counts_;
  std::vector<Token> lists_;
};

/// The rows of a step: max(window * (ngram - 1), 1) that guess, then branches * (ngram - 1) that
/// check continuations from the pool.
RowLinks lookahead_links(std::int64_t ngram, std::int64_t window, std::int64_t branches);

/// Continues from `token`, which is not committed yet, with the tokens of greedy decoding. The pool
/// gives the n-gram size and the branches, and learns the window's guesses.
Generation decode_lookahead(TreeDecoder& decoder, Token token, const DecodeOptions& options,
                            NgramPool& pool, std::int64_t window);

}  // namespace attnkit
