//! The split module's counterpart for Rust programs. It calls the same ops as the module does.

use std::iter;

use tch::{Device, Tensor};

use super::engine::{Engine, Offsets, TablesConfig, TchBatch, views};
use super::seed::seed_for;
use crate::Error;
use crate::cuda::upload;
use crate::embedding::backward::ops::{PartsArgs, update};
use crate::embedding::backward::{GradientArgs, Hyperparameters, OptimType};
use crate::embedding::tables::Layout;
use crate::error::{Result, ensure};
use crate::torch::tch::{Input, run, unchanged, undeclared};
use crate::torch::{self, DType};

/// Embedding tables that a fused optimizer trains: one call looks up the bags of all features, and
/// one updates the rows that were looked up. A step gives the same bits on every run.
///
/// The tables are not part of autograd's graph. Let the output require a gradient, and hand that
/// gradient to [`backward`](Self::backward):
///
/// ```
/// use serrate::embedding::{Tables, TablesConfig};
/// use tch::{Device, Tensor};
///
/// let mut tables = Tables::new(&[[3, 2], [100, 1]], &TablesConfig::default(), Device::Cpu)?;
/// tables.hyperparameters.learning_rate = 0.5;
///
/// // Two features of two samples.
/// let (ids, offsets) = (Tensor::from_slice(&[0, 2, 2, 99]), Tensor::from_slice(&[0, 2, 3, 3, 4]));
/// let output = tables.forward(&ids, &offsets, None)?.set_requires_grad(true);
/// output.sum(None).backward();
/// tables.backward(&output.grad(), &ids, &offsets, None)?;
///
/// assert_eq!(tables.weights()[0], Tensor::from_slice2(&[[-0.5, -0.5], [0.0, 0.0], [-1.0, -1.0]]));
/// # Ok::<(), serrate::Error>(())
/// ```
#[derive(Debug)]
pub struct Tables {
    /// The next [`backward`](Self::backward) uses these.
    pub hyperparameters: Hyperparameters,
    /// How often [`backward`](Self::backward) has succeeded, for the bias correction of Adam and
    /// LAMB. A checkpoint needs it, beside the weights and the states.
    pub num_steps: u64,
    engine: Engine,
    /// The buffers of the weights, and of each state that the optimizer has.
    parts: Vec<Tensor>,
}

impl Tables {
    /// Makes tables of these `[rows, width]`, with widths from 1 to 8192. They hold zeros until you
    /// write through [`weights`](Self::weights).
    pub fn new(sizes: &[[i64; 2]], config: &TablesConfig, device: Device) -> Result<Self, Error> {
        run("Tables::new", || Self::build(sizes, config, device))
    }

    fn build(sizes: &[[i64; 2]], config: &TablesConfig, device: Device) -> Result<Self> {
        ensure!(
            config.optimizer != OptimType::KeepGradient,
            "optimizer must not be KeepGradient. Use DenseTables"
        );
        let engine = Engine::new(sizes, config, config.optimizer, device)?;
        let parts =
            engine.layout.parts.iter().map(|part| engine.zeros(part)).collect::<Result<_>>()?;
        let mut hyperparameters = Hyperparameters::default();
        if config.optimizer == OptimType::Sgd {
            hyperparameters.momentum = 0.0;
        }
        Ok(Self { hyperparameters, num_steps: 0, engine, parts })
    }

    /// Returns `[B, sum of the features' widths]`, or without pooling, the row of each id.
    ///
    /// Bag `feature * B + sample` has the `indices` from that entry of `offsets` to the next, unless
    /// the batch is [variable](Offsets::variable). The id -1 is padding. `per_sample_weights` has a
    /// factor for each id, and needs pooling.
    pub fn forward<'a>(
        &self,
        indices: &'a Tensor,
        offsets: impl Into<Offsets<'a>>,
        per_sample_weights: Option<&'a Tensor>,
    ) -> Result<Tensor, Error> {
        let batch = TchBatch { indices, offsets: offsets.into(), per_sample_weights };
        run("Tables::forward", || self.engine.forward(&self.parts[0], batch))
    }

    /// Updates each row that [`forward`](Self::forward) reads for the same batch, once, with the sum
    /// of its gradients. It makes the same repairs of bad ids and offsets, and counts none.
    pub fn backward<'a>(
        &mut self,
        grad_output: &Tensor,
        indices: &'a Tensor,
        offsets: impl Into<Offsets<'a>>,
        per_sample_weights: Option<&'a Tensor>,
    ) -> Result<(), Error> {
        let batch = TchBatch { indices, offsets: offsets.into(), per_sample_weights };
        run("Tables::backward", || {
            let config = &self.engine.config;
            let (grad_output, step) = (&grad_output.own("grad_output")?, self.next_step()?);
            let buffers = self.parts.iter().map(|buffer| undeclared(buffer, "a table"));
            let buffers = buffers.collect::<Result<Vec<_>>>()?;
            let parts = PartsArgs {
                dev_weights: &buffers[0],
                uvm_weights: &undeclared(&self.parts[0].f_narrow(0, 0, 0)?, "a table")?,
                dev_momentum1: buffers.get(1),
                uvm_momentum1: None,
                dev_momentum2: buffers.get(2),
                uvm_momentum2: None,
            };
            let seed = seed_for(&buffers[0], DType::F32, config.stochastic_rounding)?;
            self.engine.call(batch, |layout, batch| {
                let (gradient, optimizer) =
                    (GradientArgs { grad_output, step: Some(&step) }, config.optimizer as i64);
                update(
                    layout,
                    batch,
                    gradient,
                    parts,
                    Default::default(),
                    optimizer,
                    seed.as_ref(),
                    None,
                )
            })?;
            self.num_steps = self.num_steps.saturating_add(1);
            Ok(())
        })
    }

    /// Returns the float32 gradient of a pooled lookup's `per_sample_weights`. It reads the rows, so
    /// call it before [`backward`](Self::backward).
    pub fn per_sample_weights_gradient<'a>(
        &self,
        grad_output: &Tensor,
        indices: &'a Tensor,
        offsets: impl Into<Offsets<'a>>,
    ) -> Result<Tensor, Error> {
        let batch = TchBatch { indices, offsets: offsets.into(), per_sample_weights: None };
        run("Tables::per_sample_weights_gradient", || {
            let (grad_output, step) = (&grad_output.own("grad_output")?, self.next_step()?);
            let gradient = GradientArgs { grad_output, step: Some(&step) };
            self.engine.sample_weight_gradients(&self.parts[0], batch, gradient)
        })
    }

    /// Returns a view of each table, to read or to write. An INT8 row has 8 more columns, for its
    /// scale and its bias.
    pub fn weights(&self) -> Vec<Tensor> {
        views(&self.parts[0], &self.engine.layout.parts[0])
    }

    /// Returns a float32 view of each table, for each of the optimizer's states. It has up to two,
    /// and a row-wise one is 1-D.
    pub fn optimizer_states(&self) -> Vec<Vec<Tensor>> {
        let parts = self.parts.iter().zip(&self.engine.layout.parts);
        parts.skip(1).map(|(buffer, part)| views(buffer, part)).collect()
    }

    /// How many ids and offsets the last successful [`forward`](Self::forward) has repaired. Such an
    /// id is padding, and such an offset is clamped. This waits for the GPU.
    pub fn num_faults(&self) -> i64 {
        self.engine.num_faults()
    }

    pub(super) fn that_grow(
        sizes: &[[i64; 2]],
        config: &TablesConfig,
        device: Device,
    ) -> Result<Self> {
        let mut tables = Self::build(sizes, config, device)?;
        tables.engine.can_grow = true;
        Ok(tables)
    }

    pub(super) fn layout(&self) -> &Layout {
        &self.engine.layout
    }

    /// Gives each table this many rows, of which the new ones are zero.
    pub(super) fn grow(&mut self, capacities: &[usize]) -> Result<()> {
        let tables = iter::zip(&self.layout().tables, capacities);
        if tables.clone().all(|(table, &rows)| table.num_rows == rows) {
            return Ok(());
        }
        let sizes: Vec<_> =
            tables.map(|(table, &rows)| [rows as i64, table.dim() as i64]).collect();
        let grown = Self::that_grow(&sizes, &self.engine.config, self.parts[0].device())?;
        let all = |it: &Self| iter::once(it.weights()).chain(it.optimizer_states()).flatten();
        for (old, new) in iter::zip(all(self), all(&grown)) {
            new.f_narrow(0, 0, old.size()[0])?.f_copy_(&old)?;
        }
        (self.engine, self.parts) = (grown.engine, grown.parts);
        Ok(())
    }

    fn next_step(&self) -> Result<torch::Tensor> {
        self.hyperparameters.check_apply_to(self.engine.config.optimizer)?;
        let step = self.hyperparameters.step().numbered(self.num_steps.saturating_add(1) as f64);
        upload::<f32>(bytemuck::cast_slice(&[step]), self.engine.device)
    }
}

unchanged!(Tables);
