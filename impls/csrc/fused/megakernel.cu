// The megakernel's sets of tiles: two for few rows, one for about a wave of them, and one for many.
#include "megakernel.cuh"

using namespace gpt2;
using namespace gpt2::fused;
using namespace gpt2::sm90;

namespace {

template <class Qkv, class Head, class Proj, class Fc, class Out>
struct TileSet {
  static float cycles(const Dataflow& flow) {
    return CostModel::cycles<Qkv>(flow.qkv_gemm()) + CostModel::cycles<Proj>(flow.proj_gemm()) +
           CostModel::cycles<Fc>(flow.fc_gemm()) + CostModel::cycles<Out>(flow.out_gemm());
  }

  static cudaError_t launch(const Dataflow& flow) { return launch_with<Megakernel<Qkv, Head, Proj, Fc, Out>>(flow); }
};

using Fewest = TileSet<PingPong<64, 64>, AttentionTile<2>, PingPong<64, 64>, PingPong<64, 64>, SplitK<64, 64, 2>>;
using Few = TileSet<PingPong<64, 96>, AttentionTile<2>, PingPong<64, 64>, PingPong<64, 64>, SplitK<64, 64, 2>>;
using Wave = TileSet<Cooperative<128, 160, 2>, AttentionTile<2>, PingPong<64, 96, 2>, Cooperative<128, 192, 2>,
                     PingPong<64, 96, 2>>;
using Many = TileSet<Cooperative<128, 192, 2>, AttentionTile<1>, Cooperative<128, 192, 2>, Cooperative<128, 192, 2>,
                     Cooperative<128, 192, 2>>;

}  // namespace

size_t fused::megakernel_workspace_bytes(const BlockArgs& args) {
  const Dataflow flow = {args, true};
  return flow.bytes() + GridCounters::bytes(flow.rows);
}

cudaError_t fused::launch_megakernel(const BlockArgs& args) {
  const Dataflow flow = {args, true};
  const float cycles[] = {Fewest::cycles(flow), Few::cycles(flow), Wave::cycles(flow), Many::cycles(flow)};
  constexpr std::array launches = {Fewest::launch, Few::launch, Wave::launch, Many::launch};
  return launches[std::min_element(cycles, cycles + launches.size()) - cycles](flow);
}
