//! `serrate._native.embedding`, from which Python's modules get their layout, the optimizers and
//! the constants.

#[pyo3::pymodule]
pub mod embedding {
    use std::collections::HashMap;
    use std::mem::offset_of;

    use pyo3::exceptions::{PyAssertionError, PyValueError};
    use pyo3::prelude::*;

    use crate::common::divisor::Divisor;
    use crate::embedding::backward::{
        Hyperparameters, OPTIMIZERS, OptimType, Step, WeightDecayMode,
    };
    use crate::embedding::cache::tags;
    use crate::embedding::keyed;
    use crate::embedding::lookup::plan::{self, Depth, Forced};
    use crate::embedding::tables::{
        self, Format, Layout, Location, Packing, ServedFormat, StateSpec, TableSpec,
    };
    use crate::error::{Error, Result, invalid};

    #[pymodule_export]
    const DESCRIPTOR_WORDS: usize = tables::DESCRIPTOR_WORDS;
    #[pymodule_export]
    const RANGE_BYTES: usize = tables::RANGE_BYTES;
    #[pymodule_export]
    const SERVED_RANGE_BYTES: usize = tables::SERVED_RANGE_BYTES;
    #[pymodule_export]
    const MAX_DIM: usize = tables::MAX_DIM;
    #[pymodule_export]
    const MAX_KEYED_ENTRIES: usize = keyed::tables::MAX_ENTRIES;
    #[pymodule_export]
    const WAYS: usize = tags::WAYS;
    #[pymodule_export]
    const MAX_SETS: usize = tags::MAX_SETS;
    #[pymodule_export]
    const STEP_LEN: usize = Step::LEN;
    /// These two are positions among the floats of a step.
    #[pymodule_export]
    const LEARNING_RATE: usize = offset_of!(Step, learning_rate) / size_of::<f32>();
    #[pymodule_export]
    const MAX_GRADIENT: usize = offset_of!(Step, max_gradient) / size_of::<f32>();

    /// The fields of Python's `OptimizerKind`.
    #[derive(IntoPyObject)]
    struct OptimizerKind {
        code: u8,
        state_names: Option<&'static [&'static str]>,
        counts_steps: bool,
    }

    /// Returns every optimizer, by its name.
    #[pyfunction]
    fn optimizers() -> HashMap<&'static str, OptimizerKind> {
        HashMap::from_iter(OPTIMIZERS.iter().map(|info| {
            let (state_names, counts_steps) = (info.state_names, info.counts_steps);
            (info.name, OptimizerKind { code: info.code as u8, state_names, counts_steps })
        }))
    }

    fn optimizer_named(name: &str) -> Result<OptimType> {
        let info = OPTIMIZERS.iter().find(|info| info.name == name);
        info.map(|info| info.code).ok_or_else(|| invalid!("serrate has no optimizer {name}"))
    }

    /// The attributes of FBGEMM's `OptimizerArgs` that our optimizers read.
    #[derive(FromPyObject)]
    struct OptimizerArgs {
        #[pyo3(from_py_with = PyAnyMethods::is_truthy)]
        gradient_clipping: bool,
        max_gradient: f64,
        max_norm: f64,
        eps: f64,
        beta1: f64,
        beta2: f64,
        weight_decay: f64,
        weight_decay_mode: usize,
        eta: f64,
        momentum: f64,
    }

    /// Returns the floats of a step, or raises for a setting that the optimizer would drop.
    #[pyfunction]
    fn step_of(optimizer: &str, learning_rate: f64, args: OptimizerArgs) -> PyResult<Vec<f32>> {
        let modes = [None, Some(WeightDecayMode::L2), Some(WeightDecayMode::Decouple)];
        let mode = modes.get(args.weight_decay_mode);
        let settings = Hyperparameters {
            learning_rate,
            max_gradient: args.gradient_clipping.then_some(args.max_gradient),
            eps: args.eps,
            beta1: args.beta1,
            beta2: args.beta2,
            weight_decay: args.weight_decay,
            weight_decay_mode: *mode
                .ok_or_else(|| PyValueError::new_err("no such weight_decay_mode"))?,
            max_norm: args.max_norm,
            momentum: args.momentum,
            eta: args.eta,
        };
        optimizer_named(optimizer)
            .and_then(|it| settings.check_apply_to(it))
            .map_err(value_error)?;
        Ok(bytemuck::cast_slice(&[settings.step()]).to_vec())
    }

    /// The fields of Python's `Layout`.
    #[derive(IntoPyObject)]
    struct LayoutFields {
        rows: Vec<usize>,
        dims: Vec<usize>,
        table_of: Vec<usize>,
        dim_offsets: Vec<i64>,
        max_dim: usize,
        max_rows_in_turn: usize,
        is_in_fours: bool,
        keys: KeyFields,
        cache_keys: KeyFields,
        parts: Vec<PartFields>,
    }

    /// The fields of Python's `Keys`.
    #[derive(IntoPyObject)]
    struct KeyFields {
        first_keys: Vec<i64>,
        num_rows: usize,
        descriptors: Vec<i64>,
    }

    /// The fields of Python's `Part`.
    #[derive(IntoPyObject)]
    struct PartFields {
        precision: i64,
        locations: Vec<usize>,
        starts: Vec<usize>,
        shapes: Vec<Vec<usize>>,
        device_size: usize,
        host_size: usize,
    }

    /// Lays out tables of these rows, widths and `EmbeddingLocation`s, in this `SparseType`.
    #[pyfunction]
    #[pyo3(signature = (
        specs, feature_table_map, *, precision, optimizer, states_on_host, is_pooled, is_separate
    ))]
    fn lay_out(
        specs: Vec<(i64, i64, usize)>,
        feature_table_map: Option<Vec<i64>>,
        precision: i64,
        optimizer: &str,
        states_on_host: bool,
        is_pooled: bool,
        is_separate: bool,
    ) -> PyResult<LayoutFields> {
        const NAME: &str = "embedding_specs";
        const LOCATIONS: [Location; 4] =
            [Location::Device, Location::Managed, Location::Cached, Location::Host];
        let build = || -> Result<Layout> {
            let specs = specs.iter().map(|&(num_rows, dim, code)| {
                let location =
                    *LOCATIONS.get(code).ok_or_else(|| invalid!("there is no location {code}"))?;
                Ok(TableSpec { num_rows, dim, location })
            });
            let specs = specs.collect::<Result<Vec<_>>>()?;
            let format = Format::of_sparse_type("weights_precision", precision, Format::TRAINABLE)?;
            let states = StateSpec {
                extents: optimizer_named(optimizer)?.info().states,
                prefer_host: states_on_host,
            };
            let packing = if is_separate { Packing::Separate } else { Packing::Shared };
            let map = feature_table_map.as_deref();
            let layout = Layout::new((NAME, &specs), map, format, states, packing)?;
            if is_pooled { Ok(layout) } else { layout.check_one_width(NAME).map(|()| layout) }
        };
        // FBGEMM's callers expect this type of error.
        let layout = build().map_err(|error| PyAssertionError::new_err(error.to_string()))?;

        let keys = |layout: &Layout, num_rows| KeyFields {
            first_keys: layout.tables.iter().map(|table| table.first_key).collect(),
            num_rows,
            descriptors: layout.descriptors(),
        };
        let parts = layout.parts.iter().map(|part| PartFields {
            precision: part.format.sparse_type(),
            locations: part.locations.iter().map(|&location| location as usize).collect(),
            starts: part.starts.clone(),
            shapes: part.shapes.clone(),
            device_size: part.sizes[0],
            host_size: part.sizes[1],
        });
        let (of_cache, num_cached) = layout.of_cache();
        Ok(LayoutFields {
            rows: layout.tables.iter().map(|table| table.num_rows).collect(),
            dims: layout.tables.iter().map(|table| table.dim()).collect(),
            table_of: layout.table_of.clone(),
            dim_offsets: layout.dim_offsets(),
            max_dim: layout.max_dim(),
            max_rows_in_turn: layout.max_rows_in_turn(),
            is_in_fours: layout.is_in_fours(),
            keys: keys(&layout, layout.num_rows()),
            cache_keys: keys(&of_cache, num_cached),
            parts: parts.collect(),
        })
    }

    /// Returns the bytes in a served row of this `SparseType`, without its padding.
    #[pyfunction]
    fn served_row_bytes(precision: i64, dim: usize) -> PyResult<usize> {
        Ok(ServedFormat::of("a table's type", precision).map_err(value_error)?.row_bytes(dim))
    }

    /// Returns the set of the row cache that may hold this row.
    #[pyfunction]
    fn cache_set(row: i64, num_sets: u64) -> usize {
        tags::set_of(row, Divisor::new(num_sets))
    }

    /// Overrides the planner's choices in every later pooled lookup on a GPU, for the tuner. A call
    /// without arguments ends that.
    #[pyfunction]
    #[pyo3(signature = (*, bags_per_block=None, tiles_shift=None, rows_in_flight=None))]
    fn force_lookup_plan(
        bags_per_block: Option<usize>,
        tiles_shift: Option<u32>,
        rows_in_flight: Option<usize>,
    ) -> PyResult<()> {
        let depth = rows_in_flight.map(|rows| match rows {
            4 => Ok(Depth::Shallow),
            8 => Ok(Depth::Medium),
            16 => Ok(Depth::Deep),
            32 => Ok(Depth::Deepest),
            _ => Err(invalid!("rows_in_flight must be 4, 8, 16 or 32, got {rows}")),
        });
        let forced = depth.transpose().map(|depth| Forced { bags_per_block, tiles_shift, depth });
        forced.and_then(plan::force).map_err(value_error)
    }

    fn value_error(error: Error) -> PyErr {
        PyValueError::new_err(error.to_string())
    }
}
