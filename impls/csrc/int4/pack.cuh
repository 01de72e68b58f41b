// Quantises a linear layer and packs it, with the arithmetic of gpt2block/core/int4.py, bit for bit.
//
// A folded norm's weight cannot go into the codes, so it is stored beside them. It is divided by a power of two, and
// the scales multiplied, so that it is at most 1 and an activation times it cannot overflow.
#pragma once

#include "../common/linear.cuh"

namespace gpt2 {

#if GPT2_INT4_WEIGHTS
constexpr int kPackThreads = kGroupColumns;

// A thread takes one output column from top to bottom.
static __global__ void __launch_bounds__(kPackThreads) pack_weights(const Linear layer, const PackedLinear packed) {
  using namespace int4_weights;
  constexpr float kLargestCode = 15;
  const int column = blockIdx.x * kGroupColumns + threadIdx.x, pair = column % kStripColumns / 2, half = column % 2;
  const auto weight = [&](int k) { return float(layer.weight[size_t(k) * packed.out + column]); };
  const auto as_code = [&](float value) { return fminf(fmaxf(value, 0), kLargestCode); };

  float largest_gamma = 0, gain = 1;
  for (int k = threadIdx.x; layer.gamma && k < packed.in; k += kWarp) {
    largest_gamma = fmaxf(largest_gamma, fabsf(float(layer.gamma[k])));
  }
  for (largest_gamma = lane_max(largest_gamma); gain < largest_gamma;) gain *= 2;
  const auto gamma = [&](int k) { return Operand(layer.gamma ? float(layer.gamma[k]) / gain : 1); };

  float column_sum = 0, beta_dot = 0;
  for (int top = 0; top < packed.in; top += kGroup) {
    unsigned char* group = packed.strip(column / kStripColumns) + strip_bytes(top);
    const int end = min(top + kGroup, packed.in);
    float least = INFINITY, most = -INFINITY;
#pragma unroll 16
    for (int k = top; k < end; ++k) {
      least = fminf(least, weight(k));
      most = fmaxf(most, weight(k));
    }
    const float low = fminf(least, 0), range = fmaxf(most, 0) - low;
    const float scale = Operand(least == most ? range : range * float(1.0 / 15)), step = scale > 0 ? scale : 1;
    const float zero = as_code(rintf(-low / step));
    const uint32_t header = pack_pair<Operand>(scale * gain, 0) | (kBias + (uint32_t(zero) << kCodePlace)) << 16;
    reinterpret_cast<uint32_t*>(group + header_offset(pair))[half] = header;
    for (int first = top; first < end; first += 8) {
      uint32_t word = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float code = as_code(rintf(weight(first + i) / step) + zero);
        const float dequantised = Operand((code - zero) * scale);
        word |= uint32_t(code) << (i / 2 * 4 + i % 2 * 16);
        if (layer.gamma) column_sum += float(Operand(dequantised * gain * float(gamma(first + i))));
        if (layer.beta) beta_dot += dequantised * float(layer.beta[first + i]);
      }
      const int index = (first - top) / 8;
      reinterpret_cast<uint32_t*>(group + piece_offset(index / 8, pair, index % 4))[2 * half + index / 4 % 2] = word;
    }
  }
  packed.bias()[column] = float(layer.bias[column]) + beta_dot;
  packed.column_sums()[column] = column_sum;
  for (int k = column; k < round_up(packed.in, kGroup); k += packed.out) {
    packed.gamma()[k] = k < packed.in ? gamma(k) : Operand(0);
  }
}
#endif

}  // namespace gpt2
