// The whole C++ interface.
#pragma once

#include "attnkit/attention.hpp"
#include "attnkit/batch.hpp"
#include "attnkit/cache.hpp"
#include "attnkit/checkpoint.hpp"
#include "attnkit/context.hpp"
#include "attnkit/error.hpp"
#include "attnkit/layer.hpp"
#include "attnkit/lookahead.hpp"
#include "attnkit/ops.hpp"
#include "attnkit/parallel.hpp"
#include "attnkit/rope.hpp"
#include "attnkit/sequence_pool.hpp"
#include "attnkit/sparse_mla.hpp"
#include "attnkit/static_layer.hpp"
#include "attnkit/static_manager.hpp"
#include "attnkit/tensor.hpp"
