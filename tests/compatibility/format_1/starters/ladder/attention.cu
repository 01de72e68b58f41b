// Online softmax: the three kernels become one, and the scores never reach global memory.
//
// A warp takes its query's keys 32 at a time, a lane each. It weighs them relative to the largest score so far. When a
// larger one turns up, it shrinks what it has summed to match, and it divides by the sum of the weights at the end.
// Tiles of keys that the mask hides from the whole CTA are skipped.

// ==== attention/queries.cuh ====
// What the attention rungs share: a CTA of 32 warps owns 32 queries of one head, a warp each. Heads have size 64.

#include <gpt2block.h>

// ==== ladder/warp.cuh ====
// Reductions over the 32 lanes of a warp, in five exchanges. Every lane gets the result.

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffffu;

__device__ inline float warp_sum(float value) {
  for (int distance = kWarp / 2; distance; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

__device__ inline float warp_max(float value) {
  for (int distance = kWarp / 2; distance; distance /= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}
// ==== end of warp.cuh ====

constexpr int kHead = 64, kSide = kWarp, kLaneColumns = kHead / kWarp;

// The grid: a CTA for every 32 queries of every head.
inline unsigned query_tiles(const AttentionArgs& a) { return a.batch * a.heads * ((a.seq + kSide - 1) / kSide); }

struct Queries {
  int batch, head, top;
  int query;     // this warp's. It can lie past the end
  int last_key;  // that it sees
  int seq;

  __device__ explicit Queries(const AttentionArgs& a) : seq(a.seq) {
    const unsigned tiles = (seq + kSide - 1) / kSide, heads = a.heads;
    batch = blockIdx.x / tiles / heads, head = blockIdx.x / tiles % heads, top = blockIdx.x % tiles * kSide;
    query = top + threadIdx.y;
    last_key = a.causal && query < seq ? query : seq - 1;
  }

  // The CTA copies 32 of its head's rows, from `first` on. Past the end they are zeros.
  template <int kStride>
  __device__ void copy(float (&tile)[kSide][kStride], const HeadsView& from, int first) const {
    const int row = first + threadIdx.y;
    const Storage* source = from.data + batch * from.batch_stride + head * from.head_stride + row * from.seq_stride;
    for (int d = threadIdx.x; d < kHead; d += kWarp) tile[threadIdx.y][d] = row < seq ? float(source[d]) : 0.0f;
  }

  // A lane has every 32nd column of its warp's output.
  __device__ void write(const AttentionArgs& a, const float (&out)[kLaneColumns]) const {
    if (query >= seq) return;
    Storage* row = a.out + ((int64_t(batch) * seq + query) * a.heads + head) * kHead;
    for (int i = 0; i < kLaneColumns; ++i) row[i * kWarp + threadIdx.x] = Storage(out[i]);
  }
};
// ==== end of queries.cuh ====

__global__ void __launch_bounds__(kSide* kWarp) online_attention(const AttentionArgs a) {
  __shared__ float q[kSide][kHead], k[kSide][kHead + 1];  // the padding puts the lanes' keys on different banks
  __shared__ float weights[kSide][kSide], v[kSide][kHead];
  const Queries own(a);
  own.copy(q, a.q, own.top);

  float top = -INFINITY;  // finite after the first tile, since every query sees key 0
  float sum = 0;          // of this lane's weights
  float out[kLaneColumns] = {};
  const int keys = a.causal ? own.top + kSide : own.seq;
  for (int first = 0; first < keys; first += kSide) {
    own.copy(k, a.k, first);
    own.copy(v, a.v, first);
    __syncthreads();
    float score = 0;
    for (int d = 0; d < kHead; ++d) score += q[threadIdx.y][d] * k[threadIdx.x][d];
    score = first + int(threadIdx.x) <= own.last_key ? score * a.scale : -INFINITY;

    const float new_top = fmaxf(top, warp_max(score));
    const float shrink = expf(top - new_top), weight = expf(score - new_top);
    top = new_top, sum = sum * shrink + weight;
    for (int i = 0; i < kLaneColumns; ++i) out[i] *= shrink;

    weights[threadIdx.y][threadIdx.x] = weight;
    __syncwarp();
    for (int j = 0; j < kSide; ++j) {
      for (int i = 0; i < kLaneColumns; ++i) out[i] += weights[threadIdx.y][j] * v[j][i * kWarp + threadIdx.x];
    }
    __syncthreads();
  }
  sum = warp_sum(sum);
  for (int i = 0; i < kLaneColumns; ++i) out[i] /= sum;
  own.write(a, out);
}

extern "C" int attention(const AttentionArgs* args) {
  if (args->head_dim != kHead) return cudaErrorInvalidValue;
  online_attention<<<query_tiles(*args), dim3(kWarp, kSide), 0, args->call.stream>>>(*args);
  return cudaGetLastError();
}
