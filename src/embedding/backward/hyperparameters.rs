//! The hyper-parameters of the fused optimizers, for Python and for Rust programs.

use super::optimizers::OptimType;
use super::step::Step;
use crate::error::{Result, ensure, invalid};

/// What may change from one step to the next. An optimizer reads only those that name it. A step
/// refuses a `weight_decay` or `max_norm` that its optimizer would drop, and a `momentum` with SGD.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Hyperparameters {
    /// Every optimizer reads it. It begins as 0.01.
    pub learning_rate: f64,
    /// Every optimizer clamps each element of the output's gradient to this. It begins as `None`.
    pub max_gradient: Option<f64>,
    /// Adagrad, Adam and LAMB read it. It begins as 1e-8.
    pub eps: f64,
    /// Adam and LAMB read it. It begins as 0.9.
    pub beta1: f64,
    /// Adam and LAMB read it. It begins as 0.999.
    pub beta2: f64,
    /// Adam, LAMB and LARS read it, and so does row-wise Adagrad if it has a mode. It begins as 0.
    pub weight_decay: f64,
    /// Row-wise Adagrad reads it. It begins as `None`, for no decay.
    pub weight_decay_mode: Option<WeightDecayMode>,
    /// If it is positive, row-wise Adagrad caps a row's norm at this. It begins as 0.
    pub max_norm: f64,
    /// LARS and SGD with momentum read it. It begins as 0.9, but as 0 for plain SGD.
    pub momentum: f64,
    /// LARS reads it. It begins as 0.001.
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
    /// Refuses a setting that would change the update if the optimizer's formula had it.
    pub(crate) fn check_apply_to(&self, optimizer: OptimType) -> Result<()> {
        use WeightDecayMode::{Decouple, L2};

        let Self { weight_decay, weight_decay_mode: mode, max_norm, momentum, .. } = *self;
        let name = optimizer.info().name;
        let modes = match optimizer {
            OptimType::KeepGradient
            | OptimType::Sgd
            | OptimType::MomentumSgd
            | OptimType::Adagrad => None,
            OptimType::RowwiseAdagrad => Some([Some(L2), Some(Decouple)]),
            OptimType::LarsSgd => Some([None, Some(L2)]),
            _ => Some([None, Some(Decouple)]),
        };
        let name_of = |mode: Option<WeightDecayMode>| match mode {
            Some(mode) => format!("{mode:?}").to_uppercase(),
            None => "NONE".into(),
        };
        match modes {
            _ if weight_decay == 0.0 => {}
            Some(modes @ [first, second]) => ensure!(
                modes.contains(&mode),
                "{name} applies weight_decay={weight_decay:?} only with the weight_decay_mode {} or \
                 {}, got {}",
                name_of(first),
                name_of(second),
                name_of(mode)
            ),
            None => {
                return Err(invalid!(
                    "{name} has no weight decay, got weight_decay={weight_decay:?}. Leave it out, or \
                     use ADAM, or EXACT_ROWWISE_ADAGRAD with a weight_decay_mode"
                ));
            }
        }
        ensure!(
            optimizer != OptimType::Sgd || momentum == 0.0,
            "{name} has no momentum, got momentum={momentum:?}. Leave it out, or use LARS_SGD"
        );
        ensure!(
            optimizer == OptimType::RowwiseAdagrad || max_norm <= 0.0,
            "{name} caps no norm, got max_norm={max_norm:?}. Leave it out, or use \
             EXACT_ROWWISE_ADAGRAD"
        );
        Ok(())
    }

    /// The step that has no bias corrections yet.
    pub(crate) fn step(&self) -> Step {
        let weight_decay = self.weight_decay as f32;
        let decay_in = |mode| if self.weight_decay_mode == Some(mode) { weight_decay } else { 0.0 };
        Step {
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
            nesterov: 0.0,
        }
    }
}
