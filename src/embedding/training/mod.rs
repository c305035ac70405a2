//! The split module's counterpart for Rust programs. It calls the same ops as the module does.

mod config;
mod layout;

pub use config::{Hyperparameters, OptimType, PoolingMode, TablesConfig, WeightDecayMode};
use tch::{Device, Kind, Tensor};

use self::layout::{Layout, Part};
use super::backward::{self, Extent, NUM_PARTS};
use super::format::Format;
use super::lookup;
use super::seed::seed_for;
use crate::Error;
use crate::cuda::upload;
use crate::error::{Result, ensure, invalid};
use crate::torch::tch::{Input, Output, run, unchanged, undeclared};
use crate::torch::{self, DType};

/// The forward pass always counts faults or fails on them, so a bad id is padding.
const REPORTS_FAULTS: bool = true;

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
    /// Those of the next [`backward`](Self::backward).
    pub hyperparameters: Hyperparameters,
    /// How often [`backward`](Self::backward) has succeeded, for the bias correction of Adam and
    /// LAMB. A checkpoint needs it, beside the weights and the states.
    pub num_steps: u64,
    config: TablesConfig,
    /// FBGEMM's code for it.
    output_dtype: i64,
    /// The weights, and the two states.
    parts: [Part; NUM_PARTS],
    layout: Layout,
    num_faults: Tensor,
    /// The lookup counts faults only if it has one of these to set.
    alarm: Tensor,
}

impl Tables {
    /// Tables of these `[rows, width]`, with widths from 1 to 8192. They hold zeros until you write
    /// through [`weights`](Self::weights).
    pub fn new(sizes: &[[i64; 2]], config: &TablesConfig, device: Device) -> Result<Self, Error> {
        run("Tables::new", || {
            let pooling = config.pooling_mode.of_kernels();
            let sizes = layout::checked_sizes(sizes, pooling)?;
            let table_of = layout::checked_map(config.feature_table_map.as_deref(), sizes.len())?;
            let output_dtype = code_of(config.output_kind)?;
            // So that libtorch explains a device that it lacks, and numbers the one that it has.
            let model = Tensor::f_empty([0], (config.weights_kind, device))?.own("device")?;
            let format = Format::of("weights_kind", &model, Format::TRAINABLE)?;

            let device = model.device();
            let part = |format, extent| Part::zeros(&sizes, format, extent, device);
            let [first, second] = config.optimizer.of_kernels().states();
            let weights = part(format, Extent::PerColumn)?;
            let parts = [weights, part(Format::F32, first)?, part(Format::F32, second)?];
            let counter = || torch::Tensor::zeros(&[1], DType::I64, device).map(Output::into_tch);
            Ok(Self {
                hyperparameters: Hyperparameters::default(),
                num_steps: 0,
                config: config.clone(),
                output_dtype,
                layout: Layout::new(&sizes, &table_of, pooling, &parts, device)?,
                parts,
                num_faults: counter()?,
                alarm: counter()?,
            })
        })
    }

    /// Returns `[B, sum of the features' widths]`, or without pooling, the row of each id.
    ///
    /// Bag `feature * B + sample` has the `indices` from that entry of `offsets` to the next. The
    /// id -1 is padding. `per_sample_weights` has a factor for each id, and needs pooling.
    pub fn forward(
        &self,
        indices: &Tensor,
        offsets: &Tensor,
        per_sample_weights: Option<&Tensor>,
    ) -> Result<Tensor, Error> {
        run("Tables::forward", || {
            let [on_device, on_host] = &self.parts[0].buffers()?;
            lookup::module::forward(
                on_device,
                on_host,
                &self.layout.features.own("features")?,
                &self.layout.shape,
                &indices.own("indices")?,
                &offsets.own("offsets")?,
                &[],
                self.factors(per_sample_weights)?.as_ref(),
                self.output_dtype,
                0,
                None,
                self.config.faults_are_fatal,
                &*undeclared(&self.num_faults, "num_faults")?,
                Some(&undeclared(&self.alarm, "alarm")?),
                &[],
            )
        })
    }

    /// Updates each row that [`forward`](Self::forward) reads for the same batch, once, with the sum
    /// of its gradients. It repairs bad ids and offsets in silence.
    pub fn backward(
        &mut self,
        grad_output: &Tensor,
        indices: &Tensor,
        offsets: &Tensor,
        per_sample_weights: Option<&Tensor>,
    ) -> Result<(), Error> {
        run("Tables::backward", || {
            self.hyperparameters.check_apply_to(self.config.optimizer)?;
            let [weights, first, second] = self.parts.each_ref().map(Part::buffers);
            let weights = weights?;
            backward::ops::update(
                &grad_output.own("grad_output")?,
                Some(&self.next_step(weights[0].device())?),
                &self.layout.tables.own("tables")?,
                &self.layout.features.own("features")?,
                &self.layout.shape,
                &indices.own("indices")?,
                &offsets.own("offsets")?,
                &[],
                REPORTS_FAULTS,
                self.factors(per_sample_weights)?.as_ref(),
                self.config.optimizer.of_kernels() as i64,
                &weights,
                &first?,
                &second?,
                &[],
                seed_for(&weights[0], DType::F32, self.config.stochastic_rounding)?.as_ref(),
                None,
            )?;
            self.num_steps = self.num_steps.saturating_add(1);
            Ok(())
        })
    }

    /// The float32 gradient of a pooled lookup's `per_sample_weights`. It reads the rows, so call it
    /// before [`backward`](Self::backward).
    pub fn per_sample_weights_gradient(
        &self,
        grad_output: &Tensor,
        indices: &Tensor,
        offsets: &Tensor,
    ) -> Result<Tensor, Error> {
        run("Tables::per_sample_weights_gradient", || {
            self.check_is_pooled()?;
            let weights = self.parts[0].buffers()?;
            backward::ops::sample_weight_gradients(
                &grad_output.own("grad_output")?,
                Some(&self.next_step(weights[0].device())?),
                &self.layout.tables.own("tables")?,
                &self.layout.features.own("features")?,
                &self.layout.shape,
                &indices.own("indices")?,
                &offsets.own("offsets")?,
                &[],
                REPORTS_FAULTS,
                &weights,
                &[],
                None,
            )
        })
    }

    /// A view of each table, to read or to write. An INT8 row has 8 more columns, for its scale and
    /// its bias.
    pub fn weights(&self) -> Vec<Tensor> {
        self.parts[0].views()
    }

    /// For each of the optimizer's states, of which there are up to two, a float32 view for each
    /// table. A row-wise state is 1-D.
    pub fn optimizer_states(&self) -> Vec<Vec<Tensor>> {
        self.parts[1..].iter().map(Part::views).filter(|views| !views.is_empty()).collect()
    }

    /// How many ids and offsets the last successful [`forward`](Self::forward) has repaired. Such an
    /// id is padding, and such an offset is clamped. This waits for the GPU.
    pub fn num_faults(&self) -> i64 {
        self.num_faults.int64_value(&[0])
    }

    fn next_step(&self, device: torch::Device) -> Result<torch::Tensor> {
        let step = [self.hyperparameters.step(self.num_steps.saturating_add(1))];
        upload::<f32>(bytemuck::cast_slice(&step), device)
    }

    fn factors(&self, per_sample_weights: Option<&Tensor>) -> Result<Option<torch::Tensor>> {
        per_sample_weights.map_or(Ok(()), |_| self.check_is_pooled())?;
        per_sample_weights.own("per_sample_weights")
    }

    fn check_is_pooled(&self) -> Result<()> {
        ensure!(
            self.config.pooling_mode != PoolingMode::None,
            "per_sample_weights need pooling, but pooling_mode is None"
        );
        Ok(())
    }
}

unchanged!(Tables);

fn code_of(output_kind: Kind) -> Result<i64> {
    match output_kind {
        Kind::Float => Ok(0),
        Kind::Half => Ok(1),
        Kind::BFloat16 => Ok(5),
        _ => Err(invalid!("output_kind must be Float, Half or BFloat16, got {output_kind:?}")),
    }
}
