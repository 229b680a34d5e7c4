#include "ops/static_ops.hpp"

#include "core/elements.hpp"
#include "ops/checker.hpp"
#include "ops/paged_batch.hpp"
#include "ops/rows.hpp"
#include "ops/step_ops.hpp"

namespace attnkit::ops {
namespace {

constexpr std::int64_t kMaxSize = 1 << 30;

// Of [tokens, heads, dim], or of a matrix.
Rows rows_of(const Tensor& tensor) {
  return {tensor.data(), used_stride(tensor, 0), used_stride(tensor, 1), 0, 1, tensor.dtype()};
}

RotateCall rotation_of(const Checker& check, const RotaryHeads& heads) {
  return {.rows = check.count("the number of tokens", heads.q.size(0), 0, kMaxSize),
          .heads = static_cast<int>(heads.q.size(1)),
          .kv_heads = static_cast<int>(heads.k.size(1)),
          .dim = static_cast<int>(heads.q.size(2)),
          .q = rows_of(heads.q),
          .k = rows_of(heads.k),
          .v = rows_of(heads.v),
          .norm = heads.norm,
          .q_norm = static_cast<const float*>(heads.q_norm.data()),
          .k_norm = static_cast<const float*>(heads.k_norm.data()),
          .epsilon = heads.epsilon,
          .input_layout = heads.input_layout,
          .output_layout = heads.output_layout};
}

struct PoolNames {
  const char* keys;
  const char* values;
};

// Keys and values [outer, kv_heads, tokens, dim]. Keys may be transposed.
MaskedAttentionCall::Segment check_pools(const Checker& check, const RotateCall& call,
                                         PoolNames names, const Tensor& keys, const Tensor& values,
                                         Axis outer, Axis tokens) {
  const Axis heads{"kv_heads", call.kv_heads};
  const Axis dim{"head_dim", call.dim};
  check.shape(names.keys, keys, {outer, heads, tokens, dim});
  check.floating(names.keys, keys);
  check.that(keys.stride(3) == 1 || used_stride(keys, 2) <= 1, names.keys,
             " must have stride 1 on one of its last two axes, got strides ", keys.strides());
  check.shape(names.values, values,
              {{outer.name, keys.size(0)}, heads, {tokens.name, keys.size(2)}, dim});
  check.dtype(names.values, values, keys.dtype());
  check.last_axis_contiguous(names.values, values);
  const auto pool_of = [](const Tensor& pool) -> StridedPool {
    return {{pool.data(), used_stride(pool, 0), used_stride(pool, 1), used_stride(pool, 2),
             pool.dtype()},
            pool.stride(3)};
  };
  return {pool_of(keys), pool_of(values), 0,
          check.count(tokens.name, keys.size(2), 0, kMaxSize / 2)};
}

Rows check_matrix(const Checker& check, const char* name, const Tensor& tensor, Axis rows,
                  Axis columns) {
  check.shape(name, tensor, {rows, columns});
  check.floating(name, tensor);
  check.last_axis_contiguous(name, tensor);
  return rows_of(tensor);
}

void check_rows_see(const Checker& check, const MaskedAttentionCall& call, const void* mask) {
  for (int row = 0; row < call.length; ++row) {
    const auto sees = [&](int column) {
      return load_element(mask, call.mask.dtype, call.mask.offset(row, 0) + column) == 0;
    };
    bool any = sees(call.cached.size + row);
    for (int column = 0; column < call.columns() && !any; ++column) any = sees(column);
    check.that(any, "row ", row, " of the mask has no 0, so it sees no column");
  }
}

}  // namespace

void static_attention(Step& step, const RotaryHeads& heads, std::int64_t batch,
                      const StaticLayerIo& io, bool masked_softmax, const Tensor& output) {
  const Checker check(step, "step");
  RotateCall rotation = rotation_of(check, heads);
  rotation.length = static_cast<int>(rotation.rows / batch);
  const Axis sequences{"batch", batch};
  const Axis rows{"rows", rotation.length};
  const Axis width{heads.output_layout == RopeLayout::kHalfSplit ? "head_dim" : "head_dim / 2",
                   rope_width(heads.output_layout, rotation.dim)};
  rotation.cos = check_matrix(check, "cos", io.cos, rows, width);
  rotation.sin = check_matrix(check, "sin", io.sin, rows, width);

  MaskedAttentionCall call{.batch = static_cast<int>(batch),
                           .length = rotation.length,
                           .heads = rotation.heads,
                           .kv_heads = rotation.kv_heads,
                           .dim = rotation.dim,
                           .q = rotation.q,
                           .output = rows_of(output),
                           .scale = heads.scale,
                           .masked_softmax = masked_softmax};
  call.fresh = check_pools(check, rotation, {"new_keys", "new_values"}, io.new_keys, io.new_values,
                           sequences, rows);
  check.writable("new_keys", io.new_keys);
  check.writable("new_values", io.new_values);
  check.that(io.new_keys.data() != io.new_values.data() || !step.has_data,
             "new_keys and new_values must not share memory");
  if (io.keys.defined() || io.values.defined()) {
    call.cached =
        check_pools(check, rotation, {"keys", "values"}, io.keys, io.values, sequences, {"slots"});
    check.dtype("keys", io.keys, io.new_keys.dtype());
  }
  call.fresh.first_column = call.cached.size;
  call.mask = check_matrix(check, "mask", io.mask, rows, {"slots + rows", call.columns()});
  if (check.reads_contents()) check_rows_see(check, call, check.contents(io.mask));

  rotation.keys = call.fresh.keys;
  rotation.values = call.fresh.values;
  step.backend.rotate(step, rotation);
  step.backend.masked_attention(step, call);
}

void rotary_paged_attention(Step& step, const Batch& batch, const RotaryHeads& heads,
                            const Tensor& frequencies, const KvCache& cache,
                            std::optional<std::int64_t> window, const Tensor& output) {
  const Checker check(step, "forward");
  RotateCall call = rotation_of(check, heads);
  const auto pools = check_pools(check, call, {"cache.keys", "cache.values"}, cache.keys,
                                 cache.values, {"pages"}, {"page_size"});
  call.keys = pools.keys;
  call.values = pools.values;
  call.paged = true;
  call.sequences = check_paged_sequences(check, batch, call.rows);
  call.pages = check_page_table(check, kKvTable, batch.kv_pages, call.sequences, cache.keys);
  set_context_bounds(check, batch, call.pages, call.sequences);
  call.has_first_positions = batch.first_positions.defined();
  if (call.has_first_positions) {
    call.first_positions = static_cast<const std::int32_t*>(
        check.list("batch.first_positions", batch.first_positions,
                   {"sequences", call.sequences.count}, DType::kI32));
  }
  call.frequencies = static_cast<const double*>(frequencies.data());
  if (check.reads_contents()) check_stores(check, call.pages, call.sequences);
  if (call.rows > 0) step.backend.rotate(step, call);
  paged_attention(
      step, batch,
      {.q = heads.q, .cache = cache, .scale = heads.scale, .window = window, .output = output});
}

}  // namespace attnkit::ops
