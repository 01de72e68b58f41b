// The block on Hopper: the fused chain's five kernels, after one that prepares the first GEMM's operands.
//
//   prepare     LayerNorm of x into fp16, and the conversion of qkv's weights
//   qkv         at 1024 tokens leaves 12 of 132 SMs idle, and
//   attention   leaves 36. Extra CTAs, the helpers, convert the other three matrices there
//   proj        adds x in fp32, and also writes the result in fp16 with its rows' moments
//   norm_fc     has the second LayerNorm folded in
//   mlp_out     adds proj's fp32 result
//
// Where too few SMs are idle, `prepare` converts what the helpers have no time for.
//
// Elsewhere a kernel may trigger the next one's PDL launch at once, and a GEMM loads weights before its PDL wait. Here
// earlier kernels are still writing those weights. So each kernel triggers the next only after its own wait, and a
// kernel that starts knows that all but its predecessor have finished. Then only qkv has to wait before it loads
// weights, as long as attention's helpers leave proj's alone. A helper need not wait at all.
#pragma once

#include "../fused/folded_norm.cuh"
#include "../sm90/attention.cuh"
#include "../sm90/gemm_tiles.cuh"
#include "convert.cuh"

// The most strips that a helper takes beside qkv and beside attention. With 0 and 0, nothing is hidden.
#ifndef SOLVE_QKV_STRIPS
#define SOLVE_QKV_STRIPS 3
#endif
#ifndef SOLVE_ATTENTION_STRIPS
#define SOLVE_ATTENTION_STRIPS 5
#endif
// Whether `prepare` has qkv's weights brought into L2 while it waits for the kernel before it.
#ifndef SOLVE_PREFETCH
#define SOLVE_PREFETCH 1
#endif

namespace gpt2::leetgpu {

template <class Tile>
using ResidualThread = Residual<float>::Thread<Tile>;

// Residual<float>, which also stores its result as the next GEMM's operand.
struct ResidualAndOperand : Residual<float> {
  Operand* operand;

  template <class Tile>
  struct Thread : ResidualThread<Tile> {
    using Base = ResidualThread<Tile>;
    Operand* const operand;

    __device__ __forceinline__ Thread(const ResidualAndOperand& args, const PackedLinear& layer,
                                      Fragment<Tile> fragment)
        : Base(args, layer, fragment), operand(args.operand) {}

    __device__ __forceinline__ void finish(int row, int group, float (&values)[8]) {
      Base::finish(row, group, values);
      this->fragment.store(operand, row, group, Vec8<Operand>::pack(values));
    }
  };
};

// For weights that the previous kernel is writing. The bias must come from elsewhere.
struct FreshWeights : LateTrigger {
  static constexpr int kEarlyKBlocks = 0;
};

// The tiles are picked for 1024 tokens. Their loops are persistent, so they serve every length.
using QkvOp = sm90::Gemm<sm90::Cooperative<128, 160, 2>, Bias<false>>;
using AttentionOp = sm90::Attention<sm90::AttentionTile<1>>;
using ProjOp = sm90::Gemm<sm90::PingPong<64, 96, 2>, ResidualAndOperand>;
using FcOp = sm90::Gemm<sm90::Cooperative<128, 192, 2>, fused::FoldedNorm<true, fused::StoredMoments>>;
using OutOp = sm90::Gemm<sm90::PingPong<64, 96, 2>, Residual<float>>;

// In `prepare`, a warp normalises a row or converts a tile of qkv's weights. At 1024 tokens that makes a CTA for nearly
// every SM.
constexpr int kRowWarps = 8;
constexpr int kConvertWarps = 7;
constexpr int kPrepareThreads = (kRowWarps + kConvertWarps) * kWarp;
constexpr int kQkvTiles = strips_in(kQkv) * kTilesPerStrip;
constexpr int kMaxHelperStrips = 8;
static_assert(kTilesPerStrip * kWarp == kThreads && kTilesPerStrip * kWarp <= kPrepareThreads);
using PrepareMemory = ConversionMemory<1>;
// Over half an SM's shared memory, so that no two CTAs share one SM's bandwidth.
constexpr int kPrepareBytes = std::max<int>(sizeof(PrepareMemory), kSharedLimit / 2 + 1024);
using HelperMemory = ConversionMemory<kMaxHelperStrips>;
static_assert(SOLVE_QKV_STRIPS >= 0 && SOLVE_QKV_STRIPS <= kMaxHelperStrips, "SOLVE_QKV_STRIPS must be 0 to 8");
static_assert(SOLVE_ATTENTION_STRIPS >= 0 && SOLVE_ATTENTION_STRIPS <= kMaxHelperStrips,
              "SOLVE_ATTENTION_STRIPS must be 0 to 8");

// The kernels below are empty for every target but sm_90a, and are then never launched.

// CTAs from `rest.first_cta` on take a strip each of what the helpers have no time for.
__global__ void __launch_bounds__(kPrepareThreads, 1)
    prepare(const __grid_constant__ Conversion rest, const Norm<Operand> norm) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  auto& memory = portable::shared_as<PrepareMemory>();
  const int warp = ptx::warp_index();
  const int tile = blockIdx.x * kConvertWarps + warp - kRowWarps;
  const bool converts = warp >= kRowWarps && tile < kQkvTiles;
  // A prefetch is safe even while the weights are being written, since every write goes through L2.
  if (SOLVE_PREFETCH && converts && ptx::elect_one()) {
    constexpr int kShare = kWarpTileRows * kGroupColumns;
    ptx::prefetch_to_l2(rest.layers[0].weight + tile * kShare, kShare * sizeof(float));
  }
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  if (blockIdx.x >= rest.first_cta) {
    if (warp < kTilesPerStrip) rest.run(memory);
  } else if (warp < kRowWarps) {
    norm.run<kRowWarps>(blockIdx.x);
  } else if (converts) {
    constexpr int kAcross = kQkv.out / kGroupColumns;
    Conversion::run_alone({rest.layers[0], tile / kAcross * kWarpTileRows, tile % kAcross * kGroupColumns},
                          memory.staging[0][warp - kRowWarps]);
  }
#endif
}

template <class Dependency, class Op>
__device__ __forceinline__ void work(const Op& op) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  sm90::run_op<Dependency>(op);
#endif
}

// There are helpers only where every tile has a CTA of its own, so the Op's scheduler gives them no tile.
template <class Dependency, class Op>
__device__ __forceinline__ void work_or_help(const Op& op, const Conversion& conversion) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  if (blockIdx.x < conversion.first_cta) return work<Dependency>(op);
  ptx::pdl_launch_dependents();
  conversion.run(reinterpret_cast<HelperMemory&>(dynamic_shared));
#endif
}

__global__ void __launch_bounds__(kThreads, 1)
    qkv(const __grid_constant__ QkvOp op, const __grid_constant__ Conversion conversion) {
  work_or_help<FreshWeights>(op, conversion);
}

__global__ void __launch_bounds__(kThreads, 1)
    attention(const __grid_constant__ AttentionOp op, const __grid_constant__ Conversion conversion) {
  work_or_help<LateTrigger>(op, conversion);
}

__global__ void __launch_bounds__(kThreads, 1) proj(const __grid_constant__ ProjOp op) { work<LateTrigger>(op); }

__global__ void __launch_bounds__(kThreads, 1) norm_fc(const __grid_constant__ FcOp op) { work<LateTrigger>(op); }

__global__ void __launch_bounds__(kThreads, 1) mlp_out(const __grid_constant__ OutOp op) { work<LateTrigger>(op); }

template <class Op>
int max_workers() {
  return resident_ctas(sm_count(), Op::Tile::kCluster);
}

template <class Op>
int workers(const Op& op) {
  return std::min(op.ctas(), max_workers<Op>());
}

template <auto kKernel, class Op, class... Help>
cudaError_t start(const Solve& call, const Op& op, const Help&... help) {
  Launch how = {unsigned((workers(op) + ... + help.ctas)), kThreads, call.stream};
  how.cluster = Op::Tile::kCluster;
  constexpr int kHelperBytes = sizeof...(Help) * sizeof(HelperMemory);
  return launch<kKernel, std::max(OpMemory<Op>::Shared::kBytes, kHelperBytes)>(how, op, help...);
}

// The whole conversion, with the packed layers one after another in the scratch memory.
inline Conversion conversion_of(const Solve& call) {
  Conversion all = {};
  all.gamma = call.weight(kNorm2);
  all.beta = call.bias(kNorm2);
  char* buffer = call.scratch;
  LayerSource* next = all.layers;
  for (const Layer& layer : {kQkv, kProj, kFc, kOut}) {
    *next = {call.weight(layer), call.bias(layer), layer.weight == kFc.weight, {buffer, layer.in, layer.out}, all.end};
    buffer += next->packed.bytes();
    ++next;
    all.end += strips_in(layer);
  }
  return all;
}

// Takes from the end of `rest` what the SMs that `op` leaves idle can convert. The first `kept` strips stay.
template <class Op>
Conversion hand_to_helpers(Conversion& rest, const Op& op, int strips_each, int kept) {
  Conversion share = rest;
  const int idle = max_workers<Op>() - workers(op);
  share.begin = std::max(rest.end - idle * strips_each, kept);
  rest.end = share.begin;
  share.first_cta = workers(op);
  share.ctas = share.begin < share.end ? idle : 0;
  return share;
}

inline cudaError_t run_on_sm90(const Solve& call) {
  Conversion first = conversion_of(call);
  const auto layer = [&](int index) { return first.layers[index].packed; };
  const int rows = call.rows;
  const int parts = moment_parts<ProjOp::Tile>(kWidth);
  Operand* narrow = call.narrow<Operand>();
  Operand* rounded_residual = narrow + size_t(rows) * kWidth;
  Operand* wide = call.wide<Operand>();
  auto* moments = reinterpret_cast<Moments*>(wide + size_t(rows) * kInner);

  QkvOp qkv_op;
  AttentionOp attention_op;
  GPT2_TRY(qkv_op.describe({narrow, rows, layer(0)}, {wide, call.bias(kQkv)}));
  GPT2_TRY(attention_op.describe(call.attention<AttentionArgs, Operand>()));
  const Conversion beside_attention =
      hand_to_helpers(first, attention_op, SOLVE_ATTENTION_STRIPS, strips_in(kQkv) + strips_in(kProj));
  const Conversion beside_qkv = hand_to_helpers(first, qkv_op, SOLVE_QKV_STRIPS, strips_in(kQkv));
  first.begin = strips_in(kQkv);
  first.ctas = first.end - first.begin;
  first.first_cta = std::max(ceil_div(kQkvTiles, kConvertWarps), ceil_div(rows, kRowWarps));
  const Launch how = {unsigned(first.first_cta + first.ctas), kPrepareThreads, call.stream};
  GPT2_TRY((launch<prepare, kPrepareBytes>(how, first, call.norm<Operand>(kNorm1, call.x))));
  GPT2_TRY(start<qkv>(call, qkv_op, beside_qkv));
  GPT2_TRY(start<attention>(call, attention_op, beside_attention));

  ProjOp proj_op;
  GPT2_TRY(proj_op.describe({narrow, rows, layer(1)}, {{call.output, call.x, moments}, rounded_residual}));
  GPT2_TRY(start<proj>(call, proj_op));
  FcOp fc_op;
  GPT2_TRY(fc_op.describe({rounded_residual, rows, layer(2)}, {wide, kEps, {moments, parts}}));
  GPT2_TRY(start<norm_fc>(call, fc_op));
  OutOp out_op;
  GPT2_TRY(out_op.describe({wide, rows, layer(3)}, {call.output, call.output}));
  return start<mlp_out>(call, out_op);
}

}  // namespace gpt2::leetgpu
