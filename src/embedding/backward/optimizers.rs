//! The list of optimizers, and their arithmetic on the CPU.
//! `csrc/embedding/backward/optimizers.cuh` has the same arithmetic.

use super::step::Step;
use crate::cuda;
use crate::embedding::tables::Extent;
use crate::error::{Result, invalid};

cuda::declarations!("embedding/backward/optimizers.cuh");

/// What a module must know of an optimizer.
pub struct OptimizerInfo {
    pub code: OptimType,
    /// This is its name in FBGEMM's `EmbOptimType`, if that has it.
    pub name: &'static str,
    pub states: [Extent; 2],
    /// The names that PyTorch's optimizers have for its states, if they have any.
    pub state_names: Option<&'static [&'static str]>,
    /// Whether it corrects the bias of its moments, and so needs the number of each step.
    pub counts_steps: bool,
}

/// All optimizers, in the order of their codes.
pub const OPTIMIZERS: [OptimizerInfo; 10] = {
    use Extent::{None as Absent, PerColumn, PerRow};
    use OptimType as Type;

    const fn info(
        code: OptimType,
        name: &'static str,
        states: [Extent; 2],
        state_names: Option<&'static [&'static str]>,
    ) -> OptimizerInfo {
        OptimizerInfo {
            code,
            name,
            states,
            state_names,
            counts_steps: !matches!(states[1], Absent),
        }
    }
    const MOMENTS: Option<&[&str]> = Some(&["exp_avg", "exp_avg_sq"]);
    [
        info(Type::KeepGradient, "NONE", [Absent, Absent], None),
        info(Type::Sgd, "EXACT_SGD", [Absent, Absent], Some(&[])),
        info(Type::Adagrad, "EXACT_ADAGRAD", [PerColumn, Absent], Some(&["sum"])),
        info(Type::RowwiseAdagrad, "EXACT_ROWWISE_ADAGRAD", [PerRow, Absent], Some(&["sum"])),
        info(Type::Adam, "ADAM", [PerColumn, PerColumn], MOMENTS),
        info(Type::PartialRowwiseAdam, "PARTIAL_ROWWISE_ADAM", [PerColumn, PerRow], MOMENTS),
        info(Type::Lamb, "LAMB", [PerColumn, PerColumn], MOMENTS),
        info(Type::PartialRowwiseLamb, "PARTIAL_ROWWISE_LAMB", [PerColumn, PerRow], MOMENTS),
        info(Type::LarsSgd, "LARS_SGD", [PerColumn, Absent], None),
        info(Type::MomentumSgd, "MOMENTUM_SGD", [PerColumn, Absent], Some(&["momentum_buffer"])),
    ]
};

/// A row in float32. A state has a value for each column, one for the whole row, or none.
pub struct RowState<'a> {
    pub gradient: &'a mut [f32],
    pub weights: &'a mut [f32],
    pub momentum1: &'a mut [f32],
    pub momentum2: &'a mut [f32],
}

impl OptimType {
    pub(crate) fn info(self) -> &'static OptimizerInfo {
        OPTIMIZERS.iter().find(|info| info.code == self).expect("every optimizer is listed")
    }

    pub(super) fn of(code: i64) -> Result<Self> {
        let found = OPTIMIZERS.iter().find(|info| info.code as i64 == code);
        let error = || invalid!("optimizer must be below {}, got {code}", OPTIMIZERS.len());
        found.map(|info| info.code).ok_or_else(error)
    }

    #[inline(always)]
    pub(super) fn update(self, mut row: RowState, step: &Step) {
        match self {
            Self::KeepGradient => row.weights.copy_from_slice(row.gradient),
            Self::Sgd => row.sgd(step),
            Self::MomentumSgd => row.momentum_sgd(step),
            Self::Adagrad => row.adagrad(step),
            Self::RowwiseAdagrad => row.rowwise_adagrad(step),
            Self::Adam | Self::PartialRowwiseAdam => row.adam(step),
            Self::Lamb | Self::PartialRowwiseLamb => row.lamb(step),
            Self::LarsSgd => row.lars(step),
        }
    }
}

impl RowState<'_> {
    #[inline(always)]
    fn descend(&mut self, kept: f32, rate: f32) {
        self.weights.iter_mut().zip(&*self.gradient).for_each(|(w, g)| *w = kept * *w - rate * g);
    }

    #[inline(always)]
    fn decay_gradient(&mut self, decay: f32) {
        self.gradient.iter_mut().zip(&*self.weights).for_each(|(g, w)| *g += decay * w);
    }

    /// Without the test, an infinite weight would make its gradient NaN.
    #[inline(always)]
    fn add_l2_decay(&mut self, step: &Step) {
        if step.l2_decay != 0.0 {
            self.decay_gradient(step.l2_decay);
        }
    }

    #[inline(always)]
    fn sgd(&mut self, step: &Step) {
        self.add_l2_decay(step);
        self.descend(1.0, step.learning_rate);
    }

    #[inline(always)]
    fn momentum_sgd(&mut self, step: &Step) {
        self.add_l2_decay(step);
        for (g, velocity) in self.gradient.iter_mut().zip(&mut *self.momentum1) {
            *velocity = step.momentum * *velocity + *g;
            *g = if step.nesterov != 0.0 { *g + step.momentum * *velocity } else { *velocity };
        }
        self.descend(1.0, step.learning_rate);
    }

    #[inline(always)]
    fn adagrad(&mut self, step: &Step) {
        self.add_l2_decay(step);
        for (g, sum) in self.gradient.iter_mut().zip(&mut *self.momentum1) {
            *sum += *g * *g;
            *g /= sum.sqrt() + step.eps;
        }
        self.descend(1.0, step.learning_rate);
    }

    #[inline(always)]
    fn rowwise_adagrad(&mut self, step: &Step) {
        self.decay_gradient(step.l2_decay);
        self.momentum1[0] += mean_square(self.gradient);
        let rate = step.learning_rate / (self.momentum1[0].sqrt() + step.eps);
        self.descend(1.0 - step.learning_rate * step.decoupled_decay, rate);
        if step.max_norm > 0.0 {
            let factor = (step.max_norm / norm(self.weights)).min(1.0);
            self.weights.iter_mut().for_each(|w| *w *= factor);
        }
    }

    /// Updates Adam's moments, and replaces the gradient by the direction that they give.
    #[inline(always)]
    fn follow_moments(&mut self, step: &Step) {
        let blend = |beta: f32, old: &mut f32, fresh: f32| {
            *old = beta * *old + (1.0 - beta) * fresh;
            *old
        };
        let spread = |old: &mut f32, square| {
            (blend(step.beta2, old, square) * step.unbias2).sqrt() + step.eps
        };
        let mean = |old: &mut f32, g| blend(step.beta1, old, g) * step.unbias1;
        if let [second] = self.momentum2 {
            let spread = spread(second, mean_square(self.gradient));
            let columns = self.gradient.iter_mut().zip(&mut *self.momentum1);
            columns.for_each(|(g, first)| *g = mean(first, *g) / spread);
        } else {
            let columns =
                self.gradient.iter_mut().zip(&mut *self.momentum1).zip(&mut *self.momentum2);
            columns.for_each(|((g, first), second)| *g = mean(first, *g) / spread(second, *g * *g));
        }
        self.decay_gradient(step.weight_decay);
    }

    #[inline(always)]
    fn adam(&mut self, step: &Step) {
        self.add_l2_decay(step);
        self.follow_moments(step);
        self.descend(1.0, step.learning_rate);
    }

    #[inline(always)]
    fn lamb(&mut self, step: &Step) {
        self.follow_moments(step);
        self.descend(1.0, step.learning_rate * ratio(norm(self.weights), norm(self.gradient)));
    }

    #[inline(always)]
    fn lars(&mut self, step: &Step) {
        let weight_norm = norm(self.weights);
        let trust = ratio(weight_norm, norm(self.gradient) + step.weight_decay * weight_norm);
        let rate = step.learning_rate * step.eta * trust;
        self.decay_gradient(step.weight_decay);
        for (g, velocity) in self.gradient.iter_mut().zip(&mut *self.momentum1) {
            *velocity = step.momentum * *velocity + rate * *g;
            *g = *velocity;
        }
        self.descend(1.0, 1.0);
    }
}

/// Where the divisor is zero, so is all that the ratio multiplies.
fn ratio(dividend: f32, divisor: f32) -> f32 {
    if divisor == 0.0 { 0.0 } else { dividend / divisor }
}

/// Keeps several sums, since the compiler may not split one by itself.
#[inline(always)]
pub fn dot(left: &[f32], right: &[f32]) -> f32 {
    let ((left, left_rest), (right, right_rest)) = (left.as_chunks::<8>(), right.as_chunks::<8>());
    let mut sums = [0.0; 8];
    let mut add = |left: &[f32], right: &[f32]| {
        sums.iter_mut().zip(left).zip(right).for_each(|((sum, a), b)| *sum += a * b);
    };
    left.iter().zip(right).for_each(|(left, right)| add(left, right));
    add(left_rest, right_rest);
    sums.iter().sum()
}

#[inline(always)]
fn mean_square(values: &[f32]) -> f32 {
    dot(values, values) / values.len() as f32
}

#[inline(always)]
fn norm(values: &[f32]) -> f32 {
    dot(values, values).sqrt()
}
