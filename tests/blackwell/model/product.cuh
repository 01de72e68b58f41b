// One tcgen05.mma in software, by one warp on mma.sync. The descriptors are decoded field by field as the PTX ISA gives
// them, and share no code with the kernels' encoders.
#pragma once

#include <cassert>

namespace gpt2::sm100::model {

using Cells = uint32_t[128][512];  // one SM's tensor memory

__device__ inline uint32_t field(uint64_t bits, int low, int count) { return bits >> low & (1u << count) - 1; }

__device__ inline uint32_t cluster_rank() {
  uint32_t rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

template <class Word>
__device__ inline uint32_t read_shared(uint32_t address, int rank) {
  uint64_t generic;
  asm("cvta.shared::cluster.u64 %0, %1;" : "=l"(generic) : "l"(uint64_t(ptx::map_to_cta(address, rank))));
  return *reinterpret_cast<const volatile Word*>(generic);
}

struct SharedMatrix {
  uint32_t start, leading_bytes, stride_bytes, swizzle_bytes;
  bool is_mn_major;

  __device__ SharedMatrix(uint64_t bits, bool is_mn_major)
      : start(field(bits, 0, 14) << 4),
        leading_bytes(field(bits, 16, 14) << 4),
        stride_bytes(field(bits, 32, 14) << 4),
        swizzle_bytes(256 >> field(bits, 61, 3) / 2),
        is_mn_major(is_mn_major) {}

  __device__ static void check(uint64_t bits) {
    const uint32_t swizzle = field(bits, 61, 3);
    assert(field(bits, 46, 3) == 1 && "bits 46 to 48 of a shared-memory descriptor must be 1");
    assert(!field(bits, 14, 2) && !field(bits, 30, 2) && !field(bits, 49, 12) && "these descriptor bits must be 0");
    assert((swizzle == 2 || swizzle == 4 || swizzle == 6) && "only the 128-, 64- and 32-byte swizzles are modelled");
  }

  // Elements k and k + 1 of row `mn`, from the CTA `rank`.
  __device__ uint32_t pair(int mn, int k, int rank) const {
    if (!is_mn_major) return read_shared<uint32_t>(address(mn, k), rank);
    return read_shared<uint16_t>(address(mn, k), rank) | read_shared<uint16_t>(address(mn, k + 1), rank) << 16;
  }

 private:
  __device__ uint32_t address(int mn, int k) const {
    const int across = is_mn_major ? k : mn;  // rows of the swizzle, in groups of eight
    const int along = 2 * (is_mn_major ? mn : k);
    const uint32_t plain = start + across / 8 * stride_bytes + across % 8 * swizzle_bytes +
                           (along >= swizzle_bytes ? along / swizzle_bytes * leading_bytes : 0) +
                           (along & swizzle_bytes - 1);
    return plain ^ (plain >> 7 & swizzle_bytes / 16 - 1) << 4;
  }
};

struct Product {
  uint64_t a, b;  // `a` is an address if `a_in_tmem`
  uint32_t d, instruction;
  bool a_in_tmem, accumulate;
  bool is_fp8;  // kind::f8f6f4. Two of its codes lie where one 16-bit element would

  __device__ int n() const { return field(instruction, 17, 6) * 8; }

  __device__ void check(int ctas) const {
    assert(cluster_rank() % ctas == 0 && "the even CTA of a pair must issue");
    assert(field(instruction, 4, 2) == 1 && "only fp32 accumulators are modelled");
    assert(field(instruction, 7, 3) <= !is_fp8 && field(instruction, 7, 3) == field(instruction, 10, 3) &&
           "operand types");
    assert(!field(instruction, 0, 4) && !field(instruction, 6, 1) && !field(instruction, 13, 3) &&
           !field(instruction, 23, 1) && !field(instruction, 29, 3) && "these instruction bits must be 0");
    assert(field(instruction, 24, 5) * 16 == 128 * ctas && "M must be 128 for each CTA");
    assert(n() && n() <= 256 && n() % (16 * ctas) == 0 && "N must be a multiple of 16 for each CTA, up to 256");
    assert(d + n() <= 512 && "D must start at lane 0, and lie inside tensor memory");
    SharedMatrix::check(b);
    if (a_in_tmem) {
      assert(a + 8 <= 512 && (a + 8 <= d || a >= d + n()) && "A must lie inside tensor memory, and apart from D");
    } else {
      SharedMatrix::check(a);
    }
  }

  // The 128 rows that lie in `cells`, which are those of CTA `own` of the `ctas` that multiply together.
  __device__ __noinline__ void run(Cells& cells, int own, int ctas) const {
    constexpr int kInFlight = 4;  // tiles of 16 × 8
    const SharedMatrix left(a, false), right(b, field(instruction, 16, 1));
    const int lane = threadIdx.x % kWarp, k = lane % 4 * 2, first_rank = cluster_rank();
    const int share = n() / ctas;
    for (int row = lane / 4; row < 128; row += 16) {
      ptx::MmaOperand operand;
      for (int i = 0; i < 4; ++i) {
        const int m = row + i % 2 * 8, depth = k + i / 2 * 8;
        operand.quarters[i] = a_in_tmem ? __ldcg(&cells[m][a + depth / 2]) : left.pair(m, depth, first_rank + own);
      }
      for (int first = 0; first < n(); first += 8 * kInFlight) {
        const auto cell = [&](int tile, int half) {
          return reinterpret_cast<float2*>(&cells[row + 8 * half][d + first + 8 * tile + k]);
        };
        float2 sums[kInFlight][2] = {};
        uint32_t weights[kInFlight][2] = {};
#pragma unroll
        for (int i = 0; i < 2 * kInFlight; ++i) {
          const int column = first + i / 2 * 8 + lane / 4;
          if (column >= n()) break;
          if (accumulate) sums[i / 2][i % 2] = __ldcg(cell(i / 2, i % 2));
          const int owner = column >= share;
          weights[i / 2][i % 2] = right.pair(column - owner * share, k + i % 2 * 8, first_rank + owner);
        }
#pragma unroll
        for (int tile = 0; tile < kInFlight; ++tile) {
          if (first + 8 * tile >= n()) break;
          float upper[] = {sums[tile][0].x, sums[tile][0].y}, lower[] = {sums[tile][1].x, sums[tile][1].y};
          if (is_fp8) {
            asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
                "{%0, %1, %2, %3};"
                : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])
                : "r"(operand.quarters[0]), "r"(operand.quarters[1]), "r"(operand.quarters[2]),
                  "r"(operand.quarters[3]), "r"(weights[tile][0]), "r"(weights[tile][1]));
          } else if (field(instruction, 7, 3)) {
            ptx::mma_sync<__nv_bfloat16>(upper, lower, operand, weights[tile][0], weights[tile][1]);
          } else {
            ptx::mma_sync<__half>(upper, lower, operand, weights[tile][0], weights[tile][1]);
          }
          __stcg(cell(tile, 0), float2{upper[0], upper[1]});
          __stcg(cell(tile, 1), float2{lower[0], lower[1]});
        }
      }
    }
  }
};

}  // namespace gpt2::sm100::model
