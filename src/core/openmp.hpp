#pragma once

namespace attnkit {

/// How many threads a back end runs when asked for `requested`; 0 asks for OpenMP's default.
/// It also makes OpenMP usable in the children of a fork.
int prepare_threads(int requested);

}  // namespace attnkit
