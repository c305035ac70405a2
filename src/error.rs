//! Every way in which an op can fail.

use crate::cuda::LaunchFailure;
use crate::torch::Device;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Names the argument, what was expected and what arrived.
    #[error("{0}")]
    Invalid(String),

    // Batch-size finders look for the words "CUDA out of memory."
    #[error(
        "{} out of memory. Tried to allocate {:.2} MiB on {device}",
        device.kind(),
        *bytes as f64 / f64::from(1 << 20)
    )]
    OutOfMemory { device: Device, bytes: usize },

    #[error(transparent)]
    Launch(#[from] LaunchFailure),

    #[error("this build of PyTorch has no CUDA support, and serrate runs on no other GPU")]
    NoCuda,

    /// The C ABI returns nothing but a status.
    #[error("PyTorch's {0} failed, and has written the reason to stderr")]
    Torch(&'static str),

    #[error(
        "serrate needs the C ABI of torch 2.11 or later, and cannot find it ({0}). \
         Run: pip install --upgrade 'torch>=2.11'"
    )]
    MissingAbi(#[from] libloading::Error),

    #[error("internal error, please report it: {0}")]
    Bug(String),
}

impl Error {
    pub fn is_out_of_memory(&self) -> bool {
        matches!(self, Self::OutOfMemory { .. } | Self::Launch(LaunchFailure::OutOfMemory))
    }

    /// Puts an argument's name in front of the reason for which it could not be taken.
    pub fn of_argument(self, name: &str) -> Self {
        match self {
            Self::Invalid(reason) => Self::Invalid(format!("{name} {reason}")),
            other => other,
        }
    }
}

/// An [`Error::Invalid`] from a format string.
macro_rules! invalid {
    ($($message:tt)+) => { $crate::error::Error::Invalid(format!($($message)+)) };
}

/// Returns an [`Error::Invalid`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::error::invalid!($($message)+));
        }
    };
}

pub(crate) use {ensure, invalid};
