//! The embedding ops and modules on `tch::Tensor`.

mod cache;
mod codecs;
mod dense;
mod engine;
mod functions;
mod key_index;
mod keyed;
mod seed;
mod served;
mod tables;

pub use self::cache::*;
pub use self::codecs::*;
pub use self::dense::DenseTables;
pub use self::engine::{Offsets, TablesConfig};
pub use self::functions::*;
pub use self::keyed::{Eviction, KeyedState, KeyedTable, KeyedTables};
pub use self::served::{QuantizedTable, QuantizedTables};
pub use self::tables::Tables;
pub use crate::embedding::backward::{Hyperparameters, OptimType, WeightDecayMode};
pub use crate::embedding::batch::PoolingMode;
pub use crate::embedding::tables::ServedFormat;
