// Counts a step, and copies its hyper-parameters with its bias corrections. One thread does it all.

#include "common/launch.cuh"
#include "embedding/backward/step.cuh"

namespace serrate::embedding {

struct StepArgs {  // [rust]
  const Step* settings;
  int64_t* count;
  Step* step;
};

namespace {

__global__ void step_kernel(const StepArgs args) {
  Step step = *args.settings;
  const double count = ++*args.count;
  step.unbias1 = 1 / (1 - pow(double{step.beta1}, count));
  step.unbias2 = 1 / (1 - pow(double{step.beta2}, count));
  *args.step = step;
}

}  // namespace

extern "C" cudaError_t serrate_step(const StepArgs& args, cudaStream_t stream) {
  return launch(step_kernel, {1, 1}, stream, args);
}

}  // namespace serrate::embedding
