#include "parallel/moves.hpp"

#include <cstring>

#include "core/elements.hpp"
#include "core/parallel_backend.hpp"
#include "ops/step_ops.hpp"

namespace attnkit::parallel {
namespace {

// The tensor's axes before the last become the last of the call's three.
void set_strides(std::int64_t (&strides)[3], const Tensor& tensor) {
  const auto element = static_cast<std::int64_t>(size_of(tensor.dtype()));
  for (int axis = 0; axis < tensor.rank() - 1; ++axis) {
    strides[4 - tensor.rank() + axis] = tensor.size(axis) > 1 ? tensor.stride(axis) * element : 0;
  }
}

CopyCall copy_call(const Tensor& to, const Tensor& from) {
  CopyCall call{.to = static_cast<std::byte*>(to.data()),
                .from = static_cast<const std::byte*>(from.data()),
                .sizes = {1, 1, 1}};
  const int last = to.rank() - 1;
  for (int axis = 0; axis < last; ++axis) call.sizes[3 - last + axis] = to.size(axis);
  call.run_bytes = to.size(last) * static_cast<std::int64_t>(size_of(to.dtype()));
  set_strides(call.to_strides, to);
  set_strides(call.from_strides, from);
  return call;
}

void run(Step& step, const CopyCall& call) {
  if (call.runs() > 0 && call.run_bytes > 0) parallel_backend(step.backend).copy(step, call);
}

}  // namespace

void copy(Step& step, const Tensor& to, const Tensor& from) { run(step, copy_call(to, from)); }

void fill(Step& step, const Tensor& to, double value) {
  CopyCall call = copy_call(to, {});
  call.fills = true;
  if (to.dtype() == DType::kI32) {
    const auto number = static_cast<std::int32_t>(value);
    const std::int32_t pair[2] = {number, number};
    std::memcpy(&call.pattern, pair, sizeof(pair));
  } else {
    for (std::size_t i = 0; i < sizeof(call.pattern) / size_of(to.dtype()); ++i) {
      store_element(&call.pattern, to.dtype(), static_cast<std::int64_t>(i), value);
    }
  }
  run(step, call);
}

void pick(Step& step, const Tensor& to, const Tensor& from, const Tensor& picks) {
  CopyCall call = copy_call(to, from);
  call.picks = ints(picks);
  call.pick_stride = picks.stride(0);
  run(step, call);
}

void pick_rows(Step& step, const Tensor& to, const Tensor& from, const Tensor& picks) {
  const auto matrix = [](const Tensor& it) { return it.rank() == 1 ? repeated(it, 1) : it; };
  pick(step, matrix(to), matrix(from), repeated(picks, 0));
}

Tensor repeated(const Tensor& tensor, int axis, std::int64_t times) {
  Dims shape;
  Dims strides;
  for (int i = 0; i <= tensor.rank(); ++i) {
    const int old = i < axis ? i : i - 1;
    shape.push_back(i == axis ? times : tensor.size(old));
    strides.push_back(i == axis ? 0 : tensor.stride(old));
  }
  return {tensor.data(), tensor.dtype(), shape, strides, tensor.device()};
}

Tensor joined_heads(const Tensor& rows) {
  return {rows.data(),
          rows.dtype(),
          {rows.size(0), rows.size(1) * rows.size(2)},
          {rows.stride(0), 1},
          rows.device()};
}

void run_job(Step& step, std::int64_t count, const Job& job) {
  if (count > 0) parallel_backend(step.backend).run_job(step, count, job);
}

void all_reduce(Step& step, Context& context, Communicator& group, const Tensor& rows) {
  const Arena::Scope scope(step.arena);
  const Tensor room = ops::scratch(step, rows.dtype(), rows.shape());
  const bool in_place = rows.is_contiguous();
  if (!in_place) copy(step, room, rows);
  if (!step.planning) group.all_reduce(context, in_place ? rows : room);
  if (!in_place) copy(step, rows, room);
}

Tensor all_gather(Step& step, Context& context, Communicator& group, const Tensor& own) {
  const Tensor all = ops::scratch(step, own.dtype(), repeated(own, 0, group.size()).shape());
  if (!step.planning) group.all_gather(context, own, all);
  return all;
}

}  // namespace attnkit::parallel
