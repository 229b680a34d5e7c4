// The operations of threads and of NCCL. MPI and torch.distributed need processes, which the
// Python tests start.
#include <dlfcn.h>

#include "parallel/ranks.hpp"
#include "support/errors.hpp"

namespace attnkit::test {
namespace {

using testing::Each;
using testing::HasSubstr;

constexpr std::int64_t kCount = 11;  // which no number of ranks here divides

Array counting(const Dims& shape, double first) {
  Array values(shape);
  for (double& value : values.values()) value = first++;
  return values;
}

Buffer on_device(Context& context, const Array& values, DType dtype) {
  Buffer buffer = context.allocate(dtype, values.tensor().shape());
  context.copy(buffer.tensor(), values.tensor());
  return buffer;
}

std::vector<double> values_of(Context& context, const Buffer& buffer) {
  const Array values(buffer.tensor().shape());
  context.copy(values.tensor(), buffer.tensor());
  return {values.values().begin(), values.values().end()};
}

void expect_operations(Context& context, Communicator& group, DType dtype) {
  const int rank = group.rank();
  const int size = group.size();
  const Buffer own = on_device(context, counting({kCount}, rank * kCount), dtype);
  const Buffer all = context.allocate(dtype, {size, kCount});
  const Buffer dealt = context.allocate(dtype, {size, kCount});
  group.all_gather(context, own.tensor(), all.tensor());
  const Buffer sent = on_device(context, counting({size, kCount}, 50 * rank), dtype);
  group.all_to_all(context, sent.tensor(), dealt.tensor());
  group.all_reduce(context, own.tensor());
  group.wait(context);
  std::vector<double> gathered;
  std::vector<double> exchanged;
  std::vector<double> sums(kCount);
  for (std::int64_t from = 0; from < size; ++from) {
    for (std::int64_t i = 0; i < kCount; ++i) {
      sums[i] += gathered.emplace_back(from * kCount + i);
      exchanged.emplace_back(50 * from + rank * kCount + i);
    }
  }
  EXPECT_EQ(values_of(context, all), gathered);
  EXPECT_EQ(values_of(context, dealt), exchanged);
  EXPECT_EQ(values_of(context, own), sums);
}

class ThreadGroups : public TargetTest {};
ATTNKIT_ON_EVERY_TARGET(ThreadGroups);

TEST_P(ThreadGroups, AddGatherAndExchange) {
  for (const int ranks : {1, 2, 3, 4}) {
    const auto group = thread_communicators(ranks);
    const auto work = [&](int rank) {
      Context own = rank_context(GetParam());
      for (const DType dtype : {DType::kBF16, DType::kF16, DType::kF32}) {
        expect_operations(own, *group[rank], dtype);
      }
    };
    EXPECT_THAT(errors_of_threads(ranks, work), Each(""));
  }
}

TEST(Communicators, NameABadArgumentAndThenStayFailed) {
  Context& context = reference_context();
  const Array values({2, 3});
  const auto group = thread_communicators(1).front();
  EXPECT_THAT([&] { group->all_gather(context, values.tensor(), values.tensor()); },
              fails_with("all_gather: all must be f64 [1, 2, 3]"));
  EXPECT_THAT([&] { group->all_reduce(context, values.tensor()); },
              fails_with("the group of ranks has failed: all_gather"));
  EXPECT_THAT(
      [&] { thread_communicators(1)[0]->all_reduce(context, values.tensor().transpose(0, 1)); },
      fails_with("must be contiguous"));
  EXPECT_THAT([] { thread_communicators(0); }, fails_with("number of ranks must be from 1"));
  EXPECT_THAT([] { thread_communicators(2, Timeout(0)); }, fails_with("timeout must be positive"));
  EXPECT_THAT([&] { nccl_communicator(context, *thread_communicators(1)[0]); },
              fails_with("NCCL needs a context on a CUDA device"));
}

TEST(Communicators, ARankThatLeavesEndsTheOthersWait) {
  auto group = thread_communicators(3);
  const auto errors = errors_of_threads(3, [&](int rank) {
    Context context = rank_context({"cpu"});
    if (rank == 1) return group[rank].reset();
    group[rank]->all_reduce(context, Array({kCount}).tensor());
  });
  EXPECT_THAT(errors[0], HasSubstr("rank 1 failed: it has left the group"));
  EXPECT_THAT(errors[2], HasSubstr("rank 1 failed: it has left the group"));
}

// NCCL takes one rank for each GPU.
class Nccl : public TargetTest {};
INSTANTIATE_TEST_SUITE_P(, Nccl, testing::Values(Target{"cuda", DeviceKind::kCuda}),
                         testing::PrintToStringParamName());

TEST_P(Nccl, RunsItsOperationsAndALayerInAGraph) {
  const auto group = nccl_communicator(context(), *thread_communicators(1)[0]);
  expect_operations(context(), *group, DType::kBF16);
  const Example example(gdn_config(kTunedSizes), {6});
  LoadedLayer engine(
      context(), Layer::load(context(), example.checkpoint, 0, {DType::kBF16}, {.tensor = group}),
      {});
  const Batch batch = engine.upload(Schedule{{6}, {0}, {0}});
  const Tensor x = engine.upload(example.input(0, 0, 6), DType::kBF16);
  const Tensor y = engine.upload(Array(x.shape()), DType::kBF16);
  context().reserve_workspace(engine.layer.workspace_bytes(context(), 6, 1));
  record(context(), [&] { engine.layer.forward(context(), batch, x, engine.cache, y); })->replay();
  EXPECT_TRUE(close(engine.download(y), example.output(0, 0, 6), error_limit(DType::kBF16)));
  group->abort("enough");
  EXPECT_THAT([&] { group->all_reduce(context(), y); }, fails_with("has failed: enough"));
}

TEST_P(Nccl, AdoptsTheCallersCommunicator) {
  void* library = dlopen("libnccl.so.2", RTLD_NOW);
  ASSERT_NE(library, nullptr) << dlerror();
  const auto start =
      reinterpret_cast<int (*)(void**, int, const int*)>(dlsym(library, "ncclCommInitAll"));
  const auto destroy = reinterpret_cast<int (*)(void*)>(dlsym(library, "ncclCommDestroy"));
  void* comm = nullptr;
  ASSERT_EQ(start(&comm, 1, nullptr), 0);
  expect_operations(context(), *adopt_nccl(context(), comm), DType::kF32);
  EXPECT_EQ(destroy(comm), 0);
}

TEST_P(Nccl, RefusesTwoRanksOnOneGpuOnBoth) {
  const auto peers = thread_communicators(2);
  const auto join = [&](int rank) {
    Context own = rank_context(GetParam());
    nccl_communicator(own, *peers[rank]);
  };
  EXPECT_THAT(errors_of_threads(2, join), Each(HasSubstr("NCCL failed to start")));
}

}  // namespace
}  // namespace attnkit::test
