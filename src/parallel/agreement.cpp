#include "parallel/agreement.hpp"

#include <array>
#include <exception>
#include <sstream>

#include "core/context_state.hpp"
#include "core/fail.hpp"

namespace attnkit::parallel {
namespace {

// A rank's settings, or what went wrong.
struct Report {
  Report() = default;
  Report(bool has_failed, ErrorKind error_kind, const std::string& message)
      : failed(has_failed), kind(error_kind) {
    message.copy(text.data(), text.size() - 1);
  }

  bool failed = false;
  ErrorKind kind = ErrorKind::kDevice;
  std::array<char, 1022> text{};
};

std::optional<Report> first_difference(const char* name, const Report& first, const Report& other,
                                       int rank) {
  std::istringstream expected_lines(first.text.data());
  std::istringstream lines(other.text.data());
  while (expected_lines || lines) {
    std::string expected;
    std::string line;
    std::getline(expected_lines, expected);
    std::getline(lines, line);
    if (line == expected) continue;
    return Report(true, ErrorKind::kInvalidArgument,
                  concat("the ranks' settings differ: ", name, "0 has ", expected, ", but ", name,
                         rank, " has ", line));
  }
  return std::nullopt;
}

// The first failure in the group, which all its ranks then report.
Report consult(Context& context, const char* name, Communicator& group, const Report& own) {
  const std::vector<Report> reports = gather_values(context, group, own);
  if (own.failed) return own;
  for (int rank = 0; rank < group.size(); ++rank) {
    const Report& report = reports[rank];
    if (report.failed) {
      return {true, report.kind, concat(name, rank, " failed: ", report.text.data())};
    }
  }
  for (int rank = 1; rank < group.size(); ++rank) {
    if (auto difference = first_difference(name, reports[0], reports[rank], rank)) {
      return *difference;
    }
  }
  return own;
}

}  // namespace

void abort_all(const Ranks& ranks, const std::string& reason) {
  for (Communicator* group : {ranks.tensor.get(), ranks.prefill.get(), ranks.decode.get()}) {
    if (group != nullptr) group->abort(reason);
  }
}

void abort_call(const Context& context, const Ranks& ranks, const char* reason) {
  if (!detail::ContextState::of(context).validating) abort_all(ranks, reason);
}

void agree(Context& context, const Ranks& ranks, const std::function<std::string()>& work) {
  std::exception_ptr own_failure;
  Report report;
  try {
    report = {false, {}, work()};
  } catch (const std::exception& error) {
    own_failure = std::current_exception();
    const auto* known = dynamic_cast<const Error*>(&error);
    report = {true, known != nullptr ? known->kind() : ErrorKind::kDevice, error.what()};
  }
  const bool one_group = !ranks.tensor + !ranks.prefill + !ranks.decode == 2;
  const std::array groups = {std::pair{"tensor rank ", ranks.tensor.get()},
                             std::pair{"prefill rank ", ranks.prefill.get()},
                             std::pair{"decode rank ", ranks.decode.get()}};
  try {
    for (const auto& [name, group] : groups) {
      if (group != nullptr) report = consult(context, one_group ? "rank " : name, *group, report);
    }
  } catch (const std::exception& error) {
    abort_all(ranks, error.what());
    if (!own_failure) throw;
  }
  if (own_failure) std::rethrow_exception(own_failure);
  if (report.failed) fail(report.kind, report.text.data());
}

void wait_for_all(Context& context, const Ranks& ranks) {
  for (Communicator* group : {ranks.tensor.get(), ranks.prefill.get(), ranks.decode.get()}) {
    if (group != nullptr) group->wait(context);
  }
}

void gather_bytes(Context& context, Communicator& group, const void* own, void* all,
                  std::int64_t bytes) {
  const int ranks = group.size();
  const Buffer memory = context.allocate(DType::kU8, {ranks + 1, bytes});
  const Tensor sent = memory.tensor().select(0, ranks);
  const Tensor received = memory.tensor().slice(0, 0, ranks);
  context.copy(sent, Tensor(const_cast<void*>(own), DType::kU8, {bytes}));
  group.all_gather(context, sent, received);
  group.wait(context);
  context.copy(Tensor(all, DType::kU8, received.shape()), received);
}

}  // namespace attnkit::parallel
