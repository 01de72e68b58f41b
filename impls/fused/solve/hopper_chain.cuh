// The block on Hopper: the fused chain's five kernels behind one that prepares the first product's operands.
//
//   prepare     LayerNorm of x into fp16, and the conversion of qkv's weights
//   qkv         at 1024 tokens leaves 12 of 132 SMs idle, and
//   attention   leaves 36. Extra CTAs, the helpers, convert the other three matrices there
//   proj        adds x in fp32, and also leaves the result in fp16 with its rows' moments
//   norm_fc     has the second LayerNorm folded in
//   mlp_out     adds proj's fp32 result
//
// Where too few SMs are idle, `prepare` converts what the helpers have no time for.
//
// A GEMM normally fetches weights before it waits for the kernel ahead, and here they are being written. So prepare,
// qkv and proj wait first, and only then let the next kernel start. That also means that a helper need not wait, since
// all that came before this call has finished, and that norm_fc and mlp_out find their weights complete.
#pragma once

#include "../../cuda/hopper/gemm_choice.cuh"
#include "../folded_norm.cuh"
#include "convert.cuh"

// The most strips that a helper takes beside qkv and beside attention. With 0 and 0, nothing is hidden.
#ifndef SOLVE_QKV_STRIPS
#define SOLVE_QKV_STRIPS 3
#endif
#ifndef SOLVE_ATTENTION_STRIPS
#define SOLVE_ATTENTION_STRIPS 6
#endif
// Whether `prepare` has qkv's weights brought into L2 while it waits for the kernel before it.
#ifndef SOLVE_PREFETCH
#define SOLVE_PREFETCH 1
#endif

namespace gpt2::entry {

// Residual<float>, which also stores its result as the next product's operand.
struct ResidualAndOperand {
  using Plain = hopper::Residual<float>;
  Plain plain;
  Operand* operand;

  template <class Tile>
  struct Thread : Plain::Thread<Tile> {
    using Base = Plain::Thread<Tile>;
    Operand* const operand;

    __device__ __forceinline__ Thread(const ResidualAndOperand& args, const Packed& layer, hopper::Place<Tile> place)
        : Base(args.plain, layer, place), operand(args.operand) {}

    __device__ __forceinline__ void finish(int line, int group, float (&values)[8]) {
      Base::finish(line, group, values);
      this->place.store(operand, line, group, Octet<Operand>::pack(values));
    }
  };
};

// The tiles that `fused` picks for 1024 tokens. Their loops are persistent, so they serve every length.
using QkvStage = hopper::Gemm<hopper::Together<128, 160, 2>, hopper::Bias<false>>;
using AttentionStage = hopper::Attention<hopper::AttentionTile<1>>;
using ProjStage = hopper::Gemm<hopper::InTurns<64, 96, 2>, ResidualAndOperand>;
using FcStage = hopper::Gemm<hopper::Together<128, 192, 2>, hopper::FoldedNorm<true, hopper::StoredMoments>>;
using OutStage = hopper::Gemm<hopper::InTurns<64, 96, 2>, hopper::Residual<float>>;

constexpr int kPrepareWarps = kWidth / kWarp, kHelperWarps = hopper::kThreads / kWarp;
static_assert(SOLVE_QKV_STRIPS >= 0 && SOLVE_QKV_STRIPS <= kHelperWarps, "SOLVE_QKV_STRIPS must be 0 to 12");
static_assert(SOLVE_ATTENTION_STRIPS >= 0 && SOLVE_ATTENTION_STRIPS <= kHelperWarps,
              "SOLVE_ATTENTION_STRIPS must be 0 to 12");

// The kernels below are empty for every target but sm_90a, and are then never launched.

// A CTA takes one strip, or a row for each warp.
__global__ void __launch_bounds__(kPrepareWarps* kWarp, 1)
    prepare(const __grid_constant__ Conversion conversion, const Norm<Operand> norm) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  __shared__ ColumnTerms terms[1][kPrepareWarps][kGroup];
  // A prefetch is safe even while the weights are being written, since every write goes through L2.
  if (SOLVE_PREFETCH && blockIdx.x < conversion.layers[1].first_strip && hopper::elect_lane()) {
    constexpr int kShare = kWarp * kGroup;
    const float* from = conversion.layers[0].weight + (blockIdx.x * kPrepareWarps + threadIdx.x / kWarp) * kShare;
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "n"(kShare * 4) : "memory");
  }
  await_inputs();
  release_dependents();
  if (blockIdx.x < conversion.ctas) return conversion.run(terms);
  norm.run<kPrepareWarps>(blockIdx.x - conversion.ctas);
#endif
}

template <bool kWaitsFirst, class Stage>
__device__ __forceinline__ void work(const Stage& stage) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  hopper::run_stage<kWaitsFirst>(stage);
#endif
}

// There are helpers only where every tile has a CTA of its own, so the stage's loops deal them none.
template <bool kWaitsFirst, class Stage>
__device__ __forceinline__ void work_or_help(const Stage& stage, const Conversion& conversion) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  if (blockIdx.x < conversion.first_cta) return work<kWaitsFirst>(stage);
  release_dependents();
  conversion.run(reinterpret_cast<ColumnTerms(*)[kHelperWarps][kGroup]>(hopper::dynamic_shared));
#endif
}

__global__ void __launch_bounds__(hopper::kThreads, 1)
    qkv(const __grid_constant__ QkvStage stage, const __grid_constant__ Conversion conversion) {
  work_or_help<true>(stage, conversion);
}

__global__ void __launch_bounds__(hopper::kThreads, 1)
    attention(const __grid_constant__ AttentionStage stage, const __grid_constant__ Conversion conversion) {
  work_or_help<false>(stage, conversion);
}

__global__ void __launch_bounds__(hopper::kThreads, 1) proj(const __grid_constant__ ProjStage stage) {
  work<true>(stage);
}

__global__ void __launch_bounds__(hopper::kThreads, 1) norm_fc(const __grid_constant__ FcStage stage) {
  work<false>(stage);
}

__global__ void __launch_bounds__(hopper::kThreads, 1) mlp_out(const __grid_constant__ OutStage stage) {
  work<false>(stage);
}

template <class Stage>
int seats() {
  return hopper::resident_ctas(sm_count(), Stage::Tile::kCluster);
}

template <class Stage>
int workers(const Stage& stage) {
  return std::min(stage.ctas(), seats<Stage>());
}

template <auto kKernel, class Stage, class... Help>
cudaError_t start(const Stage& stage, const Help&... help) {
  Launch how = {unsigned((workers(stage) + ... + help.ctas)), hopper::kThreads, kStream};
  how.cluster = Stage::Tile::kCluster;
  return launch<kKernel, hopper::StageMemory<Stage>::Shared::kBytes>(how, stage, help...);
}

// The whole conversion, with the packed layers one after another in the scratch memory.
inline Conversion conversion_of(const Solve& call) {
  Conversion all = {};
  char* room = call.scratch;
  Source* next = all.layers;
  for (const Layer& layer : {kQkv, kProj, kFc, kOut}) {
    *next = {call.weights + layer.weight,
             call.weights + layer.bias(),
             nullptr,
             nullptr,
             {room, layer.in, layer.out},
             all.end};
    if (layer.weight == kFc.weight)
      next->gain = call.weights + kNorm2.weight, next->shift = call.weights + kNorm2.bias();
    room += next++->packed.bytes(), all.end += strips_in(layer);
  }
  return all;
}

// Takes from the end of `rest` what the SMs that `stage` leaves idle can convert. qkv's own strips always stay.
template <class Stage>
Conversion hand_to_helpers(Conversion& rest, const Stage& stage, int strips_each) {
  Conversion share = rest;
  const int idle = seats<Stage>() - workers(stage);
  rest.end = share.begin = std::max(rest.end - idle * strips_each, strips_in(kQkv));
  share.first_cta = workers(stage), share.ctas = share.begin < share.end ? idle : 0;
  return share;
}

inline cudaError_t run_on_hopper(const Solve& call) {
  Conversion first = conversion_of(call);
  const auto layer = [&](int index) { return first.layers[index].packed; };
  const int rows = call.rows, parts = ResidualAndOperand::Plain::parts<ProjStage::Tile>(kWidth);
  Operand *narrow = call.narrow<Operand>(), *rounded_stream = narrow + size_t(rows) * kWidth;
  Operand* wide = call.wide<Operand>();
  auto* moments = reinterpret_cast<hopper::Moments*>(wide + size_t(rows) * kInner);

  QkvStage qkv_stage;
  AttentionStage attention_stage;
  GPT2_TRY(qkv_stage.describe({narrow, rows, layer(0)}, {wide}));
  GPT2_TRY(attention_stage.describe(call.attention<AttentionArgs, Operand>()));
  const Conversion beside_qkv = hand_to_helpers(first, qkv_stage, SOLVE_QKV_STRIPS);
  const Conversion beside_attention = hand_to_helpers(first, attention_stage, SOLVE_ATTENTION_STRIPS);
  first.ctas = first.end;
  const Launch how = {unsigned(first.ctas + ceil_div(rows, kPrepareWarps)), kPrepareWarps * kWarp, kStream};
  GPT2_TRY(launch<prepare>(how, first, call.norm<Operand>(kNorm1, call.x)));
  GPT2_TRY(start<qkv>(qkv_stage, beside_qkv));
  GPT2_TRY(start<attention>(attention_stage, beside_attention));

  ProjStage proj_stage;
  GPT2_TRY(proj_stage.describe({narrow, rows, layer(1)}, {{call.output, call.x, moments}, rounded_stream}));
  GPT2_TRY(start<proj>(proj_stage));
  FcStage fc_stage;
  GPT2_TRY(fc_stage.describe({rounded_stream, rows, layer(2)}, {wide, kEps, {moments, parts}}));
  GPT2_TRY(start<norm_fc>(fc_stage));
  OutStage out_stage;
  GPT2_TRY(out_stage.describe({wide, rows, layer(3)}, {call.output, call.output}));
  return start<mlp_out>(out_stage);
}

}  // namespace gpt2::entry
