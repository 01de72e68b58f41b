// The attention stage on Hopper, at head size 64. The tunable CLUSTER, 1 or 2, fixes how many CTAs share a tile.
#include "kernel.cuh"
#include "stages.cuh"

using namespace gpt2;
using namespace gpt2::sm90;

GPT2_DEFINE_KERNEL(attention)

// A cluster of two halves the longest tile's time, but pays for a split-KV combine on every tile.
[[maybe_unused]] static bool pairs_are_faster(const AttentionArgs& args) {
  constexpr float kAloneOverhead = 0.6f, kPairOverhead = 1.8f;  // per tile, in units of one key block's time
  const float key_blocks = ceil_div(args.seq, kKeyBlock);
  const float tiles = args.batch * args.heads * key_blocks;
  const float mean_blocks = args.causal ? (key_blocks + 1) / 2 : key_blocks;
  const float sms = sm_count();
  const auto time = [&](float ctas, float overhead) {
    const float rounds = tiles * ctas / sms;
    return std::max(key_blocks + overhead,
                    (args.causal && key_blocks > 1 ? rounds : std::ceil(rounds)) * (mean_blocks + overhead)) /
           ctas;
  };
  return time(2, kPairOverhead) < time(1, kAloneOverhead);
}

cudaError_t sm90::run_attention(const AttentionArgs& args) {
#ifdef CLUSTER
  return launch_attention<Kernel, AttentionTile<CLUSTER>>(args);
#else
  return pairs_are_faster(args) ? launch_attention<Kernel, AttentionTile<2>>(args)
                                : launch_attention<Kernel, AttentionTile<1>>(args);
#endif
}

extern "C" int attention(const AttentionArgs* args) { return run_attention(*args); }
