// The warp-specialised CTA of every wgmma kernel: one producer warpgroup, in which a single thread issues TMA loads,
// and two consumer warpgroups, which issue wgmma.
#pragma once

#include "../ptx/warp.cuh"

namespace gpt2::sm90 {

constexpr int kConsumers = 2;
constexpr int kThreads = (1 + kConsumers) * kWarpgroup;
constexpr int kProducerRegisters = 40, kConsumerRegisters = 232;  // per thread

// What the Ops with such a CTA have in common.
struct WarpSpecialised {
  static constexpr int kCtaThreads = kThreads, kCtasPerSm = 1;
  static constexpr int kSpareThreads = kWarpgroup - kWarp;

  // Run by the producer warpgroup's other warps, whose threads count from 0.
  __device__ __forceinline__ void assist(int) const {}
};

// Every named barrier, in one place because the megakernel runs all their users in one CTA. Id 0 is __syncthreads.
enum NamedBarrier : int {
  kCombineFull = 1,  // attention's split-KV combine: the second consumer has written its partial result
  kCombineEmpty,     // and the first has read it
  kTileStored0,      // the megakernel: all of consumer 0 has stored its part of a tile
  kTileStored1,
  kSoftmaxTurn0,  // attention's ping-pong: consumer 0 may run its softmax
  kSoftmaxTurn1,
  kValuesCleared0,  // attention: all of consumer 0 has zeroed its share of a block's invalid values
  kValuesCleared1,
};

}  // namespace gpt2::sm90
