// The hyper-parameters of one step. They live on the device, so that a CUDA graph sees new ones.
#pragma once

namespace serrate::embedding {

// Exported programs hold these floats, so their order is part of the stored format.
struct Step {  // [rust: Pod]
  float learning_rate;
  float eps;
  float beta1;
  float beta2;
  float weight_decay;     // Adam, LAMB and LARS use this decay.
  float l2_decay;         // SGD, Adagrad and Adam add so much of the weights to the gradient.
  float decoupled_decay;  // Row-wise Adagrad uses this one.
  float momentum;
  float eta;
  float max_norm;      // Zero means no limit.
  float max_gradient;  // Infinity means no limit.
  float unbias1;       // This is 1 / (1 - beta1^step).
  float unbias2;
  float nesterov;  // It is 1 for Nesterov's momentum, and else 0.
};

}  // namespace serrate::embedding
