#include "parallel/ranks.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <thread>

#include "core/fail.hpp"

namespace attnkit::test {
namespace {

std::int64_t sum_of(const Lengths& lengths) { return std::reduce(lengths.begin(), lengths.end()); }

std::int64_t rows_of(const Job& job) {
  std::int64_t rows = 0;
  for (const Call& call : job.calls) rows += sum_of(call.lengths);
  return rows;
}

class Rank {
 public:
  Rank(const Target& target, const Job& job, const Checkpoint& checkpoint, const Ranks& groups)
      : job_(job),
        context_(rank_context(target, job.batch_invariant)),
        layer_(Layer::load(context_, checkpoint, 0,
                           {.dtype = job.dtype, .partial_output = job.partial_output}, groups)),
        top_k_(layer_.info().sparsity.value_or(Sparsity{}).top_k),
        pool_(context_, layer_,
              {.sequences = std::ssize(job.calls.front().lengths),
               .tokens = rows_of(job),
               .cache = job.cache}),
        input_(random_input(rows_of(job), layer_.info().hidden_size)),
        outcome_{Array(input_.tensor().shape(), NAN),
                 std::vector<int>(rows_of(job) * top_k_, kNotHeld)} {}

  Outcome run() {
    std::int64_t first_row = 0;
    for (const Call& call : job_.calls) {
      make_call(call, first_row);
      first_row += sum_of(call.lengths);
    }
    for (const PoolSpec& spec : pool_.cache_spec().pools) {
      for (std::size_t i = 0; spec.name != "ring" && i < pool_.lengths().size(); ++i) {
        outcome_.states[concat(spec.name, " ", i)] =
            Array(pool_.read(context_, spec.name, static_cast<std::int64_t>(i)).tensor());
      }
    }
    return outcome_;
  }

 private:
  std::int64_t bytes_received() const {
    const Ranks& ranks = layer_.ranks();
    std::int64_t bytes = 0;
    for (const auto& group : {ranks.tensor, ranks.prefill, ranks.decode}) {
      if (group) bytes += group->bytes_received();
    }
    return bytes;
  }

  void make_call(const Call& call, std::int64_t first_row) {
    std::optional<Pieces> pieces;
    std::vector<std::int32_t> rows(sum_of(call.lengths));
    std::iota(rows.begin(), rows.end(), 0);
    if (layer_.ranks().prefill && call.kept.empty()) {
      pieces.emplace(context_, layer_, call.lengths, call.cuts);
      rows.assign(pieces->rows().begin(), pieces->rows().end());
    }
    const std::int64_t count = std::ssize(rows);
    Array input(Dims{count, layer_.info().hidden_size});
    std::vector<int> lists(count * top_k_);
    for (std::int64_t i = 0; i < count; ++i) {
      const std::int64_t row = first_row + rows[i];
      std::ranges::copy(input_.rows(row), input.rows(i).begin());
      if (job_.lists.empty()) continue;
      std::copy_n(job_.lists.begin() + row * top_k_, top_k_, lists.begin() + i * top_k_);
    }
    const Array output = forward(call, pieces, input, lists);
    for (std::int64_t i = 0; i < count; ++i) {
      const std::int64_t row = first_row + rows[i];
      std::ranges::copy(output.rows(i), outcome_.output.rows(row).begin());
      std::copy_n(lists.begin() + i * top_k_, top_k_, outcome_.lists.begin() + row * top_k_);
    }
  }

  Array forward(const Call& call, const std::optional<Pieces>& pieces, const Array& input,
                std::vector<int>& lists) {
    const std::int64_t count = input.tensor().size(0);
    const Tensor host_lists(lists.data(), DType::kI32, {count, top_k_});
    const Buffer device_lists = context_.allocate(DType::kI32, host_lists.shape());
    context_.copy(device_lists.tensor(), host_lists);
    const Selection selection =
        top_k_ > 0 ? Selection{device_lists.tensor(), !job_.lists.empty()} : Selection{};
    const std::size_t workspace = pieces ? layer_.workspace_bytes(context_, *pieces, rows_of(job_))
                                         : pool_.workspace_bytes(context_, count);
    const std::int64_t bytes_before = bytes_received();
    Array output = run_on_device(context_, job_.dtype, input, workspace,
                                 [&](const Tensor& x, const Tensor& y) {
                                   if (pieces) {
                                     pool_.forward_pieces(context_, *pieces, x, y, selection);
                                   } else if (call.kept.empty()) {
                                     pool_.forward(context_, call.lengths, x, y, selection);
                                   } else {
                                     pool_.verify(context_, call.lengths, {}, x, y, selection);
                                   }
                                 });
    if (!call.kept.empty()) pool_.commit(context_, call.kept);
    outcome_.bytes_in_last_call = bytes_received() - bytes_before;
    context_.copy(host_lists, device_lists.tensor());
    return output;
  }

  const Job& job_;
  Context context_;
  Layer layer_;
  std::int64_t top_k_;
  SequencePool pool_;
  Array input_;
  Outcome outcome_;
};

}  // namespace

Context rank_context(const Target& target, bool batch_invariant) {
  return Context({target.kind},
                 {.threads = 1, .portable = target.portable, .batch_invariant = batch_invariant});
}

std::vector<Outcome> run_job(const Target& target, const Job& job, const Layout& layout) {
  const Checkpoint checkpoint = seeded_checkpoint(job.config);
  std::vector<Outcome> outcomes(layout.size());
  parallel::run_on_threads(layout, kDefaultTimeout,
                           [&](int rank, Ranks groups, Communicator& /*everyone*/) {
                             groups.interleave = job.interleave;
                             outcomes[rank] = Rank(target, job, checkpoint, groups).run();
                           });
  return outcomes;
}

testing::AssertionResult reproduce(const std::vector<Outcome>& ranks, const Outcome& alone,
                                   const Job& job) {
  constexpr double kRowSlack = 2;  // the limits are for the mean over a whole output
  const std::int64_t rows = rows_of(job);
  const std::int64_t top_k = std::ssize(alone.lists) / rows;
  const double scale = root_mean_square(alone.output.values());
  for (std::int64_t row = 0; row < rows; ++row) {
    const auto list = [&](const Outcome& it) {
      return std::span(it.lists).subspan(row * top_k, top_k);
    };
    int holders = 0;
    for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
      const Outcome& outcome = ranks[rank];
      if (std::isnan(outcome.output.rows(row)[0])) continue;
      ++holders;
      if (job.batch_invariant && !std::ranges::equal(list(outcome), list(alone))) {
        return testing::AssertionFailure() << "rank " << rank << " lists other keys in row " << row;
      }
      const double error = relative_error(outcome.output.rows(row), alone.output.rows(row), scale);
      if (error <= kRowSlack * error_limit(job.dtype)) continue;
      return testing::AssertionFailure()
             << "rank " << rank << " has an error of " << error << " in row " << row;
    }
    if (holders == 0) return testing::AssertionFailure() << "no rank has row " << row;
  }
  return testing::AssertionSuccess();
}

std::vector<std::string> errors_of_threads(int ranks, const std::function<void(int)>& work) {
  std::vector<std::string> errors(ranks);
  std::vector<std::jthread> threads;
  threads.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads.emplace_back([&, rank] {
      try {
        work(rank);
      } catch (const Error& error) {
        errors[rank] = error.what();
      }
    });
  }
  threads.clear();
  return errors;
}

}  // namespace attnkit::test
