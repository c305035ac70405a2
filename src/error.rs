//! Every way in which an op can fail.

use std::fmt;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A bad argument. The message names it, and says what was expected and what arrived.
    #[error("{0}")]
    Invalid(String),

    // Batch-size finders look for the words "CUDA out of memory."
    #[error(
        "{} out of memory. Tried to allocate {:.2} MiB on {}{reason}",
        if gpu.is_some() { "CUDA" } else { "CPU" },
        *bytes as f64 / f64::from(1 << 20),
        gpu.map_or("cpu".into(), |gpu| format!("cuda:{gpu}"))
    )]
    OutOfMemory { gpu: Option<i32>, bytes: usize, reason: Reason },

    #[error("CUDA out of memory. The driver has no room to load the kernel")]
    DriverOutOfMemory,

    /// Any other failure of CUDA, with advice where there is some.
    #[error("{0}")]
    Cuda(String),

    #[error("this build of PyTorch has no CUDA support, and serrate runs on no other GPU")]
    NoCuda,

    #[error(
        "PyTorch's {function} failed{}{reason}",
        if reason.0.is_none() { ", and has written the reason to stderr" } else { "" }
    )]
    Torch { function: &'static str, reason: Reason },

    #[error(
        "serrate needs the C ABI of torch 2.11 or later, and cannot find it ({0}). \
         Run: pip install --upgrade 'torch>=2.11'"
    )]
    MissingAbi(#[from] libloading::Error),

    #[error("internal error, please report it: {0}")]
    Bug(String),
}

/// PyTorch's own words for a failure. Before torch 2.13, its C ABI returns nothing but a status.
#[derive(Debug)]
pub struct Reason(pub Option<Box<str>>);

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.as_ref().map_or(Ok(()), |words| write!(f, ": {words}"))
    }
}

impl Error {
    /// Without a `gpu`, the host has run out.
    pub fn out_of_memory(gpu: Option<i32>, bytes: usize) -> Self {
        Self::OutOfMemory { gpu, bytes, reason: Reason(None) }
    }

    pub fn is_out_of_memory(&self) -> bool {
        matches!(self, Self::OutOfMemory { .. } | Self::DriverOutOfMemory)
    }

    /// Puts an argument's name in front of the reason for which it could not be taken.
    pub fn of_argument(self, name: &str) -> Self {
        match self {
            Self::Invalid(reason) => Self::Invalid(format!("{name} {reason}")),
            other => other,
        }
    }
}

/// Makes an [`Error::Invalid`] from a format string.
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
