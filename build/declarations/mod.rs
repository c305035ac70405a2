//! Generates the Rust side of what crosses into CUDA, from its one declaration in `csrc/`.
//!
//! Tag a struct, union, enum or constant with `[rust]`, in a comment above it or beside it:
//!
//! ```text
//! constexpr int kMaxLevels = 5;  // [rust]
//!
//! enum class Pooling : uint8_t { kSum, kMean };  // [rust]
//!
//! // Comments become doc comments.
//! struct PoolArgs {  // [rust: Default]
//!   Indices offsets[kMaxLevels];
//!   float* output;
//!   int64_t padding;  // [rust: i64] It may be negative.
//!   Pooling pooling;
//!
//!   __device__ bool is_mean() const { return pooling == Pooling::kMean; }
//! };
//!
//! extern "C" cudaError_t serrate_pool(const PoolArgs& args, cudaStream_t stream) { ... }
//! ```
//!
//! Then `cuda::declarations!("jagged/pool.cu");` declares `MAX_LEVELS`, `Pooling::{Sum, Mean}`,
//! `PoolArgs` and `serrate_pool` in a Rust module, which imports `Indices` as usual. One module
//! takes each file. Launchers need no tag, and are private to that module.
//!
//! | In C++ | In Rust |
//! | --- | --- |
//! | A field or constant of `int64_t`, `uint64_t` or `size_t`, or a constant of `int` | `usize`, since nearly all are sizes |
//! | Any other number or `bool`, and any number as a template's argument | The type with the same bits |
//! | A pointer to a tagged type, or to the template's parameter | A raw pointer to that type |
//! | Any other pointer | A raw pointer to `u8`, as `Tensor::as_ptr` gives |
//! | `template <class T>`, `alignas(16)`, arrays | The same |
//! | Methods, static members and nested types | Nothing |
//!
//! The tag of a field or a constant gives another Rust type. The tag of a type lists what to derive
//! The tag of a field or a constant gives another Rust type. The tag of a type lists what to derive
//! besides `Clone` and `Copy`, such as `Default` or `Pod`. `private` hides a
//! struct's fields from other modules, and an enum may be `non_exhaustive`. An enum always has
//! `Debug`, `PartialEq` and `Eq`, and its default is its first variant.
//!
//! The reader expects clang-format's layout, and refuses with a file and a line what it does not
//! know, such as a base class, a bit field or a field of an untagged type. It works out every size,
//! alignment, offset and value, and both rustc and nvcc then assert those same numbers.

mod checks;
mod parse;
mod rust;

/// What the build makes of one file of `csrc/`.
pub struct Generated {
    /// The file's own declarations, and their assertions.
    pub rust: String,
    /// What nvcc compiles: the file, and then assertions for it and for all its headers.
    pub cuda: String,
}

/// Reads a file, given its path from `csrc/`.
pub type Read<'a> = &'a dyn Fn(&str) -> std::io::Result<String>;

/// Generates both sides for the file at `path` in `csrc/`.
pub fn generate(path: &str, read: Read) -> Result<Generated, String> {
    let mut declarations = Vec::new();
    parse::with_headers(path, read, &mut Vec::new(), &mut declarations)?;

    let mut rust = String::new();
    let mut cuda = format!("#include <cstddef>\n\n#include \"{path}\"\n\n");
    for (index, declaration) in declarations.iter().enumerate() {
        let Declaration { file, line, namespace, .. } = declaration;
        let scope = Scope(&declarations[..=index]);
        let checks = checks::of(declaration, scope)
            .map_err(|reason| format!("csrc/{file}:{line}: {reason}"))?;
        if file == path {
            rust += &rust::item(declaration, scope);
        }
        for checks::Check { in_cuda, in_rust, value } in checks {
            cuda += &format!("namespace {namespace} {{ static_assert({in_cuda} == {value}); }}\n");
            if file == path {
                let value = value.trim_end_matches('f');
                rust += &format!("const _: () = assert!({in_rust} == {value});\n");
            }
        }
    }
    Ok(Generated { rust, cuda })
}

/// Something at namespace scope that Rust needs too. Names and types are spelled as in C++.
struct Declaration {
    file: String,
    line: usize,
    namespace: String,
    name: String,
    comment: Comment,
    kind: Kind,
}

enum Kind {
    Constant { ty: String, value: String },
    Enum { ty: String, variants: Vec<Variant> },
    Struct(Struct),
    Launcher { args: String },
}

struct Variant {
    name: String,
    value: i128,
    comment: Comment,
}

struct Struct {
    is_union: bool,
    /// The parameter of a template.
    parameter: Option<String>,
    alignas: Option<usize>,
    fields: Vec<Field>,
}

struct Field {
    name: String,
    ty: String,
    /// The number or the constant that sizes an array.
    len: Option<String>,
    comment: Comment,
}

/// The comments above a line and beside it.
#[derive(Default)]
struct Comment {
    lines: Vec<String>,
    /// The text after the colon of a `[rust: ...]` tag, which is empty for a bare `[rust]`.
    tag: Option<String>,
}

/// The declarations that a line of C++ can see.
#[derive(Clone, Copy)]
struct Scope<'a>(&'a [Declaration]);

impl<'a> Scope<'a> {
    fn find(self, name: &str) -> Option<&'a Kind> {
        self.0.iter().rfind(|declaration| declaration.name == name).map(|found| &found.kind)
    }

    /// Evaluates integers and tagged constants, joined by `<<`, `+`, `-`, `*` and `/`.
    fn evaluate(self, expression: &str) -> Result<i128, String> {
        for operators in [&[" << "][..], &[" + ", " - "], &[" * ", " / "]] {
            let found = operators.iter().filter_map(|&sign| Some((expression.rfind(sign)?, sign)));
            let Some((at, operator)) = found.max() else { continue };
            let left = self.evaluate(&expression[..at])?;
            let right = self.evaluate(&expression[at + operator.len()..])?;
            return Ok(match operator.trim() {
                "<<" => left << right,
                "+" => left + right,
                "-" => left - right,
                "*" => left * right,
                _ => left / right,
            });
        }
        if let Some(Kind::Constant { value, .. }) = self.find(expression) {
            return self.evaluate(value);
        }
        let digits = expression.trim_end_matches(['u', 'l']).replace('\'', "");
        let number = match digits.strip_prefix("0x") {
            Some(hexadecimal) => i128::from_str_radix(hexadecimal, 16),
            None => digits.parse(),
        };
        number.map_err(|_| format!("`{expression}` is neither an integer nor a tagged constant"))
    }
}

/// The Rust name and the size of a built-in type.
fn built_in(ty: &str) -> Option<(&'static str, usize)> {
    Some(match ty {
        "bool" => ("bool", 1),
        "int8_t" => ("i8", 1),
        "uint8_t" | "char" => ("u8", 1),
        "int16_t" => ("i16", 2),
        "uint16_t" => ("u16", 2),
        "int32_t" | "int" => ("i32", 4),
        "uint32_t" | "unsigned" => ("u32", 4),
        "int64_t" => ("i64", 8),
        "uint64_t" => ("u64", 8),
        "size_t" => ("usize", 8),
        "float" => ("f32", 4),
        "double" => ("f64", 8),
        _ => return None,
    })
}

/// Splits `Table<Row>` into `Table` and `Row`.
fn template_and_argument(ty: &str) -> Option<(&str, &str)> {
    ty.strip_suffix('>')?.split_once('<')
}
