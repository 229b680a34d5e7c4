#include "cuda/ordered/tiles.cuh"
#include "cuda/tile/warpgroup.cuh"

namespace attnkit::cuda::ordered {

void load_hopper() { load_tiles<tile::WarpgroupEngine, Large, Medium, Small>(); }

void launch_hopper(const Step& step, const Gpu& gpu, const Product& product) {
  launch_tiles<tile::WarpgroupEngine, Large, Medium, Small>(step, gpu, product);
}

}  // namespace attnkit::cuda::ordered
