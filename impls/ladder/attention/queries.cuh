// What the attention rungs share: a CTA of 32 warps owns 32 queries of one head, a warp each. Heads have size 64.
#pragma once

#include <gpt2block.h>

#include "../warp.cuh"

constexpr int kHeadDim = 64;
constexpr int kSide = kWarp;
constexpr int kLaneColumns = kHeadDim / kWarp;

// The grid: a CTA for every 32 queries of every head.
inline unsigned query_tiles(const AttentionArgs& a) { return a.batch * a.heads * ((a.seq + kSide - 1) / kSide); }

struct Queries {
  int batch, head, top;
  int query;     // this warp's. It can lie past the end
  int last_key;  // that it sees
  int seq;

  __device__ explicit Queries(const AttentionArgs& a) : seq(a.seq) {
    const unsigned tiles = (seq + kSide - 1) / kSide;
    const unsigned heads = a.heads;
    batch = blockIdx.x / tiles / heads;
    head = blockIdx.x / tiles % heads;
    top = blockIdx.x % tiles * kSide;
    query = top + threadIdx.y;
    last_key = a.causal && query < seq ? query : seq - 1;
  }

  // The CTA copies 32 of its head's rows, from `first` on. Past the end they are zeros.
  template <int kStride>
  __device__ void copy(float (&tile)[kSide][kStride], const HeadsView& from, int first) const {
    const int row = first + threadIdx.y;
    const Storage* source = from.data + batch * from.batch_stride + head * from.head_stride + row * from.seq_stride;
    for (int d = threadIdx.x; d < kHeadDim; d += kWarp) tile[threadIdx.y][d] = row < seq ? float(source[d]) : 0.0f;
  }

  // A lane has every 32nd column of its warp's output.
  __device__ void write(const AttentionArgs& a, const float (&out)[kLaneColumns]) const {
    if (query >= seq) return;
    Storage* row = a.out + ((int64_t(batch) * seq + query) * a.heads + head) * kHeadDim;
    for (int i = 0; i < kLaneColumns; ++i) row[i * kWarp + threadIdx.x] = Storage(out[i]);
  }
};
