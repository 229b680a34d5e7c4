// A piece needs the convolution's history and the state that the earlier pieces leave. The ranks
// find both at once, and then run the ordinary mixer:
//   1. They exchange the last inputs of their pieces.
//   2. A piece takes a state S to M S + N. The delta rule gives both in one pass, from a state
//      [0 | I] and values [v | 0], since the columns of a state never mix.
//   3. They exchange those maps, and each passes the first state through all of them.
#include "parallel/hand_over.hpp"

#include <algorithm>
#include <array>

#include "core/parallel_backend.hpp"
#include "ops/step_ops.hpp"
#include "parallel/moves.hpp"

namespace attnkit::parallel {
namespace {

HistoryPool pool_of(const Tensor& history) {
  return {history.data(), history.stride(0), history.stride(1), history.stride(2), history.dtype()};
}

class HandOver {
 public:
  HandOver(Step& step, Context& context, Communicator& group, const Batch& split,
           const PieceTable& pieces, const ops::DeltaMixerArgs& args)
      : step_(step),
        context_(context),
        group_(group),
        pieces_(pieces),
        args_(args),
        sequences_(static_cast<int>(pieces.split_sequences)),
        lists_(ops::scratch(step, DType::kI32, {3, sequences_})),
        slots_{ints(lists_.select(0, 0)), ints(lists_.select(0, 1)), ints(lists_.select(0, 2))},
        batch_{.offsets = pieces.offsets,
               .slots = lists_.select(0, 1),
               .max_length = pieces.longest_piece} {
    const Sequences sequences =
        ops::Checker(step, "forward").sequences(split, pieces.split_rows, args.rule.state.size(0));
    run_job(step, sequences_, FindSlots{sequences, ints(pieces.starts), slots_});
  }

  void run() {
    ops::DeltaMixerArgs own = args_;
    const std::array<Tensor, kParts> histories = pass_histories();
    own.q_history = histories[kQ].select(0, 0);
    own.k_history = histories[kK].select(0, 0);
    own.v_history = histories[kV].select(0, 0);
    own.rule.state = pass_states(histories[kK].select(0, 1), histories[kV].select(0, 1));
    own.rule.state_order = StateOrder::kValueKey;
    own.rule.ring = {};
    ops::delta_mixer(step_, batch_, own);
  }

 private:
  enum Part : std::uint8_t { kQ, kK, kV, kParts };

  // Each is [2, sequences, width - 1, channels]: a convolution spoils the copy that it runs on.
  std::array<Tensor, kParts> pass_histories() {
    const ops::DeltaRuleArgs& rule = args_.rule;
    const std::array inputs = {joined_heads(rule.q), joined_heads(rule.k), joined_heads(rule.v)};
    const std::array pools = {args_.q_history, args_.k_history, args_.v_history};
    const std::int64_t past = args_.filter.weight.size(1) - 1;
    const auto channels_of = [&](const Tensor& all, int part) {
      return all.slice(2, part * inputs[kQ].size(1), inputs[part].size(1));
    };
    std::array<Tensor, kParts> entering;
    for (int part = 0; part < kParts; ++part) {
      // The workspace must not depend on the pools' types.
      const Tensor room =
          ops::scratch(step_, DType::kF64, {2, sequences_, past, inputs[part].size(1)});
      entering[part] = Tensor(room.data(), pools[part].dtype(), room.shape(), room.device());
    }
    const Arena::Scope scope(step_.arena);
    const std::int64_t channels = args_.filter.weight.size(0);
    const Tensor own = ops::scratch(step_, rule.q.dtype(), {sequences_, past, channels});
    for (int part = 0; part < kParts; ++part) {
      pick(step_, repeated(channels_of(own, part), 1), inputs[part],
           pieces_.last_rows.slice(1, kMaxConvWidth - past, past));
    }
    const Tensor tails = all_gather(step_, context_, group_, own)
                             .reshape({group_.size() * sequences_, past, channels});
    for (int part = 0; part < kParts; ++part) {
      const std::int64_t width = inputs[part].size(1);
      run_job(step_, sequences_ * width,
              PassHistory{pool_of(channels_of(tails, part)), ints(pieces_.cuts), slots_,
                          pool_of(pools[part]), pool_of(entering[part].select(0, 0)), sequences_,
                          static_cast<int>(width), static_cast<int>(past), group_.rank(),
                          group_.size()});
    }
    return entering;
  }

  // The back end's convolution, unlike the operation, writes heads that lie apart.
  void convolve(const Tensor& input, std::int64_t first_channel, const Tensor& history,
                const Tensor& output) {
    if (input.size(0) == 0) return;
    const auto rows = [](const Tensor& it) {
      return Rows{it.data(), it.stride(0), it.stride(1), 0, 1, it.dtype()};
    };
    const Tensor weight = args_.filter.weight.slice(0, first_channel, history.size(2));
    step_.backend.causal_conv(
        step_, {ops::Checker(step_, "forward").sequences(batch_, input.size(0), sequences_),
                static_cast<int>(input.size(1)),
                static_cast<int>(input.size(2)),
                rows(input),
                rows(output),
                {static_cast<const float*>(weight.data()), nullptr, pool_of(history),
                 static_cast<int>(weight.size(1)), args_.filter.silu}});
  }

  // `maps` is [sequences, heads, value_dim + key_dim, key_dim].
  void find_maps(const Tensor& k_history, const Tensor& v_history, const Tensor& maps) {
    const Arena::Scope scope(step_.arena);
    ops::DeltaRuleArgs rule = args_.rule;
    const std::int64_t key_dim = rule.k.size(2);
    const std::int64_t value_dim = rule.v.size(2);
    const Dims widened = {rule.v.size(0), rule.v.size(1), value_dim + key_dim};
    rule.k = rule.q = ops::scratch(step_, rule.k.dtype(), rule.k.shape());
    rule.v = ops::scratch(step_, rule.v.dtype(), widened);
    rule.output = ops::scratch(step_, rule.v.dtype(), widened);
    rule.state = maps;
    rule.state_order = StateOrder::kValueKey;
    rule.ring = {};
    const std::int64_t keys = k_history.size(2);
    convolve(args_.rule.k, keys, k_history, rule.k);
    convolve(args_.rule.v, 2 * keys, v_history, rule.v.slice(2, 0, value_dim));
    fill(step_, rule.v.slice(2, value_dim, key_dim), 0);
    fill(step_, maps.reshape({maps.numel()}), 0);
    fill(step_,
         {maps.slice(2, value_dim, key_dim).data(),
          maps.dtype(),
          {sequences_ * maps.size(1), key_dim, 1},
          {maps.stride(1), key_dim + 1, 1},
          maps.device()},
         1);
    ops::delta_rule(step_, batch_, rule);
  }

  Tensor pass_states(const Tensor& k_history, const Tensor& v_history) {
    const ops::DeltaRuleArgs& rule = args_.rule;
    const auto heads = static_cast<int>(rule.v.size(1));
    const auto key_dim = static_cast<int>(rule.k.size(2));
    const auto value_dim = static_cast<int>(rule.v.size(2));
    const DType dtype = rule.v.dtype() == DType::kF64 ? DType::kF64 : DType::kF32;
    const Tensor entering = ops::scratch(step_, dtype, {sequences_, heads, value_dim, key_dim});
    const Arena::Scope scope(step_.arena);
    const Tensor own =
        ops::scratch(step_, dtype, {sequences_, heads, value_dim + key_dim, key_dim});
    find_maps(k_history, v_history, own);
    const Tensor maps = all_gather(step_, context_, group_, own);
    if (rule.ring.defined()) {
      ops::fold(step_, {lists_.select(0, 0), rule.state, rule.state_order, rule.ring});
    }
    const Tensor state =
        rule.state_order == StateOrder::kValueKey ? rule.state : rule.state.transpose(2, 3);
    const StatePool pool{state.data(),    state.stride(0), state.stride(1),
                         state.stride(2), state.stride(3), state.dtype()};
    parallel_backend(step_.backend)
        .chain_states(step_, {maps.data(), entering.data(), dtype, slots_, pool, sequences_, heads,
                              key_dim, value_dim, group_.rank(), group_.size()});
    return entering;
  }

  Step& step_;
  Context& context_;
  Communicator& group_;
  const PieceTable& pieces_;
  const ops::DeltaMixerArgs& args_;
  int sequences_;
  Tensor lists_;
  SplitSlots slots_;
  Batch batch_;  // this rank's pieces, on pools in the workspace
};

}  // namespace

void check_delta_batch(const Step& step, const Batch& batch, const PieceTable& pieces,
                       const ops::DeltaMixerArgs& args) {
  const std::int64_t columns = args.rule.k.size(2) + args.rule.v.size(2);
  if (columns > kMaxHeadDim) {
    fail(ErrorKind::kUnsupported, "forward: key_dim + value_dim must be at most ", kMaxHeadDim,
         " to cut sequences into pieces, got ", columns);
  }
  if (batch.checkpoint_lengths.defined()) {
    fail(ErrorKind::kUnsupported, "forward: a call that is cut into pieces saves no checkpoints");
  }
  const ops::Checker check(step, "forward");
  const Sequences sequences = check.sequences(batch, pieces.tokens(), args.rule.state.size(0));
  const auto whole_rows = std::span(pieces.rows).first(pieces.whole_rows);
  for (int i = 0; check.reads_contents() && i < sequences.count; ++i) {
    const Sequence sequence = sequences.at(i);
    check.that(!sequence.speculative || sequence.length == 0 || sequence.slot < 0 ||
                   std::ranges::binary_search(whole_rows, sequence.begin),
               "sequence ", i, " is speculative, so the pieces must keep it whole");
  }
}

void mix_pieces(Step& step, Context& context, Communicator& group, const Batch& split,
                const PieceTable& pieces, const ops::DeltaMixerArgs& args) {
  const Arena::Scope scope(step.arena);
  HandOver(step, context, group, split, pieces, args).run();
}

}  // namespace attnkit::parallel
