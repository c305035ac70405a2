//! The dense module's counterpart for Rust programs.

use tch::nn::Path;
use tch::{Device, Kind, Tensor};

use super::engine::{Engine, Offsets, TablesConfig, TchBatch, views};
use crate::Error;
use crate::embedding::backward::ops::dense_gradient;
use crate::embedding::backward::{GradientArgs, OptimType};
use crate::error::{Result, ensure};
use crate::torch::tch::{Input, Output, run, unchanged};

/// Embedding tables in one flat variable of a `VarStore`, which any of tch's optimizers trains.
///
/// Let the output require a gradient, and hand that gradient to [`backward`](Self::backward):
///
/// ```
/// use serrate::embedding::{DenseTables, TablesConfig};
/// use tch::nn::{OptimizerConfig, Sgd, VarStore};
/// use tch::{Device, Tensor};
///
/// let variables = VarStore::new(Device::Cpu);
/// let tables = DenseTables::new(&variables.root(), &[[3, 2]], &TablesConfig::default())?;
/// let mut optimizer = Sgd::default().build(&variables, 0.5)?;
/// let before = tables.weights()[0].copy();
///
/// let (ids, offsets) = (Tensor::from_slice(&[2, 2]), Tensor::from_slice(&[0, 2]));
/// let output = tables.forward(&ids, &offsets, None)?.set_requires_grad(true);
/// output.sum(None).backward();
/// tables.backward(&output.grad(), &ids, &offsets, None)?;
/// optimizer.step();
///
/// assert_eq!(tables.weights()[0].get(2), before.get(2) - 1.0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct DenseTables {
    engine: Engine,
    device: Device,
    weights: Tensor,
}

impl DenseTables {
    /// Makes tables of these `[rows, width]` as the variable `weights` under `path`, with standard
    /// normal values. Their kind must be a float.
    ///
    /// The variable must keep its kind and its device. After `VarStore::half` or `set_device` has
    /// changed either, every lookup fails.
    pub fn new(path: &Path, sizes: &[[i64; 2]], config: &TablesConfig) -> Result<Self, Error> {
        run("DenseTables::new", || {
            let TablesConfig { optimizer, weights_kind: kind, .. } = *config;
            ensure!(
                matches!(optimizer, OptimType::KeepGradient | OptimType::Sgd),
                "dense tables have no fused optimizer, got {optimizer:?}. Use Tables, or one of tch's"
            );
            ensure!(
                matches!(kind, Kind::Float | Kind::Half | Kind::BFloat16),
                "weights_kind must be Float, Half or BFloat16, got {kind:?}"
            );
            let engine = Engine::new(sizes, config, OptimType::KeepGradient, path.device())?;
            let values = engine.zeros(&engine.layout.parts[0])?.f_normal_(0.0, 1.0)?;
            Ok(Self { engine, device: values.device(), weights: path.add("weights", values, true) })
        })
    }

    /// Looks up a batch, as [`Tables::forward`](super::Tables::forward) does.
    pub fn forward<'a>(
        &self,
        indices: &'a Tensor,
        offsets: impl Into<Offsets<'a>>,
        per_sample_weights: Option<&'a Tensor>,
    ) -> Result<Tensor, Error> {
        let batch = TchBatch { indices, offsets: offsets.into(), per_sample_weights };
        run("DenseTables::forward", || self.engine.forward(self.variable()?, batch))
    }

    /// Adds the tables' gradient for this batch to their variable's, unless that is frozen.
    pub fn backward<'a>(
        &self,
        grad_output: &Tensor,
        indices: &'a Tensor,
        offsets: impl Into<Offsets<'a>>,
        per_sample_weights: Option<&'a Tensor>,
    ) -> Result<(), Error> {
        let batch = TchBatch { indices, offsets: offsets.into(), per_sample_weights };
        run("DenseTables::backward", || {
            if !self.weights.requires_grad() {
                return Ok(());
            }
            let output = GradientArgs { grad_output: &grad_output.own("grad_output")?, step: None };
            let weights = self.variable()?.f_detach()?.own("weights")?;
            let gradient = self
                .engine
                .call(batch, |layout, batch| dense_gradient(layout, batch, output, &weights))?;
            // tch cannot set a gradient, so autograd adds it: the gradient of `sum(w * g)` is `g`.
            tch::with_grad(|| self.weights.f_mul(&gradient.into_tch())?.f_sum(None)?.f_backward())?;
            Ok(())
        })
    }

    /// Returns the float32 gradient of a pooled lookup's `per_sample_weights`. It reads the rows, so
    /// call it before the optimizer's step.
    pub fn per_sample_weights_gradient<'a>(
        &self,
        grad_output: &Tensor,
        indices: &'a Tensor,
        offsets: impl Into<Offsets<'a>>,
    ) -> Result<Tensor, Error> {
        let batch = TchBatch { indices, offsets: offsets.into(), per_sample_weights: None };
        run("DenseTables::per_sample_weights_gradient", || {
            let gradient =
                GradientArgs { grad_output: &grad_output.own("grad_output")?, step: None };
            self.engine.sample_weight_gradients(self.variable()?, batch, gradient)
        })
    }

    /// Returns a detached view of each table, to read or to write.
    pub fn weights(&self) -> Vec<Tensor> {
        views(&self.weights.detach(), &self.engine.layout.parts[0])
    }

    /// How many ids and offsets the last successful [`forward`](Self::forward) has repaired.
    pub fn num_faults(&self) -> i64 {
        self.engine.num_faults()
    }

    /// The `VarStore` can convert or move the variable, which the layout does not follow.
    fn variable(&self) -> Result<&Tensor> {
        let (kind, device) = (self.engine.config.weights_kind, self.device);
        let (new_kind, new_device) = (self.weights.f_kind()?, self.weights.device());
        ensure!(
            (new_kind, new_device) == (kind, device),
            "the variable must stay {kind:?} on {device:?}, got {new_kind:?} on {new_device:?}. \
             Choose weights_kind and the VarStore's device before you make the tables"
        );
        Ok(&self.weights)
    }
}

unchanged!(DenseTables);
