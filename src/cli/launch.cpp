#include "cli/launch.hpp"

#include <omp.h>

#include <algorithm>
#include <cstdlib>
#include <initializer_list>
#include <iostream>
#include <utility>

#include "core/fail.hpp"
#include "parallel/agreement.hpp"

namespace attnkit::cli {
namespace {

using Work = std::function<void(const Member&)>;

// Open MPI's name comes first, and then that of MPICH and its relatives.
int launcher_says(std::initializer_list<const char*> names, int fallback) {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value != nullptr) return static_cast<int>(std::strtol(value, nullptr, 10));
  }
  return fallback;
}

// A rank's place among those that share its machine.
struct Seat {
  int index;
  int count;
};

int count_gpus() {
  return static_cast<int>(std::ranges::count_if(list_devices(), [](const DeviceInfo& info) {
    return info.available && info.device.kind == DeviceKind::kCuda;
  }));
}

Ranks as_group(Communicator& everyone) { return {.tensor = {std::shared_ptr<void>(), &everyone}}; }

// Returns false, on every rank, if one cannot load NCCL.
bool move_to_nccl(Member& member) {
  Ranks moved = member.ranks;
  try {
    parallel::agree(member.context, member.everyone, [&] {
      for (auto* group : {&moved.tensor, &moved.prefill, &moved.decode}) {
        if (*group) *group = nccl_communicator(member.context, **group);
      }
      return std::string();
    });
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kUnsupported) throw;
    if (member.leads()) std::cerr << "attnkit: note: " << error.what() << "\n";
    return false;
  }
  member.ranks = std::move(moved);
  return true;
}

// The ranks of a machine take its GPUs in turn, and share out its CPU threads.
void run_member(const Compute& compute, Seat seat, const Ranks& ranks, Communicator& everyone,
                const char* link, const Work& work) {
  Device device = compute.device ? *compute.device : best_device();
  const int gpus = device.kind == DeviceKind::kCuda ? count_gpus() : 0;
  if (device.index < gpus) device.index = (device.index + seat.index) % gpus;
  const int threads =
      compute.threads > 0 ? compute.threads : std::max(omp_get_max_threads() / seat.count, 1);
  Context context(device, {.threads = threads});
  Member member{context, ranks, as_group(everyone)};
  const std::vector<int> spare = parallel::gather_values(context, everyone, gpus - seat.count);
  const bool on_nccl = std::ranges::min(spare) >= 0 && move_to_nccl(member);
  member.description = concat(everyone.size(), " ranks as ", link, on_nccl ? " over NCCL" : "");
  parallel::abort_on_failure(context, member.ranks, [&] { work(member); });
}

void run_process(const parallel::Layout& layout, const Compute& compute, const Work& work) {
  const std::shared_ptr<Communicator> everyone = mpi_communicator();
  Context host({DeviceKind::kReference});
  parallel::abort_on_failure(host, as_group(*everyone), [&] {
    const std::string flags =
        concat("--tp ", layout.tensor, " --pcp ", layout.prefill, " --dcp ", layout.decode);
    parallel::agree(host, as_group(*everyone), [&] { return std::string(flags); });
    require(everyone->size() == layout.size(), flags, " takes ", layout.size(), " ranks, but ",
            everyone->size(), " processes were started");
    const Ranks ranks = layout.groups_of(everyone->rank(), [](int /*kind*/, int number) {
      return mpi_communicator({.group = number});
    });
    const Seat seat{
        std::max(launcher_says({"OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID"}, 0), 0),
        std::max(launcher_says({"OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"}, 1), 1)};
    run_member(compute, seat, ranks, *everyone, "MPI processes", work);
  });
}

}  // namespace

void launch(const parallel::Layout& layout, const Compute& compute, const Work& work) {
  if (layout.size() == 1) {
    Context context(compute.device ? *compute.device : best_device(), {.threads = compute.threads});
    work({context});
  } else if (launcher_says({"OMPI_COMM_WORLD_SIZE", "PMI_SIZE"}, 1) > 1) {
    run_process(layout, compute, work);
  } else {
    parallel::run_on_threads(
        layout, kDefaultTimeout, [&](int rank, const Ranks& ranks, Communicator& everyone) {
          run_member(compute, {rank, layout.size()}, ranks, everyone, "threads", work);
        });
  }
}

}  // namespace attnkit::cli
