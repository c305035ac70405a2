//! The hyper-parameters of one step. The structs are those of `csrc/embedding/backward/step.cuh`.

use bytemuck::{Pod, Zeroable, cast_slice, pod_read_unaligned};

use crate::common::check;
use crate::cuda::{self, Status, Stream};
use crate::error::Result;
use crate::torch::{DType, Device, Op, Tensor, Undeclared, op};

pub const BEGIN: Op =
    op!("_embedding_forward__step(Tensor settings, Tensor? iter, bool is_new) -> Tensor", begin);

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Step {
    pub learning_rate: f32,
    pub eps: f32,
    pub beta1: f32,
    pub beta2: f32,
    pub weight_decay: f32,
    pub l2_decay: f32,
    pub decoupled_decay: f32,
    pub momentum: f32,
    pub eta: f32,
    pub max_norm: f32,
    pub max_gradient: f32,
    /// The settings are all but these two.
    pub unbias1: f32,
    pub unbias2: f32,
}

const STEP_LEN: usize = size_of::<Step>() / size_of::<f32>();
const SETTINGS_LEN: usize = STEP_LEN - 2;

impl Step {
    pub fn check(tensor: &Tensor, on: Device) -> Result<()> {
        check_floats("step", tensor, STEP_LEN, on)
    }

    /// With the bias corrections of the step of this number.
    pub fn numbered(self, number: f64) -> Self {
        let unbias = |beta: f32| (1.0 / (1.0 - f64::from(beta).powf(number))) as f32;
        Self { unbias1: unbias(self.beta1), unbias2: unbias(self.beta2), ..self }
    }

    /// Of a checked CPU tensor. Without one, a step neither clips nor learns.
    pub fn read(tensor: Option<&Tensor>) -> Self {
        let idle = Self { max_gradient: f32::INFINITY, ..Self::zeroed() };
        tensor.map_or(idle, |tensor| pod_read_unaligned(tensor.bytes()))
    }
}

fn check_floats(name: &str, tensor: &Tensor, len: usize, on: Device) -> Result<()> {
    check::device(name, tensor, on)?;
    check::dtype(name, tensor, &[DType::F32])?;
    check::sizes(name, tensor, &[len])?;
    check::contiguous(name, tensor)
}

#[repr(C)]
struct StepArgs {
    settings: *const u8,
    count: *mut u8,
    step: *mut u8,
    is_new: bool,
}

const _: () = assert!(size_of::<StepArgs>() == 32 && size_of::<Step>() == 52);

unsafe extern "C" {
    fn serrate_step(args: &StepArgs, stream: Stream) -> Status;
}

/// Adds a new step to `count`, and returns the [`Step`] that a backward pass is to take.
///
/// `settings` may also be an earlier step, which begins with them.
fn begin(settings: &Tensor, count: Option<&Undeclared>, is_new: bool) -> Result<Tensor> {
    let (device, count) = (settings.device(), count.map(|count| &**count));
    let len = if settings.numel() == STEP_LEN { STEP_LEN } else { SETTINGS_LEN };
    check_floats("settings", settings, len, device)?;
    if let Some(count) = count {
        check::counter("iter", count, device)?;
    }
    let mut tensor = Tensor::empty(&[STEP_LEN], DType::F32, device)?;
    if let Device::Cuda(gpu) = device {
        let count = cuda::optional_in_place(count);
        let args =
            StepArgs { settings: settings.as_ptr(), count, step: tensor.as_mut_ptr(), is_new };
        // SAFETY: all three have the sizes of their structs, on `gpu`.
        return unsafe { cuda::launch(gpu, serrate_step, &args) }.map(|()| tensor);
    }

    let mut floats = [1f32; STEP_LEN];
    floats[..SETTINGS_LEN].copy_from_slice(&settings.elements()[..SETTINGS_LEN]);
    let mut step: Step = bytemuck::cast(floats);
    if let Some(count) = count {
        let number = count.elements::<i64>()[0].wrapping_add(is_new.into());
        // SAFETY: no slice is in use.
        unsafe { count.store_index(&[0], number) };
        step = step.numbered(number as f64);
    }
    tensor.bytes_mut().copy_from_slice(cast_slice(&[step]));
    Ok(tensor)
}
