// The decode megakernel: one new token a row through the whole block, in one launch.
//
// With so little arithmetic, the time is the latency of five dependent stages, and loading the 14 MB of weights must
// not add to it. So every CTA has one share of one stage, loads its weights into registers as soon as it starts, and
// only then waits for the stage before. The card holds about three stages' CTAs, so loading runs two stages ahead, and
// under PDL on into the next block. CTAs are numbered by stage and wait only for lower numbers. That makes progress as
// long as the hardware starts them in order, which CUDA does not promise: docs/internals/kernels.md has the
// assumptions.
#include <algorithm>

#include "../trace.cuh"
#include "attention.cuh"

namespace gpt2::fused::decode {

struct DecodeBlock {
  static constexpr int kBlockStages = 5, kCtasPerSm = 2;
  // `out` adds proj's result as its residual, so it waits on proj's barrier too. fc's barrier says nothing of proj's
  // sentinels, since fc runs its fence before it waits for them.
  static constexpr int kProj = 2, kOut = 4;
  SkinnyGemm<32, 3, Epilogue::kNorm, InputRows> qkv;
  CachedAttention attention;
  SkinnyGemm<16, 3, Epilogue::kResidual, AttentionOutput> proj;  // few CTAs, as each combines every KV split
  SkinnyGemm<32, 3, Epilogue::kNormGelu> fc;
  SkinnyGemm<8, 12, Epilogue::kPendingResidual> out;
  StageBarrier barriers[kBlockStages - 1];  // barrier i follows stage i
  int first_cta[kBlockStages + 1];
  size_t workspace_bytes = 0;

  explicit DecodeBlock(const DecodeArgs& args) {
    const auto allocate = [&](auto element, size_t count) {
      const auto address = reinterpret_cast<uintptr_t>(args.call.workspace) + workspace_bytes;
      workspace_bytes += round_up(count * sizeof(element), sizeof(Counter));
      return reinterpret_cast<decltype(element)*>(address);
    };
    const int rows = args.batch;
    const int width = args.width;
    const int heads = rows * args.heads;
    const int splits = std::clamp(sm_count() / heads, 1, std::min(kMaxSplits, ceil_div(args.capacity, 128)));
    Counter* const counters = allocate(Counter{}, kBlockStages - 1);
    Operand* const qkv_out = allocate(Operand{}, rows * 3 * width);
    Operand* const hidden = allocate(Operand{}, rows * args.inner);
    Storage* const residual = allocate(Storage{}, rows * width);
    const AttentionOutput attention_output = {allocate(Operand{}, rows * width),
                                              allocate(Partial{}, splits > 1 ? heads * splits : 0), splits};
    const PackedLinear first_layer = {args.mlp, width, args.inner};

    qkv = {{args.x}, {args.qkv, width, 3 * width}, qkv_out, nullptr, rows, args.eps};
    attention = {qkv_out,          args.k, args.v,     args.past,     args.start,         args.length,
                 attention_output, rows,   args.heads, args.capacity, args.scale * kLog2e};
    proj = {attention_output, {args.proj, width, width}, residual, args.x, rows};
    fc = {{residual}, first_layer, hidden, nullptr, rows, args.eps};
    out = {{hidden}, first_layer.next_layer(), args.out, residual, rows};

    const int ctas[kBlockStages] = {qkv.ctas(), attention.ctas(), proj.ctas(), fc.ctas(), out.ctas()};
    first_cta[0] = 0;
    for (int i = 0; i < kBlockStages; ++i) {
      first_cta[i + 1] = first_cta[i] + ctas[i];
      if (i) barriers[i - 1] = {counters + i - 1, ctas[i - 1], ctas[i]};
    }
    barriers[kProj].consumers += ctas[kOut];
  }

  // Does this CTA's work if it belongs to `stage`.
  template <int kIndex, class Stage>
  __device__ __forceinline__ bool run_if_mine(const Stage& stage) const {
    if (blockIdx.x >= first_cta[kIndex + 1]) return false;
    const int cta = blockIdx.x - first_cta[kIndex];
    TileTimer timer(threadIdx.x == 0, 0, kIndex);
    // The first stage has no wait in which to mark its outputs, and the last has no reader in this launch.
    constexpr bool kMarksPending = kIndex > 0 && kIndex < kBlockStages - 1;
    const auto wait_for_input = [&] {
      ptx::pdl_wait();
      if (kIndex == 0 && cta == 0) {
        for (const StageBarrier& barrier : barriers) barrier.init();
      }
      if constexpr (kMarksPending) {
        stage.mark_pending(cta);
        barriers[kIndex].release();
      }
      if constexpr (kIndex == kOut) {
        barriers[kIndex - 1].wait(barriers[kProj]);
      } else if constexpr (kIndex > 0) {
        barriers[kIndex - 1].wait();
      }
      timer.start();
    };
    const auto almost_done = [&] {
      if constexpr (kMarksPending) barriers[kIndex].arrive();
    };
    stage.run(portable::shared_as<typename Stage::Memory>(), cta, wait_for_input, almost_done);
    if constexpr (kIndex == 0) {
      barriers[0].release();
      barriers[0].arrive();
    }
    timer.stop(0, cta);
    if constexpr (kIndex > 0) barriers[kIndex - 1].depart();
    if constexpr (kIndex == kOut) barriers[kProj].depart(1);
    return true;
  }
};

__global__ void __launch_bounds__(kCtaThreads, DecodeBlock::kCtasPerSm)
    decode_block(const __grid_constant__ DecodeBlock block) {
  ptx::pdl_launch_dependents();
  if (block.run_if_mine<0>(block.qkv)) return;
  if (block.run_if_mine<1>(block.attention)) return;
  if (block.run_if_mine<2>(block.proj)) return;
  if (block.run_if_mine<3>(block.fc)) return;
  block.run_if_mine<4>(block.out);
}

}  // namespace gpt2::fused::decode

using namespace gpt2::fused::decode;

extern "C" size_t decode_token_workspace_bytes(const DecodeArgs* args) { return DecodeBlock(*args).workspace_bytes; }

extern "C" int decode_token(const DecodeArgs* args) {
  const DecodeBlock block(*args);
  const gpt2::Launch how = {unsigned(block.first_cta[DecodeBlock::kBlockStages]), kCtaThreads, args->call.stream};
  constexpr int kSharedBytes =
      std::max(sizeof(decltype(DecodeBlock::qkv)::Memory), sizeof(decltype(DecodeBlock::out)::Memory));
  return gpt2::launch<decode_block, kSharedBytes>(how, block);
}
