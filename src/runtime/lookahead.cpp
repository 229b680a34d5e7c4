// A step holds a window of `ngram - 1` levels, whose columns are guesses that improve from step to
// step, and branches, which are continuations from the pool. A branch is accepted as far as it
// agrees with the greedy choices, so guesses change only the number of steps.
#include "attnkit/lookahead.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "runtime/emitter.hpp"

namespace attnkit {
namespace {

constexpr std::int64_t kMaxRows = 4096;
constexpr std::int64_t kMaxPoolTokens = std::int64_t{1} << 30;

struct RowPlan {
  std::int64_t levels;  // ngram - 1
  std::int64_t window;
  std::int64_t branches;

  RowPlan(std::int64_t ngram, std::int64_t window, std::int64_t branches)
      : levels(std::max<std::int64_t>(ngram, 1) - 1), window(window), branches(branches) {
    require(ngram >= 2 && ngram <= kMaxRows, "ngram must be from 2 to ", kMaxRows, ", got ", ngram);
    require(window >= 0 && window <= kMaxRows, "window must be from 0 to ", kMaxRows, ", got ",
            window);
    require(branches >= 0 && branches <= kMaxRows, "branches must be from 0 to ", kMaxRows,
            ", got ", branches);
    require(rows() <= kMaxRows, "lookahead takes at most ", kMaxRows,
            " rows, but these sizes need ", rows());
  }

  std::int64_t guess(std::int64_t level, std::int64_t column) const {
    return level * window + column;
  }
  std::int64_t branch(std::int64_t index) const {
    return std::max<std::int64_t>(window * levels, 1) + index * levels;
  }
  std::int64_t rows() const { return branch(branches); }
};

class Lookahead {
 public:
  Lookahead(TreeDecoder& decoder, NgramPool& pool, std::int64_t window, Token first)
      : decoder_(decoder),
        pool_(pool),
        plan_(pool.ngram(), window, pool.branches()),
        links_(lookahead_links(pool.ngram(), window, pool.branches())),
        tokens_(plan_.rows(), first),
        ngram_(pool.ngram()) {}

  void step(Emitter& emitter) {
    std::ranges::copy(pool_.continuations(tokens_[0]), tokens_.begin() + plan_.branch(0));
    decoder_.run(tokens_, links_);
    emitter.count_step();
    Token token = decoder_.best(0);
    const Match match = longest_match(token);
    advance_window();
    decoder_.commit(0);
    emitter.emit(token);
    for (std::int64_t row = match.first_row; row < match.end_row && !emitter.done(); ++row) {
      token = decoder_.best(row);
      decoder_.commit(row);
      emitter.emit(token);
    }
    tokens_[0] = token;
  }

 private:
  struct Match {
    std::int64_t first_row = 0;
    std::int64_t end_row = 0;
  };

  Match longest_match(Token next) const {
    Match longest;
    for (std::int64_t index = 0; index < plan_.branches; ++index) {
      const std::int64_t first = plan_.branch(index);
      std::int64_t end = first;
      for (Token wanted = next; end < first + plan_.levels && tokens_[end] == wanted; ++end) {
        wanted = decoder_.best(end);
      }
      if (end - first > longest.end_row - longest.first_row) longest = {first, end};
    }
    return longest;
  }

  // Each column and its next token make an n-gram, which the pool learns and the column drops the
  // start of.
  void advance_window() {
    for (std::int64_t column = 0; column < plan_.window; ++column) {
      for (std::int64_t level = 0; level < plan_.levels; ++level) {
        ngram_[level] = tokens_[plan_.guess(level, column)];
      }
      ngram_.back() = decoder_.best(plan_.guess(plan_.levels - 1, column));
      pool_.add(ngram_);
      for (std::int64_t level = 0; level < plan_.levels; ++level) {
        tokens_[plan_.guess(level, column)] = ngram_[level + 1];
      }
    }
  }

  TreeDecoder& decoder_;
  NgramPool& pool_;
  RowPlan plan_;
  RowLinks links_;
  std::vector<Token> tokens_;
  std::vector<Token> ngram_;
};

}  // namespace

NgramPool::NgramPool(std::int64_t vocab_size, std::int64_t ngram, std::int64_t branches)
    : ngram_(ngram), branches_(branches) {
  const std::int64_t list = RowPlan(ngram, 0, branches).levels * branches;
  const std::int64_t most = kMaxPoolTokens / std::max<std::int64_t>(list, 1);
  require(vocab_size >= 1 && vocab_size <= most, "vocab_size must be from 1 to ", most,
          " for a pool of these sizes, got ", vocab_size);
  counts_.resize(vocab_size);
  lists_.resize(vocab_size * list);
}

void NgramPool::add(std::span<const Token> text) {
  for (const Token token : text) check_token(token, vocab_size());
  const std::int64_t size = ngram_ - 1;
  for (; branches_ > 0 && std::ssize(text) >= ngram_; text = text.subspan(1)) {
    const std::span continuation = text.subspan(1, size);
    std::int32_t& count = counts_[text[0]];
    Token* const list = &lists_[text[0] * branches_ * size];
    bool known = false;
    for (std::int64_t i = 0; i < count && !known; ++i) {
      known = std::ranges::equal(continuation, std::span(list + i * size, size));
    }
    if (known) continue;
    if (count == branches_) std::shift_left(list, list + count-- * size, size);
    std::ranges::copy(continuation, list + count++ * size);
  }
}

std::span<const Token> NgramPool::continuations(Token token) const {
  check_token(token, vocab_size());
  return std::span(lists_).subspan(token * branches_ * (ngram_ - 1), counts_[token] * (ngram_ - 1));
}

RowLinks lookahead_links(std::int64_t ngram, std::int64_t window, std::int64_t branches) {
  const RowPlan plan(ngram, window, branches);
  const std::int64_t rows = plan.rows();
  RowLinks links{std::vector<std::int64_t>(rows), std::vector<std::uint8_t>(rows * rows)};
  // A row stands one place after its parent, and sees what that one sees.
  const auto follow = [&](std::int64_t row, std::int64_t parent) {
    links.offsets[row] = links.offsets[parent] + 1;
    std::copy_n(&links.sees[parent * rows], rows, &links.sees[row * rows]);
    links.sees[row * rows + row] = 1;
  };
  links.sees[0] = 1;
  for (std::int64_t row = 1; row < window * plan.levels; ++row) {
    follow(row, row < window ? row - 1 : row - window);
  }
  for (std::int64_t row = plan.branch(0); row < rows; ++row) {
    follow(row, (row - plan.branch(0)) % plan.levels == 0 ? 0 : row - 1);
  }
  return links;
}

Generation decode_lookahead(TreeDecoder& decoder, Token token, const DecodeOptions& options,
                            NgramPool& pool, std::int64_t window) {
  check_token(token, pool.vocab_size());
  Lookahead lookahead(decoder, pool, window, token);
  Emitter emitter(options, decoder.room());
  while (!emitter.done()) lookahead.step(emitter);
  return emitter.take();
}

}  // namespace attnkit
