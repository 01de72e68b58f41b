// Every named barrier of the wgmma kernels, in one place because the megakernel runs all their users in one CTA.
#pragma once

namespace gpt2::sm90 {

// Id 0 is __syncthreads.
enum NamedBarrier : int {
  kCombineFull = 1,  // attention's split-KV combine: the second consumer has written its partial result
  kCombineEmpty,     // and the first has read it
  kTileStored0,      // the megakernel: all of consumer 0 has stored its part of a tile
  kTileStored1,
  kSoftmaxTurn0,  // attention's ping-pong: consumer 0 may run its softmax
  kSoftmaxTurn1,
  kValuesCleared0,  // attention: all of consumer 0 has zeroed its share of a block's invalid values
  kValuesCleared1,
  kPagesCopied,  // attention over pages: every spare warp has copied its share of a block
};

}  // namespace gpt2::sm90
