// A few swapped keys move a sparse layer's output far more than any rounding does. So attention is
// judged with the case's lists given, and the selection by its own measures.
#include "cli/check_sparse.hpp"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <iterator>
#include <span>

#include "cli/feed.hpp"
#include "core/elements.hpp"
#include "core/fail.hpp"

namespace attnkit::cli {
namespace {

struct SelectionLimits {
  double least_kept;
  double most_distance;
};

constexpr SelectionLimits kRoundedScores{0.96, 0.3};
constexpr SelectionLimits kExactScores{0.999, 1e-4};

struct Format {
  const char* name;
  CacheOptions options;
  double limit;  // 1.5 times what the rounding costs on random weights
};

struct SelectionErrors {
  bool well_formed = true;
  double kept = 1;
  /// Of a swapped key's true score from the k-th best, over the row's root mean square.
  double distance = 0;
  std::vector<std::int64_t> equal_rows;
};

std::span<const std::int32_t> row_of(const Tensor& lists, std::int64_t row) {
  return {static_cast<const std::int32_t*>(lists.select(0, row).data()),
          static_cast<std::size_t>(lists.size(1))};
}

std::vector<std::int32_t> positions_in(std::span<const std::int32_t> list) {
  std::vector<std::int32_t> positions;
  std::ranges::copy_if(list, std::back_inserter(positions), [](int entry) { return entry >= 0; });
  std::ranges::sort(positions);
  return positions;
}

// As many distinct positions as the row sees, in rising order, and then -1.
bool is_well_formed(std::span<const std::int32_t> list, std::int64_t row) {
  const auto used = list.first(std::min<std::size_t>(list.size(), row + 1));
  return used.front() >= 0 && used.back() <= row &&
         std::ranges::adjacent_find(used, std::greater_equal()) == used.end() &&
         std::ranges::all_of(list.subspan(used.size()), [](int entry) { return entry == -1; });
}

class SparseCase {
 public:
  SparseCase(Context& context, const Layer& layer, const SafetensorsFile& io,
             const std::string& path)
      : context_(context),
        layer_(layer),
        owns_indexer_(layer.info().sparsity->owns_indexer),
        input_(read_input(io, path, layer.info())),
        output_(io.tensor("output")),
        lists_(read_lists(io, path, layer.info(), input_.size(0))) {
    if (!owns_indexer_) return;
    scores_ = io.tensor("index_scores");
    const Dims shape = {input_.size(0), input_.size(0)};
    require(scores_.shape() == shape && is_floating(scores_.dtype()), path,
            ": tensor 'index_scores' must be floating-point of shape ", shape, ", got ",
            scores_.dtype(), " ", scores_.shape());
  }

  bool owns_indexer() const { return owns_indexer_; }

  /// Only with the case's lists.
  bool check_attention(const std::string& name, const Schedule& schedule,
                       const CacheOptions& options, double limit) const {
    const double error = error_with_given_lists(schedule, options);
    return report(name, {scientific(error), "", "", ""}, limit, error <= limit);
  }

  /// With them, and then as the layer runs by itself, which may take its dense path.
  bool check_both(const std::string& name, const Schedule& schedule, const CacheOptions& options,
                  double limit, SelectionLimits limits) const {
    const double given_error = error_with_given_lists(schedule, options);
    const FedSequence own = run(schedule, options, {owns_indexer_ ? Tensor() : lists_.tensor()});
    const SelectionErrors selection = judge(own.lists.tensor());
    const double own_error = error_in_rows(own.output.tensor(), selection.equal_rows);
    const bool passed = given_error <= limit && own_error <= limit && selection.well_formed &&
                        selection.kept >= limits.least_kept &&
                        selection.distance <= limits.most_distance;
    std::vector<std::string> cells = {scientific(given_error), scientific(own_error), "", ""};
    if (owns_indexer_) {
      cells[2] = selection.well_formed
                     ? concat(std::fixed, std::setprecision(1), 100 * selection.kept, "%")
                     : "malformed";
      cells[3] = scientific(selection.distance);
    }
    return report(name, cells, limit, passed);
  }

 private:
  FedSequence run(const Schedule& schedule, CacheOptions options, const Selection& given) const {
    options.page_size = schedule.page_size;
    return feed(context_, layer_, input_, schedule.chunks, options, given);
  }

  double error_with_given_lists(const Schedule& schedule, const CacheOptions& options) const {
    const FedSequence fed = run(schedule, options, {.indices = lists_.tensor(), .reuse = true});
    return relative_error(context_, "output", fed.output.tensor(), output_);
  }

  double error_in_rows(const Tensor& actual, const std::vector<std::int64_t>& rows) const {
    const Buffer both = allocate_on_host(DType::kF64, {2, std::ssize(rows), actual.size(1)});
    for (std::int64_t i = 0; i < std::ssize(rows); ++i) {
      convert(both.tensor().select(0, 0).select(0, i), actual.select(0, rows[i]));
      convert(both.tensor().select(0, 1).select(0, i), output_.select(0, rows[i]));
    }
    return relative_error(context_, "output", both.tensor().select(0, 0),
                          both.tensor().select(0, 1));
  }

  SelectionErrors judge(const Tensor& lists) const {
    SelectionErrors errors;
    std::size_t listed = 0;
    std::size_t swapped_out = 0;
    for (std::int64_t row = 0; row < lists.size(0); ++row) {
      if (owns_indexer_ && !is_well_formed(row_of(lists, row), row)) return {.well_formed = false};
      const std::vector<std::int32_t> expected = positions_in(row_of(lists_.tensor(), row));
      std::vector<std::int32_t> swapped;
      std::ranges::set_symmetric_difference(expected, positions_in(row_of(lists, row)),
                                            std::back_inserter(swapped));
      listed += expected.size();
      swapped_out += std::ranges::count_if(
          swapped, [&](int position) { return std::ranges::binary_search(expected, position); });
      if (swapped.empty()) {
        errors.equal_rows.push_back(row);
      } else if (const double distance = distance_from_cut(row, expected, swapped);
                 std::isnan(distance) || distance > errors.distance) {
        errors.distance = distance;
      }
    }
    errors.kept -= static_cast<double>(swapped_out) / static_cast<double>(listed);
    return errors;
  }

  double distance_from_cut(std::int64_t row, const std::vector<std::int32_t>& expected,
                           const std::vector<std::int32_t>& swapped) const {
    const auto score = [&](std::int64_t position) {
      return load_element(scores_.data(), scores_.dtype(), row * scores_.size(1) + position);
    };
    double squares = 0;
    for (std::int64_t position = 0; position <= row; ++position) {
      squares += score(position) * score(position);
    }
    double cut = INFINITY;
    for (const std::int32_t position : expected) cut = std::min(cut, score(position));
    double farthest = 0;
    for (const std::int32_t position : swapped) {
      farthest = std::max(farthest, std::abs(score(position) - cut));
    }
    return farthest / std::sqrt(squares / static_cast<double>(row + 1));
  }

  bool report(const std::string& name, const std::vector<std::string>& cells, double limit,
              bool passed) const {
    print_row(to_string(context_.device()), to_string(layer_.dtype()), name, cells,
              scientific(limit), passed ? "ok" : "FAILED");
    return passed;
  }

  Context& context_;
  const Layer& layer_;
  bool owns_indexer_;
  Tensor input_;
  Tensor output_;
  Buffer lists_;
  Tensor scores_;
};

bool takes_format(const Layer& layer, const CacheOptions& options) {
  try {
    layer.cache_spec(options);
  } catch (const Error&) {
    return false;
  }
  return true;
}

}  // namespace

std::vector<std::string> sparse_columns() {
  return {"given lists", "own lists", "keys kept", "swap distance"};
}

bool check_sparse(Context& context, const Layer& layer, const SafetensorsFile& io,
                  const std::string& io_path, const std::vector<Schedule>& schedules,
                  double limit) {
  const SparseCase sparse(context, layer, io, io_path);
  bool passed = true;
  for (const Schedule& schedule : schedules) {
    const std::string name = concat(schedule.name, ", page ", schedule.page_size);
    passed = sparse.check_both(name, schedule, {}, limit, kRoundedScores) && passed;
  }
  const Schedule& whole = schedules.front();
  if (sparse.owns_indexer()) {
    const SelectionLimits limits = layer.dtype() == DType::kF32 ? kExactScores : kRoundedScores;
    passed =
        sparse.check_both("unquantised index", whole, {.quantise_index = false}, limit, limits) &&
        passed;
  }
  for (const Format& format :
       {Format{"fp8_ds_mla cache", {.kv_dtype = DType::kU8}, 0.06},
        Format{"fp8 cache", {.kv_dtype = DType::kF8E4M3}, 0.07},
        Format{"fp8 cache and queries", {.kv_dtype = DType::kF8E4M3, .q_scale = 1}, 0.09}}) {
    if (!takes_format(layer, format.options)) continue;
    passed = sparse.check_attention(format.name, whole, format.options, format.limit) && passed;
  }
  return passed;
}

}  // namespace attnkit::cli
