//! Compiles `csrc/` and links it, with the static CUDA runtime, into the crate.

mod toolkit;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::SystemTime;
use std::{env, fs, thread};

use anyhow::{Result, ensure};
use toolkit::Toolkit;

const NVCC_FLAGS: &[&str] = &[
    "-std=c++17",
    "-O3",
    "-lineinfo",
    "-Icsrc",
    "--expt-relaxed-constexpr",
    "--compiler-options=-fPIC,-fvisibility=hidden",
    "--fatbin-options=-compress-all",
    // Keeps our copy of CUB apart from PyTorch's.
    "-DTHRUST_CUB_WRAPPED_NAMESPACE=serrate",
];

fn main() -> Result<()> {
    println!("cargo::rerun-if-changed=csrc");
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    let toolkit = Toolkit::find()?;
    let architectures = toolkit::architectures()?;
    println!("cargo::rustc-env=SERRATE_CUDA_VERSION={}.{}", toolkit.version.0, toolkit.version.1);
    println!("cargo::rustc-env=SERRATE_CUDA_ARCHITECTURES={}", architectures.join(", "));

    let mut host = cc::Build::new();
    host.cpp(true).std("c++17");
    let mut flags: Vec<String> = NVCC_FLAGS.iter().map(ToString::to_string).collect();
    flags.push(format!("--compiler-bindir={}", host.get_compiler().path().display()));
    flags.extend(toolkit::gencode_flags(&architectures));
    // Cargo has an `OUT_DIR` for each profile and set of features, but the kernels are the same.
    let cache = env::var_os("SERRATE_KERNEL_CACHE").map_or(out_dir.clone(), PathBuf::from);
    fs::create_dir_all(&cache)?;
    let kernels = compile_kernels(&toolkit, &flags, &cache)?;
    host.file("csrc/torch/bridge.cpp").objects(kernels).compile("serrate_kernels");

    // Copied because pip deletes its build environment, while cargo remembers this search path.
    fs::write(out_dir.join("libcudart_static.a"), fs::read(toolkit.static_runtime()?)?)?;
    for library in ["static=cudart_static", "dl", "rt", "pthread"] {
        println!("cargo::rustc-link-lib={library}");
    }
    Ok(())
}

/// Compiles each `.cu` file on its own, unless its object is newer than it and every header.
fn compile_kernels(toolkit: &Toolkit, flags: &[String], out_dir: &Path) -> Result<Vec<PathBuf>> {
    let sources = files_ending_in("cu")?;
    let newest_header = files_ending_in("cuh")?.iter().map(|path| modified(path)).max().flatten();
    let object_of = |source: &Path| {
        let mut hasher = DefaultHasher::new();
        (source, toolkit.version, flags).hash(&mut hasher);
        out_dir.join(format!("{:016x}.o", hasher.finish()))
    };
    let is_stale =
        |source: &&PathBuf| modified(&object_of(source)) <= modified(source).max(newest_header);

    let queue = Mutex::new(sources.iter().filter(is_stale));
    let next = || queue.lock().expect("no job panics").next();
    let job = || {
        while let Some(source) = next() {
            let mut nvcc = toolkit.nvcc();
            nvcc.args(flags).arg("-c").arg(source).arg("-o").arg(object_of(source));
            ensure!(nvcc.status()?.success(), "nvcc could not compile {}", source.display());
        }
        Ok(())
    };
    let num_jobs: usize = env::var("NUM_JOBS")?.parse()?;
    thread::scope(|scope| {
        let jobs: Vec<_> = (0..num_jobs).map(|_| scope.spawn(job)).collect();
        jobs.into_iter().try_for_each(|job| job.join().expect("no job panics"))
    })?;
    Ok(sources.iter().map(|source| object_of(source)).collect())
}

fn files_ending_in(extension: &str) -> Result<Vec<PathBuf>> {
    Ok(glob::glob(&format!("csrc/**/*.{extension}"))?.collect::<Result<_, _>>()?)
}

/// `None`, which sorts before any time, for a missing file.
fn modified(path: &Path) -> Option<SystemTime> {
    path.metadata().and_then(|metadata| metadata.modified()).ok()
}
