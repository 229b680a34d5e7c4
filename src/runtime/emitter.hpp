#pragma once

#include <algorithm>
#include <utility>

#include "attnkit/lookahead.hpp"
#include "core/fail.hpp"

namespace attnkit {

inline void check_token(Token token, std::int64_t vocab_size) {
  require(token >= 0 && token < vocab_size, "a token must be from 0 to ", vocab_size - 1, ", got ",
          token);
}

/// Collects generated tokens and decides when to stop, alike for every way of decoding.
class Emitter {
 public:
  /// `room` is how many tokens the model can still emit.
  Emitter(const DecodeOptions& options, std::int64_t room) : options_(options), room_(room) {
    constexpr std::int64_t kMostReserved = 1 << 20;
    require(options.max_tokens >= 0, "max_tokens must not be negative, got ", options.max_tokens);
    require(room > 0 || options.max_tokens == 0, "cache full: there is no room for another token");
    done_ = options.max_tokens == 0;
    result_.tokens.reserve(std::min({options.max_tokens, room, kMostReserved}));
  }

  bool done() const { return done_; }
  void count_step() { ++result_.steps; }

  void emit(Token token) {
    result_.tokens.push_back(token);
    const bool wanted = !options_.on_token || options_.on_token(token);
    const std::int64_t count = std::ssize(result_.tokens);
    if (std::ranges::count(options_.stop_tokens, token) > 0) {
      stop(StopReason::kStopToken);
    } else if (!wanted) {
      stop(StopReason::kCallback);
    } else if (count == options_.max_tokens) {
      stop(StopReason::kMaxTokens);
    } else if (count == room_) {
      stop(StopReason::kCapacity);
    }
  }

  Generation take() { return std::move(result_); }

 private:
  void stop(StopReason reason) {
    done_ = true;
    result_.reason = reason;
  }

  const DecodeOptions& options_;
  std::int64_t room_;
  Generation result_;
  bool done_;
};

}  // namespace attnkit
