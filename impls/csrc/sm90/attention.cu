// The attention stage on Hopper, at head size 64. The tunable CLUSTER, 1 or 2, fixes how many CTAs share a tile of the
// wgmma kernel.
#include "decode_attention.cuh"
#include "kernel.cuh"
#include "stages.cuh"

using namespace gpt2;
using namespace gpt2::sm90;

GPT2_DEFINE_KERNEL(attention)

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

template <int kCluster, class Keys>
cudaError_t launch_tiles(const typename Keys::Args& args) {
  Attention<AttentionTile<kCluster>, Keys> op;
  GPT2_TRY(op.describe(args));
  const int ctas = std::min(op.ctas(), resident_ctas(sm_count(), kCluster));
  return launch_op<Kernel>(op, ctas, Keys::attention_of(args).call.stream);
}

template <class Keys>
cudaError_t run_on_wgmma(const typename Keys::Args& args) {
#ifdef CLUSTER
  return launch_tiles<CLUSTER, Keys>(args);
#else
  return pairs_are_faster(Keys::attention_of(args)) ? launch_tiles<2, Keys>(args) : launch_tiles<1, Keys>(args);
#endif
}

// The keys are split until the card is full, which keeps enough loads in flight. While it has room for a fifth warp in
// each CTA, that one spares the others the step for the new tokens.
cudaError_t run_decode(const CachedAttentionArgs& args) {
  const AttentionArgs& own = args.attention;
  if (own.head_dim != kHeadDim) return cudaErrorInvalidValue;
  using Wide = DecodeAttention<1, 5, 2>;
  const int64_t room = Wide::kCtasPerSm * sm_count() / (own.batch * own.heads);
  const int splits = std::clamp<int64_t>(std::min(room, ceil_div(own.keys, 4 * kDecodeKeys)), 1, kMaxKvSplits);
  if (own.seq > 1) return launch_decode_attention<Kernel, DecodeAttention<kDecodeQueries, 5, 2>>(args, splits);
  return room ? launch_decode_attention<Kernel, Wide>(args, splits)
              : launch_decode_attention<Kernel, DecodeAttention<1, 4, 3>>(args, splits);
}

}  // namespace

cudaError_t sm90::run_attention(const CachedAttentionArgs& args) {
  constexpr int kMaxGridYz = 65535;
  const AttentionArgs& own = args.attention;
  if (!args.cache.past && !own.start && !own.length && own.keys == own.seq) return run_on_wgmma<AllKeys>(own);
  if (own.seq <= kDecodeQueries && std::max(own.batch, own.heads) <= kMaxGridYz) return run_decode(args);
  return run_on_wgmma<BoundedKeys>(args);
}

extern "C" int attention_takes_bounds() { return 1; }

extern "C" int attention(const AttentionArgs* args) { return run_attention({*args}); }

extern "C" int cached_attention(const CachedAttentionArgs* args) { return run_attention(*args); }
