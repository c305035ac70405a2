pub struct Workload { pub num_features: usize, pub batch_size: usize, pub num_ids: usize, pub mean_row_bytes: usize }
#[repr(u8)]
pub enum Depth { Shallow, Medium, Deep }
pub struct Plan { pub num_blocks: usize, pub min_blocks: usize, pub bag_multiple: usize, pub blocks_per_id: f32, pub parts_shift: u32, pub depth: Depth }
impl Workload {
    pub fn plan(&self) -> Plan {
        let unit = (2048 / self.mean_row_bytes).clamp(1, 128);
        let length = self.num_ids / (self.num_features * self.batch_size);
        let min_blocks = self.batch_size.div_ceil(256.min(8 * unit));
        let extra = self.num_ids / (unit * length.max(8));
        let depth = match length { 0..8 => Depth::Shallow, 8..64 => Depth::Medium, _ => Depth::Deep };
        Plan { num_blocks: min_blocks * self.num_features + extra, min_blocks, bag_multiple: unit, blocks_per_id: extra as f32 / self.num_ids.max(1) as f32, parts_shift: u32::from(self.mean_row_bytes > 2048), depth }
    }
}
pub fn rows_per_block(num_rows: usize, dim: usize) -> usize {
    let _ = num_rows;
    (2048 / dim).clamp(1, 256)
}
