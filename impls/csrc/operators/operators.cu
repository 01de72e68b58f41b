// The fused operators that lie between a Llama block's GEMMs, for every card and storage type. They compute in fp32.
#include "add_rms_norm.cuh"
#include "masked_softmax.cuh"
#include "rope.cuh"
#include "swiglu.cuh"

template <class Args>
static cudaError_t run(const Args& args) {
  return args.aligned ? gpt2::operators::run<true>(args) : gpt2::operators::run<false>(args);
}

extern "C" int add_rms_norm(const RmsNormArgs* args) { return run(*args); }
extern "C" int rope(const RopeArgs* args) { return run(*args); }
extern "C" int swiglu(const SwigluArgs* args) { return run(*args); }
extern "C" int masked_softmax(const SoftmaxArgs* args) { return run(*args); }
