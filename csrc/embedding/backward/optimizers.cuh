// The optimizers. Each is a type whose `update` changes one TeamRow, which has its summed gradient.
// A whole block calls it, so a reduction over the row must not depend on the row's values.
// `src/embedding/backward/optimizers.rs` has the same arithmetic for the CPU.
#pragma once

#include "embedding/backward/step.cuh"
#include "embedding/tables/team_row.cuh"

namespace serrate::embedding {

constexpr struct {
  __device__ float operator()(const Element& element) const { return element.gradient; }
} kGradient;

constexpr struct {
  __device__ float operator()(const Element& element) const { return element.weight; }
} kWeight;

// Names the states that an optimizer keeps for each row.
template <Extent Momentum1 = Extent::kNone, Extent Momentum2 = Extent::kNone>
struct WithStates {
  static constexpr Extent kExtent1 = Momentum1, kExtent2 = Momentum2;
  static constexpr int kNumParts = 1 + (Momentum1 != Extent::kNone) + (Momentum2 != Extent::kNone);
};

// Stores the gradient in place of the weights, for PyTorch's optimizers. It reads no Step.
struct KeepGradient : WithStates<> {
  template <class Row>
  __device__ static void update(Row& row, const Step&) {
    row.each([](Element& e) { e.weight = e.gradient; });
  }
};

// Leaves the weights alone, and makes the sum of the gradient's squares the row's state.
struct Measure : WithStates<Extent::kPerRow> {
  template <class Row>
  __device__ static void update(Row& row, const Step&) {
    row.momentum = row.sum_of_squares(kGradient);
  }
};

// Without the test, an infinite weight would make its gradient NaN.
template <class Row>
__device__ void add_l2_decay(Row& row, const Step& step) {
  if (step.l2_decay != 0) row.each([&](Element& e) { e.gradient += step.l2_decay * e.weight; });
}

template <class Row>
__device__ void descend(Row& row, float rate) {
  row.each([&](Element& e) { e.weight -= rate * e.gradient; });
}

struct Sgd : WithStates<> {
  template <class Row>
  __device__ static void update(Row& row, const Step& step) {
    add_l2_decay(row, step);
    descend(row, step.learning_rate);
  }
};

struct MomentumSgd : WithStates<Extent::kPerColumn> {
  template <class Row>
  __device__ static void update(Row& row, const Step& step) {
    add_l2_decay(row, step);
    row.each([&](Element& e) {
      e.momentum1 = step.momentum * e.momentum1 + e.gradient;
      e.gradient = step.nesterov != 0 ? e.gradient + step.momentum * e.momentum1 : e.momentum1;
    });
    descend(row, step.learning_rate);
  }
};

struct Adagrad : WithStates<Extent::kPerColumn> {
  template <class Row>
  __device__ static void update(Row& row, const Step& step) {
    add_l2_decay(row, step);
    row.each([&](Element& e) {
      e.momentum1 += e.gradient * e.gradient;
      e.weight -= step.learning_rate * divide(e.gradient, square_root(e.momentum1) + step.eps);
    });
  }
};

struct RowwiseAdagrad : WithStates<Extent::kPerRow> {
  template <class Row>
  __device__ static void update(Row& row, const Step& step) {
    row.momentum += row.mean_square([&](auto& e) { return e.gradient + step.l2_decay * e.weight; });
    const float rate = divide(step.learning_rate, square_root(row.momentum) + step.eps);
    const float kept = 1 - rate * step.l2_decay - step.learning_rate * step.decoupled_decay;
    row.each([&](Element& e) { e.weight = kept * e.weight - rate * e.gradient; });
    if (step.max_norm > 0) {
      const float factor = fminf(divide(step.max_norm, row.norm(kWeight)), 1);
      row.each([&](Element& e) { e.weight *= factor; });
    }
  }
};

// Updates Adam's moments, and replaces the gradient by the direction that they give.
template <bool IsRowwise, class Row>
__device__ void follow_moments(Row& row, const Step& step) {
  const auto blend = [](float beta, float old, float fresh) {
    return beta * old + (1 - beta) * fresh;
  };
  if (IsRowwise) row.momentum = blend(step.beta2, row.momentum, row.mean_square(kGradient));
  row.each([&](Element& e) {
    e.momentum1 = blend(step.beta1, e.momentum1, e.gradient);
    if (!IsRowwise) e.momentum2 = blend(step.beta2, e.momentum2, e.gradient * e.gradient);
    const float spread =
        square_root((IsRowwise ? row.momentum : e.momentum2) * step.unbias2) + step.eps;
    e.gradient = divide(e.momentum1 * step.unbias1, spread) + step.weight_decay * e.weight;
  });
}

// Where the divisor is zero, so is all that the ratio multiplies.
__device__ inline float ratio(float dividend, float divisor) {
  return divisor == 0 ? 0 : divide(dividend, divisor);
}

template <Extent Second>
struct Adam : WithStates<Extent::kPerColumn, Second> {
  template <class Row>
  __device__ static void update(Row& row, const Step& step) {
    add_l2_decay(row, step);
    follow_moments<Second == Extent::kPerRow>(row, step);
    descend(row, step.learning_rate);
  }
};

template <Extent Second>
struct Lamb : WithStates<Extent::kPerColumn, Second> {
  template <class Row>
  __device__ static void update(Row& row, const Step& step) {
    follow_moments<Second == Extent::kPerRow>(row, step);
    const float weight_norm = row.norm(kWeight);
    descend(row, step.learning_rate * ratio(weight_norm, row.norm(kGradient)));
  }
};

struct Lars : WithStates<Extent::kPerColumn> {
  template <class Row>
  __device__ static void update(Row& row, const Step& step) {
    const float weight_norm = row.norm(kWeight);
    const float trust = ratio(weight_norm, row.norm(kGradient) + step.weight_decay * weight_norm);
    const float rate = step.learning_rate * step.eta * trust;
    row.each([&](Element& e) {
      e.momentum1 =
          step.momentum * e.momentum1 + rate * (e.gradient + step.weight_decay * e.weight);
      e.weight -= e.momentum1;
    });
  }
};

// A fused optimizer. `docs/reference/training.md` has the formulas.
enum class OptimType : uint8_t {  // [rust: non_exhaustive]
  kKeepGradient,        // It makes no update, and leaves the gradient to another optimizer.
  kSgd,                 // It has no state.
  kAdagrad,             // It keeps each element's sum of squared gradients.
  kRowwiseAdagrad,      // It keeps one such sum for each row.
  kAdam,                // It keeps both moments of each element.
  kPartialRowwiseAdam,  // It is Adam with one second moment for each row.
  kLamb,                // It is Adam, with each row's step scaled to the row's norm.
  kPartialRowwiseLamb,  // It is LAMB with one second moment for each row.
  kLarsSgd,             // It is SGD with momentum, with each row's step scaled to the row's norm.
  kMomentumSgd,         // It keeps each element's velocity.
};

// Calls `function` with a value of the optimizer's type.
template <class Function>
cudaError_t with_optimizer(OptimType optimizer, Function function) {
  switch (optimizer) {
    case OptimType::kKeepGradient:
      return function(KeepGradient{});
    case OptimType::kSgd:
      return function(Sgd{});
    case OptimType::kAdagrad:
      return function(Adagrad{});
    case OptimType::kRowwiseAdagrad:
      return function(RowwiseAdagrad{});
    case OptimType::kAdam:
      return function(Adam<Extent::kPerColumn>{});
    case OptimType::kPartialRowwiseAdam:
      return function(Adam<Extent::kPerRow>{});
    case OptimType::kLamb:
      return function(Lamb<Extent::kPerColumn>{});
    case OptimType::kPartialRowwiseLamb:
      return function(Lamb<Extent::kPerRow>{});
    case OptimType::kLarsSgd:
      return function(Lars{});
    case OptimType::kMomentumSgd:
      return function(MomentumSgd{});
  }
  return cudaErrorInvalidValue;
}

}  // namespace serrate::embedding
