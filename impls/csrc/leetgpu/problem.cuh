// One call under LeetGPU's rules: its sizes, where its weights lie, and its scratch memory.
#pragma once

#include <iterator>

#include "../common/launch.cuh"
#include "../common/layernorm.cuh"

namespace gpt2::leetgpu {

constexpr int kWidth = 768;
constexpr int kHeads = 12;
constexpr int kHeadDim = kWidth / kHeads;
constexpr int kInner = 3072;
constexpr float kEps = 1e-5f, kScale = 0.125f;

// A layer's offset in LeetGPU's weights: an (in, out) matrix, or a LayerNorm's gamma with `in` 1, and then a bias.
struct Layer {
  int index, weight, in, out;

  constexpr int bias() const { return weight + in * out; }
  constexpr int end() const { return bias() + out; }
};

constexpr Layer kNorm1 = {0, 0, 1, kWidth};
constexpr Layer kQkv = {1, kNorm1.end(), kWidth, 3 * kWidth};
constexpr Layer kProj = {2, kQkv.end(), kWidth, kWidth};
constexpr Layer kNorm2 = {3, kProj.end(), 1, kWidth};
constexpr Layer kFc = {4, kNorm2.end(), kWidth, kInner};
constexpr Layer kOut = {5, kFc.end(), kInner, kWidth};
constexpr int kParameters = kOut.end();
constexpr Layer kLayers[] = {kNorm1, kQkv, kProj, kNorm2, kFc, kOut};

// A LayerNorm that writes the next GEMM's operand.
template <class Out>
struct Norm {
  static constexpr int width = kWidth;
  static constexpr float eps = kEps;
  const float *x, *weight, *bias;
  Out* out;
  int rows;

  template <int kWarps>
  __device__ __forceinline__ void run(unsigned cta) const {
    normalise_rows<kWidth / Vec8<Out>::kSize / kWarp, kWarps>(*this, cta);
  }
};

// The residual stream is kept in `output` between proj and the MLP's second GEMM, which adds to it in place.
struct Solve {
  static constexpr size_t kOperandBytes = 14 << 20;  // the weights in fp16, and room for some fp32 vectors
  const float* x;
  float* output;
  int rows;
  int batch = 1;
  bool causal = false;
  cudaStream_t stream = nullptr;
  char* scratch = nullptr;
  const float* parameters[2 * std::size(kLayers)] = {};

  const float* weight(const Layer& layer) const { return parameters[2 * layer.index]; }
  const float* bias(const Layer& layer) const { return parameters[2 * layer.index + 1]; }

  void take_weights(const float* flat) {
    for (const Layer& layer : kLayers) {
      parameters[2 * layer.index] = flat + layer.weight;
      parameters[2 * layer.index + 1] = flat + layer.bias();
    }
  }

  static size_t scratch_bytes(int rows) { return kOperandBytes + size_t(rows) * (kWidth + kInner) * sizeof(float); }

  // Room for kWidth and for kInner floats a row.
  template <class T>
  T* narrow() const {
    return reinterpret_cast<T*>(scratch + kOperandBytes);
  }

  template <class T>
  T* wide() const {
    return reinterpret_cast<T*>(narrow<float>() + size_t(rows) * kWidth);
  }

  template <class Out>
  Norm<Out> norm(const Layer& layer, const float* input) const {
    return {input, weight(layer), bias(layer), narrow<Out>(), rows};
  }

  // Attention from q, k and v side by side in `wide` into `narrow`. `Args` is AttentionArgs or
  // portable::AttentionParams.
  template <class Args, class T>
  Args attention() const {
    Args args = {};
    args.q = {wide<T>(), int64_t(rows / batch) * 3 * kWidth, 3 * kWidth, kHeadDim};
    args.k = args.q;
    args.v = args.q;
    args.k.data += kWidth;
    args.v.data += 2 * kWidth;
    args.out = narrow<T>();
    args.batch = batch;
    args.seq = rows / batch;
    args.causal = causal;
    args.heads = kHeads;
    args.head_dim = kHeadDim;
    args.scale = kScale;
    return args;
  }
};

}  // namespace gpt2::leetgpu
