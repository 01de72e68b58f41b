// A GPT-2 block in plain fp32 CUDA, as an entry for LeetGPU. Check it with task=judge solution=FILE.
#include <cuda_runtime.h>

constexpr int kWidth = 768, kHeads = 12, kHead = kWidth / kHeads, kInner = 3072, kMostTokens = 4096;
constexpr int kWarp = 32, kTile = 16;

__device__ float warp_sum(float value) {
  for (int distance = kWarp / 2; distance; distance /= 2) value += __shfl_xor_sync(0xffffffffu, value, distance);
  return value;
}

// A warp takes one row. `layer` has the gains, and then the shifts.
__global__ void layernorm(const float* x, const float* layer, float* out) {
  x += blockIdx.x * kWidth, out += blockIdx.x * kWidth;
  float sum = 0, squares = 0;
  for (int i = threadIdx.x; i < kWidth; i += kWarp) sum += x[i];
  const float mean = warp_sum(sum) / kWidth;
  for (int i = threadIdx.x; i < kWidth; i += kWarp) squares += (x[i] - mean) * (x[i] - mean);
  const float scale = rsqrtf(warp_sum(squares) / kWidth + 1e-5f);
  for (int i = threadIdx.x; i < kWidth; i += kWarp) out[i] = (x[i] - mean) * scale * layer[i] + layer[kWidth + i];
}

// A thread takes one output. `layer` has an (in, out) matrix, and then the bias.
template <int kIn, int kOut, bool kGelu>
__global__ void linear(const float* x, const float* layer, const float* residual, float* out, int tokens) {
  __shared__ float left[kTile][kTile], right[kTile][kTile];
  const int row = blockIdx.y * kTile + threadIdx.y, column = blockIdx.x * kTile + threadIdx.x;
  float sum = layer[kIn * kOut + column];
  for (int first = 0; first < kIn; first += kTile) {
    left[threadIdx.y][threadIdx.x] = row < tokens ? x[row * kIn + first + threadIdx.x] : 0;
    right[threadIdx.y][threadIdx.x] = layer[(first + threadIdx.y) * kOut + column];
    __syncthreads();
    for (int k = 0; k < kTile; ++k) sum += left[threadIdx.y][k] * right[k][threadIdx.x];
    __syncthreads();
  }
  if (kGelu) sum *= 0.5f * (1 + tanhf(0.7978845608f * (sum + 0.044715f * sum * sum * sum)));
  if (row < tokens) out[row * kOut + column] = sum + (residual ? residual[row * kOut + column] : 0);
}

// A warp takes one query of one head through all the keys, with a running softmax and no mask. A lane has two features.
__global__ void attention(const float* qkv, float* out, int tokens) {
  const int feature = blockIdx.y * kHead + 2 * threadIdx.x;
  const float* q = qkv + blockIdx.x * 3 * kWidth + feature;
  float largest = -INFINITY, total = 0, weighted[2] = {};
  for (int key = 0; key < tokens; ++key) {
    const float *k = qkv + (key * 3 + 1) * kWidth + feature, *v = k + kWidth;
    const float score = warp_sum(q[0] * k[0] + q[1] * k[1]) * rsqrtf(kHead), previous = largest;
    largest = fmaxf(largest, score);
    const float share = expf(score - largest), decay = expf(previous - largest);
    total = total * decay + share;
    for (int i = 0; i < 2; ++i) weighted[i] = weighted[i] * decay + share * v[i];
  }
  for (int i = 0; i < 2; ++i) out[blockIdx.x * kWidth + feature + i] = weighted[i] / total;
}

template <int kIn, int kOut, bool kGelu = false>
void run_linear(const float* x, const float* layer, const float* residual, float* out, int tokens) {
  const dim3 grid(kOut / kTile, (tokens + kTile - 1) / kTile), threads(kTile, kTile);
  linear<kIn, kOut, kGelu><<<grid, threads>>>(x, layer, residual, out, tokens);
}

extern "C" void solve(const float* x, float* output, const float* weights, int seq_len) {
  const float *ln_1 = weights, *qkv = ln_1 + 2 * kWidth, *proj = qkv + (kWidth + 1) * 3 * kWidth;
  const float *ln_2 = proj + (kWidth + 1) * kWidth, *fc = ln_2 + 2 * kWidth, *out = fc + (kWidth + 1) * kInner;

  static float* scratch = nullptr;
  if (!scratch && cudaMalloc(&scratch, sizeof(float) * kMostTokens * (2 * kWidth + kInner)) != cudaSuccess) return;
  float *narrow = scratch, *stream = narrow + seq_len * kWidth, *wide = stream + seq_len * kWidth;

  layernorm<<<seq_len, kWarp>>>(x, ln_1, narrow);
  run_linear<kWidth, 3 * kWidth>(narrow, qkv, nullptr, wide, seq_len);
  attention<<<dim3(seq_len, kHeads), kWarp>>>(wide, narrow, seq_len);
  run_linear<kWidth, kWidth>(narrow, proj, x, stream, seq_len);
  layernorm<<<seq_len, kWarp>>>(stream, ln_2, narrow);
  run_linear<kWidth, kInner, true>(narrow, fc, nullptr, wide, seq_len);
  run_linear<kInner, kWidth>(wide, out, stream, output, seq_len);
}
