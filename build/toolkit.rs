//! Finds the CUDA compiler, and decides which GPUs to compile for.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

const OLDEST_VERSION: (u32, u32) = (12, 4);

pub struct Toolkit {
    root: PathBuf,
    pub version: (u32, u32),
}

impl Toolkit {
    /// The toolkit that `CUDA_HOME` names, or else the one that pip installed.
    pub fn find() -> Result<Self> {
        const HINT: &str = "unset CUDA_HOME to build with the compiler that pip installs";
        let root = match setting("CUDA_HOME") {
            Some(root) => PathBuf::from(root),
            None => pip_toolkit()?,
        };
        let mut toolkit = Self { root, version: (0, 0) };
        toolkit.version = stdout_of(toolkit.nvcc().arg("--version"))
            .and_then(|banner| parse_version(&banner))
            .with_context(|| format!("cannot run {}/bin/nvcc: {HINT}", toolkit.root.display()))?;
        let ((major, minor), (oldest_major, oldest_minor)) = (toolkit.version, OLDEST_VERSION);
        ensure!(
            toolkit.version >= OLDEST_VERSION,
            "serrate needs CUDA {oldest_major}.{oldest_minor} or later, but CUDA_HOME holds \
             {major}.{minor}: {HINT}"
        );
        Ok(toolkit)
    }

    pub fn nvcc(&self) -> Command {
        Command::new(self.root.join("bin/nvcc"))
    }

    pub fn static_runtime(&self) -> Result<PathBuf> {
        ["lib", "lib64"]
            .iter()
            .map(|folder| self.root.join(folder).join("libcudart_static.a"))
            .find(|path| path.exists())
            .with_context(|| format!("{} has no libcudart_static.a", self.root.display()))
    }
}

fn pip_toolkit() -> Result<PathBuf> {
    let python = env::var("PYO3_PYTHON").unwrap_or_else(|_| "python3".into());
    let script = "import nvidia.cu13; print(*nvidia.cu13.__path__, sep='\\n')";
    let folders = stdout_of(Command::new(python).args(["-c", script])).unwrap_or_default();
    folders.lines().map(PathBuf::from).find(|root| root.join("bin/nvcc").exists()).context(
        "found no CUDA compiler: build with `pip install .`, which brings one, or set CUDA_HOME",
    )
}

/// Reads 13.0 from "Cuda compilation tools, release 13.0, V13.0.88".
fn parse_version(banner: &str) -> Option<(u32, u32)> {
    let (major, minor) = banner.split_once("release ")?.1.split_once(',')?.0.split_once('.')?;
    Some((major.parse().ok()?, minor.parse().ok()?))
}

/// Ascending names like `sm_90`: of `TORCH_CUDA_ARCH_LIST`, else of the local GPUs, else `sm_80`.
pub fn architectures() -> Result<Vec<String>> {
    let query = ["--query-gpu=compute_cap", "--format=csv,noheader"];
    let list = setting("TORCH_CUDA_ARCH_LIST")
        .or_else(|| stdout_of(Command::new("nvidia-smi").args(query)))
        .unwrap_or_else(|| "8.0".into());
    let mut numbers = list
        .split([';', ',', ' ', '\n'])
        .filter(|entry| !entry.is_empty())
        .map(|entry| {
            // PTX is always embedded, and no kernel needs the features of a suffix as in 9.0a.
            let digits = entry.trim_end_matches("+PTX").trim_end_matches(['a', 'f']);
            digits.replace('.', "").parse::<u32>().with_context(|| {
                format!("set TORCH_CUDA_ARCH_LIST to a list like \"8.0;9.0\", not {entry:?}")
            })
        })
        .collect::<Result<Vec<_>>>()?;
    numbers.sort_unstable();
    numbers.dedup();
    ensure!(!numbers.is_empty(), "set TORCH_CUDA_ARCH_LIST to a list like \"8.0;9.0\"");
    Ok(numbers.iter().map(|number| format!("sm_{number}")).collect())
}

/// Machine code for every architecture, and PTX of the newest for the GPUs that come after it.
pub fn gencode_flags(architectures: &[String]) -> Vec<String> {
    let ptx_of = |name: &String| name.replace("sm_", "compute_");
    let machine_code = architectures.iter().map(|name| (ptx_of(name), name.clone()));
    let ptx = architectures.last().map(|name| (ptx_of(name), ptx_of(name)));
    machine_code
        .chain(ptx)
        .map(|(arch, code)| format!("-gencode=arch={arch},code={code}"))
        .collect()
}

fn setting(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok().filter(|value| !value.trim().is_empty())
}

pub fn stdout_of(command: &mut Command) -> Option<String> {
    let output = command.output().ok().filter(|output| output.status.success())?;
    String::from_utf8(output.stdout).ok()
}
