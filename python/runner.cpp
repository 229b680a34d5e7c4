// Python would take longer over a call's views, stream and workspace than a layer takes to decode.
#include "runner.hpp"

#include <nanobind/stl/array.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <cstdint>
#include <numeric>
#include <optional>
#include <vector>

#include "attnkit/attnkit.hpp"
#include "contexts.hpp"
#include "core/context_state.hpp"
#include "gil.hpp"
#include "graph_tables.hpp"
#include "integers.hpp"

namespace attnkit {
namespace {

namespace nb = nanobind;
using Integers = std::vector<std::int64_t>;
using Triples = std::vector<std::array<std::int64_t, 3>>;

// What a call asks of the sequences.
struct Request {
  Integers lengths;
  std::vector<SavePoint> saves;
  std::optional<Integers> parents;  // of drafts; empty for chains
  const Pieces* pieces = nullptr;

  bool is_plain() const { return saves.empty() && !parents && pieces == nullptr; }
};

struct Operands {
  Tensor input, output;
  Selection selection;
};

// An axis with one entry may come with any stride.
Tensor densely(const Tensor& view) {
  return {view.data(), view.dtype(), view.shape(), view.device()};
}

Integers read_parents(nb::handle given, std::int64_t rows) {
  if (given.is_none()) return {};
  Integers parents = python::integer_list("parents", given);
  require(std::ssize(parents) == rows, "parents must have one entry for each of the ", rows,
          " rows, got ", parents.size());
  return parents;
}

class Runner {
 public:
  /// The pool must outlive it.
  Runner(Context& context, SequencePool& pool, const Layer& layer, std::int64_t tokens)
      : pool_(pool),
        layer_(layer),
        sequences_(std::ssize(pool.lengths())),
        tokens_(tokens),
        batch_invariant_(detail::ContextState::of(context).batch_invariant),
        graphs_(context, pool, layer.info().paging.has_value()) {}

  /// Whether the layer reads `x` as it is.
  bool takes(nb::handle x) const {
    try {
      const Tensor view = python::view_array("x", x).tensor;
      return view.rank() == 2 && view.size(1) == layer_.info().hidden_size && is_native(view) &&
             view.data() != nullptr && view.stride(1) == 1 &&
             (view.size(0) == 1 || view.stride(0) >= view.size(1));
    } catch (const Error&) {
      return false;
    }
  }

  /// `x` is one that it takes, or else contiguous rows on the host, of any floating type. `y` is a
  /// new array like it, and `indices` lies beside them. `lengths` may be Pieces.
  void run(nb::handle x, nb::handle y, nb::handle lengths, const Triples& saves, bool drafts,
           nb::handle parents, nb::handle indices, bool reuse, bool force_sparse) {
    const python::Array leading = python::view_array("x", x);
    const std::int64_t rows = leading.tensor.size(0);
    const Tensor lists =
        indices.is_none() ? Tensor() : densely(python::view_array("indices", indices).tensor);
    const Operands given{rows > 1 ? leading.tensor : densely(leading.tensor),
                         densely(python::view_array("y", y).tensor),
                         {lists, reuse, force_sparse}};
    Request request = read_request(lengths, saves, rows);
    if (drafts) request.parents = read_parents(parents, rows);
    // It asks nothing of the cache, which may therefore hold drafts.
    if (rows == 0 && request.is_plain() && request.lengths == Integers(sequences_)) return;
    Context& context = *python::context_on(layer_.device(), batch_invariant_);
    python::follow_stream(context, leading);
    const bool captured = is_capturing(context);
    if (captured) check_capturable(request, given);

    const std::size_t workspace = workspace_bytes(context, request, rows);
    Arena measure;
    measure.take(workspace);
    placed(measure, given);
    const std::shared_ptr<void> memory = python::take_scratch(context, leading, measure.peak());
    Arena arena(memory.get(), measure.peak());
    context.use_workspace(arena.take(workspace), workspace);
    const Operands own = placed(arena, given);

    const python::ReleasedGil released;
    if (captured) {
      graphs_.capture(context, request.lengths, own.input, own.output, own.selection);
    } else if (is_native(given.input)) {
      submit(context, request, own);
    } else {
      submit_copies(context, request, own, given);
    }
  }

  void advance(Context& context, const Integers& lengths) { graphs_.advance(context, lengths); }

 private:
  bool is_native(const Tensor& rows) const {
    return rows.device() == memory_of(layer_.device()) && rows.dtype() == layer_.dtype();
  }

  // The pool checks the rest.
  Request read_request(nb::handle lengths, const Triples& saves, std::int64_t rows) const {
    Request request;
    for (const auto& [sequence, tokens, into] : saves) {
      request.saves.push_back({sequence, tokens, into});
    }
    if (lengths.is_none()) {
      require(sequences_ == 1, "lengths is required for a cache of ", sequences_, " sequences");
      request.lengths = {rows};
    } else if (nb::isinstance<Pieces>(lengths)) {
      request.pieces = nb::cast<const Pieces*>(lengths);
      require(saves.empty(), "a call that is cut into pieces saves no checkpoints");
      const std::int64_t held = std::ssize(request.pieces->rows());
      require(rows == held, "x must have the ", held, " rows of this rank, got ", rows);
    } else {
      request.lengths = python::integer_list("lengths", lengths);
      const std::int64_t sum = std::reduce(request.lengths.begin(), request.lengths.end());
      require(sum == rows, "lengths must add up to the ", rows, " rows of x, got ", sum);
    }
    return request;
  }

  void check_capturable(const Request& request, const Operands& given) const {
    require(request.is_plain(),
            "a call that verifies, saves or takes pieces cannot be captured in a CUDA graph");
    require(is_native(given.input), "x must be on ", layer_.device(),
            " for a CUDA graph to capture the call");
  }

  // It remembers the latest answer, because asking takes longer than a decode step on a GPU.
  std::size_t workspace_bytes(Context& context, const Request& request, std::int64_t rows) {
    if (request.pieces != nullptr) return layer_.workspace_bytes(context, *request.pieces, tokens_);
    if (rows == 0) return 0;
    if (recent_.context != &context || recent_.rows != rows) {
      recent_ = {&context, rows, pool_.workspace_bytes(context, rows)};
    }
    return recent_.bytes;
  }

  // The operands themselves, or room for those whose type or place is not the layer's.
  Operands placed(Arena& arena, const Operands& given) const {
    if (is_native(given.input)) return given;
    const auto like = [&](const Tensor& tensor, DType dtype) {
      return Tensor(arena.take(tensor.numel() * size_of(dtype)), dtype, tensor.shape(),
                    memory_of(layer_.device()));
    };
    Operands own{like(given.input, layer_.dtype()), like(given.output, layer_.dtype()),
                 given.selection};
    Tensor& lists = own.selection.indices;
    if (lists.defined() && lists.device() != own.input.device()) lists = like(lists, DType::kI32);
    return own;
  }

  void submit(Context& context, const Request& request, const Operands& on) {
    if (request.pieces != nullptr) {
      pool_.forward_pieces(context, *request.pieces, on.input, on.output, on.selection);
    } else if (request.parents) {
      pool_.verify(context, request.lengths, *request.parents, on.input, on.output, on.selection);
    } else {
      pool_.forward(context, request.lengths, on.input, on.output, on.selection, request.saves);
    }
  }

  void submit_copies(Context& context, const Request& request, const Operands& own,
                     const Operands& given) {
    const Tensor& lists = given.selection.indices;
    const bool moves_lists = lists.defined() && lists.device() != own.input.device();
    const bool writes_lists =
        layer_.info().sparsity.value_or(Sparsity{}).owns_indexer && !given.selection.reuse;
    context.copy(own.input, given.input);
    if (moves_lists && !writes_lists) context.copy(own.selection.indices, lists);
    submit(context, request, own);
    context.copy(given.output, own.output);
    if (moves_lists && writes_lists) context.copy(lists, own.selection.indices);
  }

  SequencePool& pool_;
  Layer layer_;
  std::int64_t sequences_;
  std::int64_t tokens_;
  bool batch_invariant_;
  python::GraphTables graphs_;
  struct {
    const Context* context = nullptr;
    std::int64_t rows = 0;
    std::size_t bytes = 0;
  } recent_;
};

}  // namespace

void bind_runner(nb::module_& module) {
  nb::class_<Runner>(module, "Runner")
      .def(nb::init<Context&, SequencePool&, const Layer&, std::int64_t>(), nb::keep_alive<1, 3>())
      .def("takes", &Runner::takes)
      .def("run", &Runner::run, nb::arg(), nb::arg(), nb::arg().none(), nb::arg(), nb::arg(),
           nb::arg().none(), nb::arg().none(), nb::arg(), nb::arg())
      .def("advance", &Runner::advance, python::WithoutGil());
}

}  // namespace attnkit
