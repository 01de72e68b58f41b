// Tiles as mma.sync wants them: swizzled operands in shared memory, and a warp's accumulators in registers.
#pragma once

#include "../common/portable/copy.cuh"
#include "../common/portable/order.cuh"
#include "../ptx/mma.cuh"

namespace gpt2::sm80 {

using namespace portable;

constexpr int kMmaTile = 16;  // the rows and columns of an MmaOperand
constexpr int kQuad = 4;      // lanes that share a row of one

__device__ __forceinline__ unsigned lane() { return threadIdx.x % kWarp; }

// ldmatrix reads the same chunk of eight rows at once, and unswizzled those would share banks. XOR with the row spreads
// them over all 128 bytes of banks. Rows of 64 bytes already alternate halves, so there the pattern moves every second.
template <class T, int kRowCount, int kColumnCount>
struct alignas(128) SwizzledTile {
  static_assert(sizeof(T) == 2, "ldmatrix moves 16-bit elements.");
  static constexpr int kRows = kRowCount;
  static constexpr int kColumns = kColumnCount;
  static constexpr int kChunks = kColumns / kPerChunk<T>;
  static_assert(kChunks >= 4 && (kChunks & (kChunks - 1)) == 0, "A tile's row must be a power of two from 32 up.");
  unsigned char bytes[kRows * kChunks * kChunkBytes];

  __device__ __forceinline__ static unsigned offset(unsigned row, unsigned chunk) {
    return (row * kChunks + (chunk ^ (kChunks == 4 ? row / 2 % 4 : row % 8))) * kChunkBytes;
  }

  __device__ __forceinline__ void* chunk(int row, int chunk) { return bytes + offset(row, chunk); }

  // The 16 × 16 block at (top, left), both multiples of 16, as a left operand.
  __device__ __forceinline__ ptx::MmaOperand left_operand(int top, int left) const {
    return block<false>(top, left, lane() % 16, lane() / 16);
  }

  // As an MN-major right operand, whose inner dimension runs down the tile: (in, out) weights, and values.
  __device__ __forceinline__ ptx::MmaOperand right_operand(int top, int left) const {
    return block<true>(top, left, lane() % 16, lane() / 16);
  }

  // As a K-major right operand, whose inner dimension runs along the tile's rows: keys.
  __device__ __forceinline__ ptx::MmaOperand right_operand_transposed(int top, int left) const {
    return block<false>(top, left, lane() % 8 + lane() / 16 * 8, lane() / 8 % 2);
  }

  // `top` does not change the pattern and `left` only flips bits, so one offset per lane serves every block.
  template <bool kTranspose>
  __device__ __forceinline__ ptx::MmaOperand block(int top, int left, unsigned row, unsigned chunk) const {
    return ptx::ldmatrix<kTranspose>(bytes + top * kChunks * kChunkBytes +
                                     (offset(row, chunk) ^ left * int(sizeof(T))));
  }
};

// A warp's kRows × kColumns accumulators. A lane's acc[i][j] belongs to row(i) and column(j).
template <int kRows, int kColumns>
struct Accumulator {
  static_assert(kRows % kMmaTile == 0 && kColumns % kMmaTile == 0 && kRows * kColumns > 0,
                "A warp's share of the tile must be a multiple of 16 each way. Use a larger tile or fewer warps.");
  static constexpr int kDown = kRows / kMmaTile;
  static constexpr int kAcross = kColumns / kMmaTile;
  static constexpr int kLaneRows = 2 * kDown;
  static constexpr int kLaneColumns = 4 * kAcross;
  float acc[kLaneRows][kLaneColumns] = {};

  __device__ __forceinline__ static int row(int i) { return 8 * i + lane() / kQuad; }
  __device__ __forceinline__ static int column(int j) { return j / 2 * 8 + j % 2 + lane() % kQuad * 2; }

  // Adds a · b to the 16 × 16 block number (m, n).
  template <class T>
  __device__ __forceinline__ void add(int m, int n, const ptx::MmaOperand& a, const ptx::MmaOperand& b) {
    ptx::mma_sync<T>(&acc[2 * m][4 * n], &acc[2 * m + 1][4 * n], a, b.quarters[0], b.quarters[1]);
    ptx::mma_sync<T>(&acc[2 * m][4 * n + 2], &acc[2 * m + 1][4 * n + 2], a, b.quarters[2], b.quarters[3]);
  }

  // Block (m, n), rounded. Accumulators and left operands have the same layout, so nothing moves between lanes.
  template <class T>
  __device__ __forceinline__ ptx::MmaOperand left_operand(int m, int n) const {
    const float* upper = &acc[2 * m][4 * n];
    const float* lower = &acc[2 * m + 1][4 * n];
    return {{pack_pair<T>(upper[0], upper[1]), pack_pair<T>(lower[0], lower[1]), pack_pair<T>(upper[2], upper[3]),
             pack_pair<T>(lower[2], lower[3])}};
  }

  // A lane's pairs would make 4-byte stores. So 16 rows at a time pass through the warp's own Staging, and come back as
  // vectors of eight neighbours: visit(vecs, coord_of), with vector i at coord_of(i).
  static constexpr int kVec = 8;
  static constexpr int kVecs = kMmaTile * kColumns / (kVec * kWarp);
  struct alignas(kChunkBytes) Staging {
    float rows[kMmaTile][kColumns + 8];  // the padding puts four rows of pairs on different banks
  };

  template <class Visit>
  __device__ __forceinline__ void for_each_row_block(Staging& staging, Visit visit) const {
    const auto in_block = [](int i) {
      const unsigned index = i * kWarp + lane();
      return Coord{int(index / (kColumns / kVec)), int(index % (kColumns / kVec) * kVec)};
    };
#pragma unroll
    for (int m = 0; m < kDown; ++m) {
#pragma unroll
      for (int j = 0; j < kLaneColumns; j += 2) {
        *reinterpret_cast<float2*>(&staging.rows[row(0)][column(j)]) = {acc[2 * m][j], acc[2 * m][j + 1]};
        *reinterpret_cast<float2*>(&staging.rows[row(1)][column(j)]) = {acc[2 * m + 1][j], acc[2 * m + 1][j + 1]};
      }
      __syncwarp();
      float vecs[kVecs][kVec];
#pragma unroll
      for (int i = 0; i < kVecs; ++i) load(&staging.rows[in_block(i).row][in_block(i).column], vecs[i]);
      __syncwarp();
      visit(vecs, [&](int i) { return Coord{m * kMmaTile + in_block(i).row, in_block(i).column}; });
    }
  }
};

}  // namespace gpt2::sm80
