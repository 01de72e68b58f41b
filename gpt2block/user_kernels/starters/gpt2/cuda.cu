// --- *
// Launch on call.stream, never synchronise or allocate, and modify no input. Matrices are row-major, and weights are
// (in, out). `Storage` is the type that dtype= selects. A macro under #ifndef is a tunable: params.STAGE.NAME=...
// Flags and include paths go on the next line, as in: -I../include --maxrregcount=128
// nvcc:
#include "gpt2block.h"
// --- block
#include "gpt2block_whole.h"
// --- *

static unsigned tiles(int64_t count, int size) { return (count + size - 1) / size; }

// --- layernorm attention
#ifndef WARPS
#define WARPS 4
#endif

__device__ float warp_sum(float value) {
  for (int step = 16; step > 0; step /= 2) value += __shfl_xor_sync(0xffffffff, value, step);
  return value;
}

// --- layernorm
// One warp normalises one row, in fp32.
__global__ void layernorm_kernel(LayernormArgs a) {
  const int64_t row = int64_t(blockIdx.x) * WARPS + threadIdx.y;
  if (row >= a.rows) return;
  const Storage* x = a.x + row * a.width;
  float sum = 0, squares = 0;
  for (int i = threadIdx.x; i < a.width; i += 32) sum += float(x[i]);
  const float mean = warp_sum(sum) / a.width;
  for (int i = threadIdx.x; i < a.width; i += 32) squares += (float(x[i]) - mean) * (float(x[i]) - mean);
  const float inverse = rsqrtf(warp_sum(squares) / a.width + a.eps);
  for (int i = threadIdx.x; i < a.width; i += 32) {
    a.out[row * a.width + i] = Storage((float(x[i]) - mean) * inverse * float(a.weight[i]) + float(a.bias[i]));
  }
}

extern "C" int layernorm(const LayernormArgs* a) {
  layernorm_kernel<<<tiles(a->rows, WARPS), dim3(32, WARPS), 0, a->call.stream>>>(*a);
  return cudaGetLastError();
}

// --- qkv proj mlp
#ifndef TILE
#define TILE 16
#endif

// One thread computes one output. A CTA passes square tiles of x and the weight through shared memory.
__global__ void linear_kernel(LinearArgs a, bool gelu) {
  __shared__ float x[TILE][TILE], weight[TILE][TILE];
  const int down = threadIdx.y, across = threadIdx.x;
  const int64_t row = int64_t(blockIdx.x) * TILE + down, column = blockIdx.y * TILE + across;
  const int64_t K = a.in_features, N = a.out_features;
  float total = 0;
  for (int64_t first = 0; first < K; first += TILE) {
    x[down][across] = row < a.rows && first + across < K ? float(a.x[row * K + first + across]) : 0;
    weight[down][across] = first + down < K && column < N ? float(a.weight[(first + down) * N + column]) : 0;
    __syncthreads();
    for (int k = 0; k < TILE; ++k) total += x[down][k] * weight[k][across];
    __syncthreads();
  }
  if (row >= a.rows || column >= N) return;
  total += float(a.bias[column]);
  if (gelu) total *= 0.5f * (1 + tanhf(0.7978845608f * (total + 0.044715f * total * total * total)));
  if (a.residual) total += float(a.residual[row * N + column]);
  a.out[row * N + column] = Storage(total);
}

static int linear(const LinearArgs& a, bool gelu) {
  const dim3 grid(tiles(a.rows, TILE), tiles(a.out_features, TILE));
  linear_kernel<<<grid, dim3(TILE, TILE), 0, a.call.stream>>>(a, gelu);
  return cudaGetLastError();
}

// --- qkv
extern "C" int qkv(const LinearArgs* a) { return linear(*a, false); }

// --- attention
constexpr int kPerLane = 4;  // features that a lane holds, for head sizes up to 128

// One warp takes one query through the keys, with a running softmax.
__global__ void attention_kernel(AttentionArgs a) {
  const int64_t index = int64_t(blockIdx.x) * WARPS + threadIdx.y;
  if (index >= a.batch * a.seq * a.heads) return;
  const int64_t head = index % a.heads, query = index / a.heads % a.seq, row = index / a.heads / a.seq;
  const auto read = [&](const HeadsView& view, int64_t token, int i) {
    const int feature = 32 * i + threadIdx.x;
    const Storage* data = view.data + row * view.batch_stride + token * view.seq_stride + head * view.head_stride;
    return feature < a.head_dim ? float(data[feature]) : 0.0f;
  };
  float q[kPerLane], total[kPerLane] = {};
  float peak = -INFINITY, mass = 0;  // the largest score so far, and the sum of exp(score - peak)
  for (int i = 0; i < kPerLane; ++i) q[i] = read(a.q, query, i);
  for (int64_t key = 0; key < (a.causal ? query + 1 : a.seq); ++key) {
    float product = 0;
    for (int i = 0; i < kPerLane; ++i) product += q[i] * read(a.k, key, i);
    const float score = a.scale * warp_sum(product), new_peak = fmaxf(peak, score);
    const float share = expf(score - new_peak), decay = expf(peak - new_peak);
    for (int i = 0; i < kPerLane; ++i) total[i] = total[i] * decay + share * read(a.v, key, i);
    mass = mass * decay + share;
    peak = new_peak;
  }
  for (int i = 0; i < kPerLane; ++i) {
    const int feature = 32 * i + threadIdx.x;
    if (feature < a.head_dim) a.out[index * a.head_dim + feature] = Storage(total[i] / mass);
  }
}

extern "C" int attention(const AttentionArgs* a) {
  if (a->head_dim > 32 * kPerLane) return cudaErrorNotSupported;
  attention_kernel<<<tiles(a->batch * a->seq * a->heads, WARPS), dim3(32, WARPS), 0, a->call.stream>>>(*a);
  return cudaGetLastError();
}

// --- proj
extern "C" int proj(const LinearArgs* a) { return linear(*a, false); }

// --- mlp
// Asks for room for the hidden layer, which arrives in call.workspace.
extern "C" size_t mlp_workspace_bytes(const MlpArgs* a) { return a->rows * a->inner * sizeof(Storage); }

extern "C" int mlp(const MlpArgs* a) {
  Storage* hidden = static_cast<Storage*>(a->call.workspace);
  const LinearArgs fc = {a->call, a->x, a->fc_weight, a->fc_bias, nullptr, hidden, a->rows, a->width, a->inner};
  if (int error = linear(fc, true)) return error;
  return linear({a->call, hidden, a->out_weight, a->out_bias, a->residual, a->out, a->rows, a->inner, a->width}, false);
}

// --- layernorm+qkv
// Only the two functions below are called: fuse the others at will. The workspace holds the normalised rows.
extern "C" size_t layernorm_qkv_workspace_bytes(const LayernormQkvArgs* a) {
  return a->rows * a->width * sizeof(Storage);
}

extern "C" int layernorm_qkv(const LayernormQkvArgs* a) {
  Storage* normal = static_cast<Storage*>(a->call.workspace);
  const LayernormArgs norm = {a->call, a->x, a->norm_weight, a->norm_bias, normal, a->rows, a->width, a->eps};
  const LinearArgs gemm = {a->call, normal, a->weight, a->bias, nullptr, a->out, a->rows, a->width, a->out_features};
  if (int error = layernorm(&norm)) return error;
  return qkv(&gemm);
}

// --- attention+proj
// Only the two functions below are called: fuse the others at will. The workspace holds the attention's output.
extern "C" size_t attention_proj_workspace_bytes(const AttentionProjArgs* a) {
  return a->batch * a->seq * a->width * sizeof(Storage);
}

extern "C" int attention_proj(const AttentionProjArgs* a) {
  Storage* heads = static_cast<Storage*>(a->call.workspace);
  const int64_t rows = a->batch * a->seq;
  const AttentionArgs mix = {a->call,  a->q,        a->k,      a->v,     heads,   a->batch, a->seq,
                             a->heads, a->head_dim, a->causal, a->scale, a->keys, a->start, a->length};
  const LinearArgs gemm = {a->call, heads, a->weight, a->bias, a->residual, a->out, rows, a->width, a->width};
  if (int error = attention(&mix)) return error;
  return proj(&gemm);
}

// --- proj+layernorm
// Only this function is called: fuse the others at will. It writes both the new residual and its LayerNorm.
extern "C" int proj_layernorm(const ProjLayernormArgs* a) {
  Storage* sum = a->new_residual;
  const LinearArgs gemm = {a->call, a->x, a->weight, a->bias, a->residual, sum, a->rows, a->width, a->width};
  const LayernormArgs norm = {a->call, sum, a->norm_weight, a->norm_bias, a->out, a->rows, a->width, a->eps};
  if (int error = proj(&gemm)) return error;
  return layernorm(&norm);
}

// --- layernorm+mlp
// Only the two functions below are called: fuse the others at will. The workspace holds the hidden layer, and behind it
// the normalised rows.
extern "C" size_t layernorm_mlp_workspace_bytes(const LayernormMlpArgs* a) {
  return a->rows * (a->inner + a->width) * sizeof(Storage);
}

extern "C" int layernorm_mlp(const LayernormMlpArgs* a) {
  Storage* normal = static_cast<Storage*>(a->call.workspace) + a->rows * a->inner;
  const LayernormArgs norm = {a->call, a->x, a->norm_weight, a->norm_bias, normal, a->rows, a->width, a->eps};
  const MlpArgs feed = {a->call, normal, a->fc_weight, a->fc_bias, a->out_weight, a->out_bias,
                        a->x,    a->out, a->rows,      a->width,   a->inner};
  if (int error = layernorm(&norm)) return error;
  return mlp(&feed);
}

// --- block
// Only the two functions below are called: fuse the others at will.
extern "C" size_t block_workspace_bytes(const WholeBlockArgs* a) {
  return a->batch * a->seq * (5 * a->width + a->inner) * sizeof(Storage);
}

extern "C" int block(const WholeBlockArgs* a) {
  const int64_t rows = a->batch * a->seq, width = a->width, dim = width / a->heads;
  Storage* scratch = static_cast<Storage*>(a->call.workspace);  // the input of each product in turn
  Storage *residual = scratch + rows * width, *joint = residual + rows * width;
  Call call = a->call;
  call.workspace = joint + 3 * rows * width;  // the rest is the MLP's
  const auto part = [&](int i) { return HeadsView{joint + i * width, a->seq * 3 * width, 3 * width, dim}; };

  const LayernormArgs ln_1 = {call, a->x, a->ln_1_weight, a->ln_1_bias, scratch, rows, width, a->eps};
  const LinearArgs split = {call, scratch, a->qkv_weight, a->qkv_bias, nullptr, joint, rows, width, 3 * width};
  const AttentionArgs mix = {call,   part(0),  part(1), part(2),   scratch, a->batch,
                             a->seq, a->heads, dim,     a->causal, a->scale};
  const LinearArgs join = {call, scratch, a->proj_weight, a->proj_bias, a->x, residual, rows, width, width};
  const LayernormArgs ln_2 = {call, residual, a->ln_2_weight, a->ln_2_bias, scratch, rows, width, a->eps};
  const MlpArgs feed = {call,     scratch, a->fc_weight, a->fc_bias, a->out_weight, a->out_bias,
                        residual, a->out,  rows,         width,      a->inner};
  if (int error = layernorm(&ln_1)) return error;
  if (int error = qkv(&split)) return error;
  if (int error = attention(&mix)) return error;
  if (int error = proj(&join)) return error;
  if (int error = layernorm(&ln_2)) return error;
  return mlp(&feed);
}
