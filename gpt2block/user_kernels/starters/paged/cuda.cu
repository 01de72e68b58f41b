// --- attention
#include <cuda_fp8.h>

// One warp takes one query through its row's pages, with a running softmax. gpt2block.h describes the arguments.
// A first gain: read each KV head once for all its query heads, and split long rows.
__global__ void paged_kernel(PagedAttentionArgs p) {
  const AttentionArgs& a = p.attention;
  const int64_t index = int64_t(blockIdx.x) * WARPS + threadIdx.y;
  if (index >= a.batch * a.seq * a.heads) return;
  const int64_t head = index % a.heads, query = index / a.heads % a.seq, row = index / a.heads / a.seq;
  const auto cached = [&](const HeadsView& pool, KvScale scale, int64_t page, int64_t key, int feature) {
    const int64_t at = page * pool.batch_stride + key % p.page_size * pool.seq_stride +
                       head / (a.heads / p.kv_heads) * pool.head_stride + feature;
    if (feature >= a.head_dim) return 0.0f;
    if (page < 0 || page >= p.page_count) return NAN;
    if (!p.kv_fp8) return float(pool.data[at]);
    return float(reinterpret_cast<const __nv_fp8_e4m3*>(pool.data)[at]) *
           (scale.on_device ? *scale.on_device : scale.value);
  };
  const Storage* own = a.q.data + row * a.q.batch_stride + query * a.q.seq_stride + head * a.q.head_stride;
  float q[kPerLane], total[kPerLane] = {}, peak = -INFINITY, mass = 0;
  for (int i = 0; i < kPerLane; ++i) q[i] = 32 * i + threadIdx.x < a.head_dim ? float(own[32 * i + threadIdx.x]) : 0;
  int end = min(a.length[row], int(a.keys));
  if (a.causal) end = min(end, max(end - int(a.seq), 0) + int(query) + 1);
  for (int key = a.start ? max(a.start[row], 0) : 0; key < end; ++key) {
    const int page = p.pages[row * p.pages_stride + key / p.page_size];
    float product = 0;
    for (int i = 0; i < kPerLane; ++i) product += q[i] * cached(a.k, p.k_scale, page, key, 32 * i + threadIdx.x);
    const float score = a.scale * warp_sum(product), new_peak = fmaxf(peak, score);
    const float share = expf(score - new_peak), decay = expf(peak - new_peak);
    for (int i = 0; i < kPerLane; ++i)
      total[i] = total[i] * decay + share * cached(a.v, p.v_scale, page, key, 32 * i + threadIdx.x);
    mass = mass * decay + share;
    peak = new_peak;
  }
  for (int i = 0; i < kPerLane; ++i) {
    const int feature = 32 * i + threadIdx.x;
    if (feature < a.head_dim) a.out[index * a.head_dim + feature] = Storage(mass == 0 ? 0 : total[i] / mass);
  }
}

extern "C" int paged_attention(const PagedAttentionArgs* p) {
  const AttentionArgs& a = p->attention;
  if (a.head_dim > 32 * kPerLane) return cudaErrorNotSupported;
  paged_kernel<<<tiles(a.batch * a.seq * a.heads, WARPS), dim3(32, WARPS), 0, a.call.stream>>>(*p);
  return cudaGetLastError();
}
