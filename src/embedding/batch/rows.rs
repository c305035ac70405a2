//! Ids become rows here, as they do in `csrc/embedding/batch/rows.cuh` for the kernels.

use crate::cuda;
use crate::embedding::tables::Table;

cuda::declarations!("embedding/batch/rows.cuh");

impl RowMap {
    pub fn of(table: &Table, bad_ids: BadIds) -> Self {
        let uses_row_zero = bad_ids == BadIds::RowZero && table.num_rows > 0;
        Self { num_rows: table.num_rows, row_of_bad_ids: if uses_row_zero { 0 } else { NO_ROW } }
    }

    #[inline(always)]
    pub fn is_fault(self, id: i64) -> bool {
        !(PADDING..self.num_rows as i64).contains(&id)
    }

    /// Returns the id's row, or [`NO_ROW`].
    pub fn row_of(self, id: i64) -> i64 {
        const { assert!(PADDING == NO_ROW) };
        if self.is_fault(id) { self.row_of_bad_ids } else { id }
    }
}
