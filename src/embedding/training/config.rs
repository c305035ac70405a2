//! What a Rust program chooses for its tables. The names and the defaults are the split module's.

use tch::Kind;

use crate::embedding::backward::{Optimizer, Step};
use crate::embedding::batch::Pooling;
use crate::error::{Result, ensure};

/// What stays the same throughout the life of [`Tables`](super::Tables).
#[derive(Clone, Debug)]
pub struct TablesConfig {
    /// Each feature's table, in any order. With `None`, feature `i` has table `i`.
    pub feature_table_map: Option<Vec<usize>>,
    /// The sum by default.
    pub pooling_mode: PoolingMode,
    /// `Float`, the default, `Half`, `BFloat16`, or `Uint8` for INT8 rows.
    pub weights_kind: Kind,
    /// `Float`, the default, `Half` or `BFloat16`.
    pub output_kind: Kind,
    /// SGD by default.
    pub optimizer: OptimType,
    /// Whether rows narrower than float32 are rounded up or down at random, as they are by default,
    /// so that small updates count on average. The seeds come from libtorch's generator.
    pub stochastic_rounding: bool,
    /// Whether a lookup fails on a bad id or offset, which makes it wait for the GPU. By default
    /// it repairs them, and [counts them](super::Tables::num_faults).
    pub faults_are_fatal: bool,
}

impl Default for TablesConfig {
    fn default() -> Self {
        Self {
            feature_table_map: None,
            pooling_mode: PoolingMode::Sum,
            weights_kind: Kind::Float,
            output_kind: Kind::Float,
            optimizer: OptimType::Sgd,
            stochastic_rounding: true,
            faults_are_fatal: false,
        }
    }
}

/// What a lookup makes of the rows of a bag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PoolingMode {
    /// Their sum.
    Sum,
    /// Their mean, which is zero for an empty bag.
    Mean,
    /// Each is a row of the output, so all tables need one width.
    None,
}

impl PoolingMode {
    pub(super) fn of_kernels(self) -> Pooling {
        match self {
            Self::Sum => Pooling::Sum,
            Self::Mean => Pooling::Mean,
            Self::None => Pooling::None,
        }
    }
}

/// A fused optimizer. `docs/training.md` has the formulas.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OptimType {
    /// Has no state.
    Sgd,
    /// Keeps each element's sum of squared gradients.
    Adagrad,
    /// Keeps one such sum for each row.
    RowwiseAdagrad,
    /// Keeps both moments of each element.
    Adam,
    /// Adam with one second moment for each row.
    PartialRowwiseAdam,
    /// Adam, with each row's step scaled to the row's norm.
    Lamb,
    /// LAMB with one second moment for each row.
    PartialRowwiseLamb,
    /// SGD with momentum, and with each row's step scaled to the row's norm.
    LarsSgd,
}

impl OptimType {
    pub(super) fn of_kernels(self) -> Optimizer {
        match self {
            Self::Sgd => Optimizer::Sgd,
            Self::Adagrad => Optimizer::Adagrad,
            Self::RowwiseAdagrad => Optimizer::RowwiseAdagrad,
            Self::Adam => Optimizer::Adam,
            Self::PartialRowwiseAdam => Optimizer::PartialRowwiseAdam,
            Self::Lamb => Optimizer::Lamb,
            Self::PartialRowwiseLamb => Optimizer::PartialRowwiseLamb,
            Self::LarsSgd => Optimizer::Lars,
        }
    }
}

/// What may change from one step to the next. An optimizer reads only those that name it, and
/// [`backward`](super::Tables::backward) refuses a `weight_decay` or `max_norm` that it would drop.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Hyperparameters {
    /// Of all optimizers. It begins as 0.01.
    pub learning_rate: f64,
    /// Of all optimizers: the limit for each element of the output's gradient. It begins as `None`.
    pub max_gradient: Option<f64>,
    /// Of Adagrad, Adam and LAMB. It begins as 1e-8.
    pub eps: f64,
    /// Of Adam and LAMB. It begins as 0.9.
    pub beta1: f64,
    /// Of Adam and LAMB. It begins as 0.999.
    pub beta2: f64,
    /// Of Adam, LAMB and LARS, and with a mode, of row-wise Adagrad. It begins as 0.
    pub weight_decay: f64,
    /// Of row-wise Adagrad. It begins as `None`, for no decay.
    pub weight_decay_mode: Option<WeightDecayMode>,
    /// Of row-wise Adagrad: if positive, the limit for a row's norm. It begins as 0.
    pub max_norm: f64,
    /// Of LARS. It begins as 0.9.
    pub momentum: f64,
    /// Of LARS. It begins as 0.001.
    pub eta: f64,
}

/// How row-wise Adagrad decays a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WeightDecayMode {
    /// It adds `weight_decay` times the row to the gradient.
    L2,
    /// It takes `learning_rate * weight_decay` times the row off the row.
    Decouple,
}

impl Default for Hyperparameters {
    fn default() -> Self {
        Self {
            learning_rate: 0.01,
            max_gradient: None,
            eps: 1e-8,
            beta1: 0.9,
            beta2: 0.999,
            weight_decay: 0.0,
            weight_decay_mode: None,
            max_norm: 0.0,
            momentum: 0.9,
            eta: 0.001,
        }
    }
}

impl Hyperparameters {
    /// Refuses a decay or a cap that the optimizer would drop.
    pub(super) fn check_apply_to(&self, optimizer: OptimType) -> Result<()> {
        let Self { weight_decay, weight_decay_mode: mode, max_norm, .. } = *self;
        let decays = match optimizer {
            OptimType::Sgd | OptimType::Adagrad => false,
            OptimType::RowwiseAdagrad => mode.is_some(),
            OptimType::LarsSgd => mode != Some(WeightDecayMode::Decouple),
            _ => mode != Some(WeightDecayMode::L2),
        };
        ensure!(
            decays || weight_decay == 0.0,
            "weight_decay must be 0 for {optimizer:?} with the mode {mode:?}, got {weight_decay}"
        );
        ensure!(
            optimizer == OptimType::RowwiseAdagrad || max_norm <= 0.0,
            "max_norm must be 0 for {optimizer:?}, got {max_norm}"
        );
        Ok(())
    }

    /// The first step has the number 1.
    pub(super) fn step(&self, number: u64) -> Step {
        let weight_decay = self.weight_decay as f32;
        let decay_in = |mode| if self.weight_decay_mode == Some(mode) { weight_decay } else { 0.0 };
        let step = Step {
            learning_rate: self.learning_rate as f32,
            eps: self.eps as f32,
            beta1: self.beta1 as f32,
            beta2: self.beta2 as f32,
            weight_decay,
            l2_decay: decay_in(WeightDecayMode::L2),
            decoupled_decay: decay_in(WeightDecayMode::Decouple),
            momentum: self.momentum as f32,
            eta: self.eta as f32,
            max_norm: self.max_norm as f32,
            max_gradient: self.max_gradient.unwrap_or(f64::INFINITY) as f32,
            unbias1: 1.0,
            unbias2: 1.0,
        };
        step.numbered(number as f64)
    }
}
