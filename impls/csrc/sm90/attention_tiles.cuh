// Picks how many CTAs share a tile of Hopper's attention. The tunable CLUSTER, 1 or 2, fixes that.
#pragma once

#include "attention.cuh"

namespace gpt2::sm90 {
namespace {

// A cluster of two halves the longest tile's time, but pays for a split-KV combine on every tile.
[[maybe_unused]] bool pairs_are_faster(const AttentionArgs& args) {
  constexpr float kAloneOverhead = 0.6f, kPairOverhead = 1.8f;  // per tile, in units of one key block's time
  const float own_blocks = ceil_div(args.seq, kKeyBlock);
  const float earlier_blocks = (args.keys - args.seq) / (2.f * kKeyBlock);  // of a cache that is half full
  const float tiles = args.batch * args.heads * own_blocks;
  const float mean_blocks = earlier_blocks + (args.causal ? (own_blocks + 1) / 2 : own_blocks);
  const float sms = sm_count();
  const auto time = [&](float ctas, float overhead) {
    const float rounds = tiles * ctas / sms;
    return std::max(earlier_blocks + own_blocks + overhead,
                    (args.causal && own_blocks > 1 ? rounds : std::ceil(rounds)) * (mean_blocks + overhead)) /
           ctas;
  };
  return time(2, kPairOverhead) < time(1, kAloneOverhead);
}

template <class Kernel, class Keys>
cudaError_t launch_attention(const typename Keys::Args& args) {
#ifdef CLUSTER
  return launch_attention_op<Kernel, Attention<AttentionTile<CLUSTER>, Keys>>(args);
#else
#if GPT2_HEAD_DIM == 64
  if (pairs_are_faster(Keys::attention_of(args)))
    return launch_attention_op<Kernel, Attention<AttentionTile<2>, Keys>>(args);
#endif
  return launch_attention_op<Kernel, Attention<AttentionTile<1>, Keys>>(args);
#endif
}

}  // namespace
}  // namespace gpt2::sm90
