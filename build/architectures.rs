//! Decides which GPUs to compile for. An architecture is a number, such as 90 for sm_90.

/// The GPUs in use, which the release covers too. The code for 8.0 also runs on 8.6, but 8.9 has
/// its own for the instruction that converts to FP8.
const IN_USE: &str = include_str!("architectures.txt");

/// Returns the architectures of a `list` like "8.0;9.0", in ascending order. Without a list, it
/// returns all in use that are `supported`.
pub fn choose(list: Option<&str>, supported: &[u32]) -> Result<Vec<u32>, String> {
    let mut numbers = parse(list.unwrap_or(IN_USE))?;
    if list.is_none() {
        numbers.retain(|number| supported.contains(number));
    }
    if let Some(number) = numbers.iter().find(|number| !supported.contains(number)) {
        return Err(format!(
            "this CUDA toolkit cannot compile for sm_{number}: use another, or set \
             TORCH_CUDA_ARCH_LIST to a GPU that it knows"
        ));
    }
    numbers.sort_unstable();
    numbers.dedup();
    Ok(numbers)
}

fn parse(list: &str) -> Result<Vec<u32>, String> {
    let numbers: Option<Vec<u32>> = list
        .split([';', ',', ' ', '\n'])
        .filter(|entry| !entry.is_empty())
        .map(|entry| {
            // PTX is always embedded, and no kernel needs the features of a suffix as in 9.0a.
            let digits = entry.trim_end_matches("+PTX").trim_end_matches(['a', 'f']);
            digits.replace('.', "").parse().ok()
        })
        .collect();
    numbers
        .filter(|numbers| !numbers.is_empty())
        .ok_or_else(|| format!("set TORCH_CUDA_ARCH_LIST to a list like \"8.0;9.0\", not {list:?}"))
}

/// Asks for machine code for every architecture, and for PTX of the newest, which later GPUs run.
pub fn gencode_flags(architectures: &[u32]) -> Vec<String> {
    let flag = |number, kind| format!("-gencode=arch=compute_{number},code={kind}_{number}");
    let machine_code = architectures.iter().map(|number| flag(number, "sm"));
    machine_code.chain(architectures.last().map(|number| flag(number, "compute"))).collect()
}
