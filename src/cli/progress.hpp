#pragma once

#include <unistd.h>

#include <chrono>
#include <cstdint>
#include <iostream>
#include <string>
#include <utility>

namespace attnkit::cli {

/// Reports on stderr how far long work has come: one line that rewrites itself on a terminal, and
/// a line now and then in a log. Work that takes under a second prints nothing.
class Progress {
 public:
  /// As in "layer 3: 4096 of 80000 tokens".
  Progress(std::string label, std::int64_t total, std::string unit)
      : label_(std::move(label)), unit_(std::move(unit)), total_(total) {}
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() { clear(); }

  void advance(std::int64_t amount = 1) {
    done_ += amount;
    const Clock::time_point now = Clock::now();
    if (now < next_report_ || done_ >= total_) return;
    next_report_ = now + std::chrono::milliseconds(terminal_ ? 200 : 5000);
    clear();
    std::cerr << label_ << ": " << done_ << " of " << total_ << " " << unit_
              << (terminal_ ? "" : "\n");
    on_screen_ = terminal_;
  }

  /// Takes the line off the terminal. Call it before printing anything else.
  void clear() {
    if (std::exchange(on_screen_, false)) std::cerr << "\r\033[K";
  }

 private:
  using Clock = std::chrono::steady_clock;

  std::string label_;
  std::string unit_;
  std::int64_t total_;
  std::int64_t done_ = 0;
  Clock::time_point next_report_ = Clock::now() + std::chrono::seconds(1);
  bool terminal_ = isatty(STDERR_FILENO) != 0;
  bool on_screen_ = false;
};

}  // namespace attnkit::cli
