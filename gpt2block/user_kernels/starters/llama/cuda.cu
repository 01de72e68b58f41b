// --- *
// Launch on call.stream, never synchronise or allocate, and modify no input. Matrices are row-major, and weights are
// (out, in). `Storage` is the type that dtype= selects. A macro under #ifndef is a tunable: params.STAGE.NAME=...
// Flags and include paths go on the next line, as in: -I../include --maxrregcount=128
// nvcc:
#include "gpt2block_llama.h"

static unsigned tiles(int64_t count, int size) { return (count + size - 1) / size; }

// --- layernorm qkv attention
#ifndef WARPS
#define WARPS 4
#endif

__device__ float warp_sum(float value) {
  for (int step = 16; step > 0; step /= 2) value += __shfl_xor_sync(0xffffffff, value, step);
  return value;
}

// --- layernorm qkv
// The reciprocal of a row's root mean square, by one warp. No mean is subtracted.
__device__ float inverse_rms(const Storage* row, int64_t width, float eps) {
  float squares = 0;
  for (int i = threadIdx.x; i < width; i += 32) squares += float(row[i]) * float(row[i]);
  return rsqrtf(warp_sum(squares) / width + eps);
}

// --- layernorm
// One warp normalises one row, in fp32.
__global__ void rms_norm_kernel(LlamaArgs a) {
  const int64_t row = int64_t(blockIdx.x) * WARPS + threadIdx.y;
  if (row >= a.rows) return;
  const Storage* x = a.x + row * a.width;
  const float inverse = inverse_rms(x, a.width, a.eps);
  for (int i = threadIdx.x; i < a.width; i += 32) {
    a.out[row * a.width + i] = Storage(float(x[i]) * inverse * float(a.norm_weight[i]));
  }
}

extern "C" int rms_norm(const LlamaArgs* a) {
  rms_norm_kernel<<<tiles(a->rows, WARPS), dim3(32, WARPS), 0, a->call.stream>>>(*a);
  return cudaGetLastError();
}

// --- qkv proj mlp
#ifndef TILE
#define TILE 16
#endif

// out = (x weight^T + bias) * SiLU(gate) + residual, each of the three only if it is given.
struct Linear {
  const Storage *x, *weight, *bias, *gate, *residual;
  Storage* out;
  int64_t in_features, out_features, out_stride;
};

// One thread computes one output. A CTA passes square tiles of x and the weight through shared memory.
__global__ void linear_kernel(Linear a, int64_t rows) {
  __shared__ float x[TILE][TILE], weight[TILE][TILE + 1];
  const int down = threadIdx.y, across = threadIdx.x;
  const int64_t row = int64_t(blockIdx.x) * TILE + down, left = blockIdx.y * TILE, column = left + across;
  const int64_t K = a.in_features, N = a.out_features, at = row * a.out_stride + column;
  float total = 0;
  for (int64_t k = across; k - across < K; k += TILE) {
    x[down][across] = row < rows && k < K ? float(a.x[row * K + k]) : 0;
    weight[down][across] = left + down < N && k < K ? float(a.weight[(left + down) * K + k]) : 0;
    __syncthreads();
    for (int i = 0; i < TILE; ++i) total += x[down][i] * weight[across][i];
    __syncthreads();
  }
  if (row >= rows || column >= N) return;
  if (a.bias) total += float(a.bias[column]);
  if (a.gate) total *= float(a.gate[at]) / (1 + expf(-float(a.gate[at])));
  if (a.residual) total += float(a.residual[at]);
  a.out[at] = Storage(total);
}

static void linear(const LlamaArgs* a, const Linear& layer) {
  const dim3 grid(tiles(a->rows, TILE), tiles(layer.out_features, TILE));
  linear_kernel<<<grid, dim3(TILE, TILE), 0, a->call.stream>>>(layer, a->rows);
}

// --- qkv
// One warp turns one head of the queries or the keys in place. Feature i goes with feature i + half, not with its
// neighbour.
__global__ void rope_kernel(LlamaArgs a) {
  const int64_t index = int64_t(blockIdx.x) * WARPS + threadIdx.y, rotated = a.heads + a.kv_heads;
  const int64_t row = index / rotated, head = index % rotated, half = a.head_dim / 2;
  if (row >= a.rows) return;
  Storage* x = a.out + (row * (rotated + a.kv_heads) + head) * a.head_dim;
  const Storage* norm = head < a.heads ? a.q_norm : a.k_norm;
  const float inverse = norm ? inverse_rms(x, a.head_dim, a.eps) : 1;
  const auto read = [&](int i) { return a.rope_scale * float(x[i]) * (norm ? inverse * float(norm[i]) : 1); };
  const int position = a.positions ? a.positions[row] : row % a.seq;
  for (int i = threadIdx.x; i < half; i += 32) {
    const float first = read(i), second = read(i + half), angle = position * a.inv_freq[i];
    x[i] = Storage(first * cosf(angle) - second * sinf(angle));
    x[i + half] = Storage(second * cosf(angle) + first * sinf(angle));
  }
}

extern "C" int qkv_rope(const LlamaArgs* a) {
  const int64_t q = a->heads * a->head_dim, kv = a->kv_heads * a->head_dim, all = q + 2 * kv;
  linear(a, {a->x, a->q_weight, a->q_bias, nullptr, nullptr, a->out, a->width, q, all});
  linear(a, {a->x, a->k_weight, a->k_bias, nullptr, nullptr, a->out + q, a->width, kv, all});
  linear(a, {a->x, a->v_weight, a->v_bias, nullptr, nullptr, a->out + q + kv, a->width, kv, all});
  rope_kernel<<<tiles(a->rows * (a->heads + a->kv_heads), WARPS), dim3(32, WARPS), 0, a->call.stream>>>(*a);
  return cudaGetLastError();
}

// --- attention
constexpr int kPerLane = 4;  // features that a lane holds, for head sizes up to 128

// One warp takes one query through the keys, with a running softmax.
__global__ void attention_kernel(LlamaArgs a) {
  const int64_t index = int64_t(blockIdx.x) * WARPS + threadIdx.y;
  if (index >= a.batch * a.seq * a.heads) return;
  const int64_t head = index % a.heads, query = index / a.heads % a.seq, row = index / a.heads / a.seq;
  const int64_t kv_head = head / (a.heads / a.kv_heads);
  const auto read = [&](const HeadsView& view, int64_t token, int64_t head, int i) {
    const int feature = 32 * i + threadIdx.x;
    const Storage* data = view.data + row * view.batch_stride + token * view.seq_stride + head * view.head_stride;
    return feature < a.head_dim ? float(data[feature]) : 0.0f;
  };
  float q[kPerLane], total[kPerLane] = {};
  float peak = -INFINITY, mass = 0;  // the largest score so far, and the sum of exp(score - peak)
  for (int i = 0; i < kPerLane; ++i) q[i] = read(a.q, query, head, i);
  for (int64_t key = 0; key < (a.causal ? query + 1 : a.seq); ++key) {
    float product = 0;
    for (int i = 0; i < kPerLane; ++i) product += q[i] * read(a.k, key, kv_head, i);
    const float score = a.scale * warp_sum(product), new_peak = fmaxf(peak, score);
    const float share = expf(score - new_peak), decay = expf(peak - new_peak);
    for (int i = 0; i < kPerLane; ++i) total[i] = total[i] * decay + share * read(a.v, key, kv_head, i);
    mass = mass * decay + share;
    peak = new_peak;
  }
  for (int i = 0; i < kPerLane; ++i) {
    const int feature = 32 * i + threadIdx.x;
    if (feature < a.head_dim) a.out[index * a.head_dim + feature] = Storage(total[i] / mass);
  }
}

extern "C" int grouped_attention(const LlamaArgs* a) {
  if (a->head_dim > 32 * kPerLane) return cudaErrorNotSupported;
  attention_kernel<<<tiles(a->batch * a->seq * a->heads, WARPS), dim3(32, WARPS), 0, a->call.stream>>>(*a);
  return cudaGetLastError();
}

// --- proj
extern "C" int o_proj(const LlamaArgs* a) {
  linear(a, {a->x, a->o_weight, a->o_bias, nullptr, a->residual, a->out, a->heads * a->head_dim, a->width, a->width});
  return cudaGetLastError();
}

// --- mlp
// Asks for room for the hidden layer, which arrives in call.workspace.
extern "C" size_t gated_mlp_workspace_bytes(const LlamaArgs* a) { return a->rows * a->inner * sizeof(Storage); }

extern "C" int gated_mlp(const LlamaArgs* a) {
  Storage* hidden = static_cast<Storage*>(a->call.workspace);
  linear(a, {a->x, a->gate_weight, nullptr, nullptr, nullptr, hidden, a->width, a->inner, a->inner});
  linear(a, {a->x, a->up_weight, nullptr, hidden, nullptr, hidden, a->width, a->inner, a->inner});
  linear(a, {hidden, a->down_weight, nullptr, nullptr, a->residual, a->out, a->inner, a->width, a->width});
  return cudaGetLastError();
}

// --- layernorm+qkv attention+proj proj+layernorm layernorm+mlp block
// Runs one stage on other buffers.
static int run(int (*stage)(const LlamaArgs*), LlamaArgs a, const Storage* x, Storage* out) {
  a.x = x;
  a.out = out;
  return stage(&a);
}

// --- layernorm+qkv
// Only the two functions below are called: fuse the others at will. The workspace holds the normalised rows.
extern "C" size_t rms_norm_qkv_rope_workspace_bytes(const LlamaArgs* a) { return a->rows * a->width * sizeof(Storage); }

extern "C" int rms_norm_qkv_rope(const LlamaArgs* a) {
  Storage* normal = static_cast<Storage*>(a->call.workspace);
  if (int error = run(rms_norm, *a, a->x, normal)) return error;
  return run(qkv_rope, *a, normal, a->out);
}

// --- attention+proj
// Only the two functions below are called: fuse the others at will. The workspace holds the attention's output.
extern "C" size_t grouped_attention_o_proj_workspace_bytes(const LlamaArgs* a) {
  return a->rows * a->heads * a->head_dim * sizeof(Storage);
}

extern "C" int grouped_attention_o_proj(const LlamaArgs* a) {
  Storage* heads = static_cast<Storage*>(a->call.workspace);
  if (int error = run(grouped_attention, *a, nullptr, heads)) return error;
  return run(o_proj, *a, heads, a->out);
}

// --- proj+layernorm
// Only this function is called: fuse the others at will. It writes both the new residual and its RMSNorm.
extern "C" int o_proj_rms_norm(const LlamaArgs* a) {
  if (int error = run(o_proj, *a, a->x, a->new_residual)) return error;
  return run(rms_norm, *a, a->new_residual, a->out);
}

// --- layernorm+mlp
// Only the two functions below are called: fuse the others at will. The workspace holds the hidden layer, and behind it
// the normalised rows.
extern "C" size_t rms_norm_gated_mlp_workspace_bytes(const LlamaArgs* a) {
  return a->rows * (a->inner + a->width) * sizeof(Storage);
}

extern "C" int rms_norm_gated_mlp(const LlamaArgs* given) {
  LlamaArgs a = *given;
  Storage* normal = static_cast<Storage*>(a.call.workspace) + a.rows * a.inner;
  a.residual = a.x;
  if (int error = run(rms_norm, a, a.x, normal)) return error;
  return run(gated_mlp, a, normal, a.out);
}

// --- block
// Only the two functions below are called: fuse the others at will.
extern "C" size_t llama_block_workspace_bytes(const LlamaArgs* a) {
  return a->rows * (a->inner + 2 * a->width + 2 * (a->heads + a->kv_heads) * a->head_dim) * sizeof(Storage);
}

extern "C" int llama_block(const LlamaArgs* given) {
  LlamaArgs a = *given;
  const int64_t q = a.heads * a.head_dim, kv = a.kv_heads * a.head_dim, all = q + 2 * kv;
  Storage* normal = static_cast<Storage*>(a.call.workspace) + a.rows * a.inner;  // behind the MLP's own
  Storage *residual = normal + a.rows * a.width, *heads = residual + a.rows * a.width, *qkv = heads + a.rows * q;
  const auto from = [&](int64_t column) { return HeadsView{qkv + column, a.seq * all, all, a.head_dim}; };
  a.q = from(0);
  a.k = from(q);
  a.v = from(q + kv);
  a.residual = a.x;
  if (int error = run(rms_norm, a, a.x, normal)) return error;
  if (int error = run(qkv_rope, a, normal, qkv)) return error;
  if (int error = run(grouped_attention, a, nullptr, heads)) return error;
  if (int error = run(o_proj, a, heads, residual)) return error;
  a.norm_weight = a.mlp_norm_weight;
  a.residual = residual;
  if (int error = run(rms_norm, a, residual, normal)) return error;
  return run(gated_mlp, a, normal, a.out);
}
