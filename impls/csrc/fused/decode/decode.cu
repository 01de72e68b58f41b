// One new token a row through the whole block, in one launch.
//
// The work is a chain of five waits, and the 14 MB of weights must not lengthen any. So every CTA has one share of one
// stage, loads its weights into registers as soon as it starts, and then waits at its stage's gate. The card holds
// about three stages' CTAs, so loading runs two stages ahead, and with dependent launch on into the next block. CTAs
// are numbered by stage, which is the order in which the hardware starts them, so none waits for one that has no room.
#include <algorithm>

#include "../trace.cuh"
#include "attention.cuh"

namespace gpt2::fused::decode {

struct Stages {
  static constexpr int kCount = 5, kCtasPerSm = 2;
  Product<32, 3, Ending::kNorm> qkv;
  CachedAttention attention;
  Product<16, 3, Ending::kResidual, Attended> proj;  // few CTAs, since each merges all the parts
  Product<32, 3, Ending::kNormGelu> fc;
  Product<8, 12, Ending::kMarkedResidual> out;
  Gate gates[kCount - 1];  // gate i follows stage i
  int first_cta[kCount + 1];
  size_t workspace_bytes = 0;

  explicit Stages(const DecodeArgs& args) {
    const auto take = [&](auto element, size_t count) {
      const auto address = reinterpret_cast<uintptr_t>(args.call.workspace) + workspace_bytes;
      workspace_bytes += round_up(count * sizeof(element), sizeof(Counter));
      return reinterpret_cast<decltype(element)*>(address);
    };
    const int rows = args.batch, width = args.width, heads = rows * args.heads;
    const int splits = std::clamp(sm_count() / heads, 1, std::min(kMostSplits, ceil_div(args.capacity, 128)));
    Counter* const counters = take(Counter{}, kCount - 1);
    Operand *const mixed = take(Operand{}, rows * 3 * width), *const hidden = take(Operand{}, rows * args.inner);
    Storage* const stream = take(Storage{}, rows * width);
    const Attended attended = {take(Operand{}, rows * width), take(Part{}, splits > 1 ? heads * splits : 0), splits};
    const Packed first_layer = {args.mlp, width, args.inner};

    qkv = {{args.x}, {args.qkv, width, 3 * width}, mixed, nullptr, rows, args.eps};
    attention = {mixed,    args.k, args.v,     args.past,     args.start,         args.length,
                 attended, rows,   args.heads, args.capacity, args.scale * kLog2e};
    proj = {attended, {args.proj, width, width}, stream, args.x, rows};
    fc = {{stream}, first_layer, hidden, nullptr, rows, args.eps};
    out = {{hidden}, first_layer.following(), args.out, stream, rows};

    const int ctas[kCount] = {qkv.ctas(), attention.ctas(), proj.ctas(), fc.ctas(), out.ctas()};
    first_cta[0] = 0;
    for (int i = 0; i < kCount; ++i) {
      first_cta[i + 1] = first_cta[i] + ctas[i];
      if (i) gates[i - 1] = {counters + i - 1, ctas[i - 1], ctas[i]};
    }
  }

  // Does this CTA's work if it belongs to `stage`.
  template <int kNumber, class Stage>
  __device__ __forceinline__ bool serve(const Stage& stage) const {
    if (blockIdx.x >= first_cta[kNumber + 1]) return false;
    const int cta = blockIdx.x - first_cta[kNumber];
    Stopwatch stopwatch(threadIdx.x == 0, 0, kNumber);
    constexpr bool kMarks = kNumber > 0 && kNumber < kCount - 1;  // the first stage has no time to spare for it
    const auto ready = [&] {
      ptx::await_inputs();
      if (kNumber == 0 && cta == 0) {
        for (const Gate& gate : gates) gate.arm();
      }
      if constexpr (kMarks) stage.mark(cta), gates[kNumber].release();
      if constexpr (kNumber > 0) gates[kNumber - 1].await();
      stopwatch.start();
    };
    const auto near = [&] {
      if constexpr (kMarks) gates[kNumber].arrive();
    };
    stage.run(portable::dynamic_shared<typename Stage::Memory>(), cta, ready, near);
    if constexpr (kNumber == 0) gates[0].release(), gates[0].arrive();
    stopwatch.stop(0, cta);
    if constexpr (kNumber > 0) gates[kNumber - 1].leave();
    return true;
  }
};

__global__ void __launch_bounds__(kCtaThreads, Stages::kCtasPerSm) decode_block(const __grid_constant__ Stages stages) {
  ptx::release_dependents();
  stages.serve<0>(stages.qkv) || stages.serve<1>(stages.attention) || stages.serve<2>(stages.proj) ||
      stages.serve<3>(stages.fc) || stages.serve<4>(stages.out);
}

}  // namespace gpt2::fused::decode

using namespace gpt2::fused::decode;

extern "C" size_t decode_token_workspace_bytes(const DecodeArgs* args) { return Stages(*args).workspace_bytes; }

extern "C" int decode_token(const DecodeArgs* args) {
  const Stages stages(*args);
  const gpt2::Launch how = {unsigned(stages.first_cta[Stages::kCount]), kCtaThreads, args->call.stream};
  constexpr int kSharedBytes = std::max(sizeof(decltype(Stages::qkv)::Memory), sizeof(decltype(Stages::out)::Memory));
  return gpt2::launch<decode_block, kSharedBytes>(how, stages);
}
