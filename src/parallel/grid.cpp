#include "parallel/grid.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "parallel/agreement.hpp"

namespace attnkit::parallel {
namespace {

struct Place {
  int head_share;
  int prefill_rank;
};

using Places = std::vector<Place>;

bool all_equal(const Places& places, int Place::* field) {
  return std::ranges::all_of(places,
                             [&](const Place& it) { return it.*field == places[0].*field; });
}

void place_decode_group(const Places& members, Grid& grid) {
  const Ranks& ranks = grid.ranks;
  const int size = static_cast<int>(members.size());
  int& shares = grid.decode_head_shares;
  while (shares < size && members[shares].head_share != members[0].head_share) ++shares;
  grid.decode_spans_prefill = !all_equal(members, &Place::prefill_rank);
  const bool whole_tensor_groups = shares > 1 && shares < size;
  bool regular =
      size % shares == 0 &&
      (!whole_tensor_groups || (ranks.tensor && ranks.tensor->size() == shares)) &&
      (!grid.decode_spans_prefill || (ranks.prefill && ranks.prefill->size() == size / shares));
  for (int rank = 0; rank < size && regular; ++rank) {
    const int share = whole_tensor_groups ? rank % shares : members[rank % shares].head_share;
    regular = members[rank].head_share == share &&
              (!grid.decode_spans_prefill || members[rank].prefill_rank == rank / shares);
  }
  require(regular,
          "a decode group must be part of a tensor group, or one rank of each of several, ",
          "or all ranks of several in order; if it spans prefill ranks, it must span all in order");
}

}  // namespace

Grid Grid::arrange(Context& context, const Ranks& ranks, int head_share) {
  Grid grid{ranks};
  const Place own{head_share, ranks.prefill ? ranks.prefill->rank() : 0};
  agree(context, ranks, [&] {
    const auto members = [&](const std::shared_ptr<Communicator>& group) {
      return group ? gather_values(context, *group, own) : Places{own};
    };
    const Places row = members(ranks.tensor);
    const Places column = members(ranks.prefill);
    const Places decode = members(ranks.decode);
    require(all_equal(row, &Place::prefill_rank) && all_equal(column, &Place::head_share),
            "the tensor and prefill groups must form a grid: a tensor group's ranks hold the same "
            "tokens, and a prefill group's the same heads");
    place_decode_group(decode, grid);
    return concat(grid.decode_head_shares, " shares of heads in its decode group");
  });
  return grid;
}

Communicator* Grid::head_group() const {
  if (decode_head_shares == ranks.decode->size()) return ranks.decode.get();
  return decode_head_shares > 1 ? ranks.tensor.get() : nullptr;
}

Shard shard_of(const Ranks& ranks) {
  if (!ranks.decode) return {};
  return {ranks.decode->rank(), ranks.decode->size(), static_cast<int>(ranks.interleave)};
}

}  // namespace attnkit::parallel
