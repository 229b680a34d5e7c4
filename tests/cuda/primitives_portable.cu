#include "cuda/primitives_product.cuh"

namespace attnkit::cuda::testing {

void multiply_with_warps(const ProductArgs& args) { launch_product<tile::WarpEngine>(args); }

}  // namespace attnkit::cuda::testing
