// Grouped-query attention: query head h reads KV head h / kKvGroup. A library is built for one ratio.
#pragma once

#ifndef GPT2_KV_GROUP
#define GPT2_KV_GROUP 1
#endif

namespace gpt2 {

constexpr int kKvGroup = GPT2_KV_GROUP;

__host__ __device__ constexpr int kv_head_of(unsigned head) { return head / kKvGroup; }

}  // namespace gpt2
