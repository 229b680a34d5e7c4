// Prefill context parallelism for KDA and GDN.
#pragma once

#include "attnkit/ops.hpp"
#include "parallel/pieces.hpp"

namespace attnkit::parallel {

/// What a checked batch must also keep to when its sequences are cut.
void check_delta_batch(const Step& step, const Batch& batch, const PieceTable& pieces,
                       const ops::DeltaMixerArgs& args);

/// ops::delta_mixer on this rank's pieces, which `args` has the rows of. Every rank's pools end up
/// as after the whole of `split`.
void mix_pieces(Step& step, Context& context, Communicator& group, const Batch& split,
                const PieceTable& pieces, const ops::DeltaMixerArgs& args);

}  // namespace attnkit::parallel
