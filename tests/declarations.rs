//! How the build reads declarations in `csrc/`. Cargo runs no tests in a build script, so this
//! includes its module.

#[path = "../build/declarations/mod.rs"]
mod declarations;

use declarations::Generated;

const HEADER: &str = "\
namespace serrate {
constexpr int kMaxLevels = 1 + 2 * 2;  // [rust]
struct alignas(16) Pair {  // [rust: Pod]
  int32_t first;
  float second;
};
struct Untagged : Pair {};
}";

fn generate(text: &str) -> Result<Generated, String> {
    let source = format!("#include \"a/header.cuh\"\nnamespace serrate::a {{\n{text}\n}}");
    let read = |path: &str| Ok(if path == "a/op.cu" { source.clone() } else { HEADER.into() });
    declarations::generate("a/op.cu", &read)
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "`{part}` is not in:\n{text}");
    }
}

#[test]
fn both_compilers_assert_the_layout_of_c() {
    let Generated { rust, cuda } = generate(
        "struct Args {  // [rust]
  bool flag;
  const float* input;
  uint16_t counts[kMaxLevels];
  Pair pair;
  uint8_t last;
};",
    )
    .unwrap();
    for (field, offset) in [("flag", 0), ("input", 8), ("counts", 16), ("pair", 32), ("last", 48)] {
        assert_has(&rust, &[&format!("offset_of!(Args, {field}) == {offset})")]);
        assert_has(&cuda, &[&format!("offsetof(Args, {field}) == {offset})")]);
    }
    assert_has(
        &rust,
        &["size_of::<Args>() == 64", "align_of::<Args>() == 16", "[u16; 5]>() == 10"],
    );
    assert_has(&cuda, &["sizeof(Args) == 64", "alignof(Args) == 16", "(Args::counts) == 10"]);
}

#[test]
fn a_header_is_asserted_with_each_source_but_declared_only_once() {
    let Generated { rust, cuda } = generate("#include \"a/header.cuh\"").unwrap();
    assert_eq!(rust, "");
    assert_has(&cuda, &["#include \"a/op.cu\""]);
    assert_eq!(cuda.matches("namespace serrate { static_assert(sizeof(Pair) == 16); }").count(), 1);
}

#[test]
fn fields_get_rust_types_and_keep_their_comments() {
    let generated = generate(
        "// The arguments.
struct Args {  // [rust: Default]
  int64_t size;
  int64_t fill;  // [rust: i64] It is signed.
  uint32_t padding[4];  // [rust: [u8; 16]]
  unsigned long long* count;
  const Pair* pairs;

  static constexpr int kOther = 1;
  __device__ int64_t twice() const {
    int64_t local;
    return 2 * size;
  }
};",
    );
    let expected = "/// The arguments.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Args {
pub size: usize,
/// It is signed.
pub fill: i64,
pub padding: [u8; 16],
pub count: *mut u8,
pub pairs: *const Pair,
}";
    assert_has(&generated.unwrap().rust, &[expected]);
}

#[test]
fn templates_and_unions_are_laid_out_inside_other_structs() {
    let Generated { rust, cuda } = generate(
        "template <class T>
struct Cell {  // [rust: private]
  bool is_set;
  T value;
};
union Either {  // [rust]
  Cell<Pair> wide;
  Cell<int64_t> narrow;
};",
    )
    .unwrap();
    assert_has(&rust, &["struct Cell<T> {\nis_set: bool,\nvalue: T,", "narrow: Cell<i64>"]);
    assert_has(&rust, &["offset_of!(Cell<u8>, value) == 1", "offset_of!(Cell<u64>, value) == 8"]);
    assert_has(&cuda, &["sizeof(Either) == 32", "offsetof(Either, narrow) == 0"]);
}

#[test]
fn enums_and_constants_keep_their_values() {
    let Generated { rust, cuda } = generate(
        "enum class Mode : uint8_t {  // [rust: Default]
  kSum,
  kRowZero = 4,  // It has a gap.
  kMean,
};
constexpr int32_t kInt8Miss = -1;  // [rust]
constexpr float kLargest = 448.0f;  // [rust]
constexpr int64_t kTile = 0x10 << kMaxLevels - 1;  // [rust]",
    )
    .unwrap();
    assert_has(&rust, &["#[default]\nSum = 0,\n/// It has a gap.\nRowZero = 4,\nMean = 5,"]);
    assert_has(&rust, &["INT8_MISS: i32 = -1;", "LARGEST: f32 = 448.0;", "TILE: usize = 256;"]);
    assert_has(&cuda, &["int64_t(Mode::kMean) == 5", "sizeof(Mode) == 1", "kTile == 256"]);
}

#[test]
fn a_launcher_needs_no_tag() {
    let generated = generate(
        "extern \"C\" cudaError_t serrate_op(const Columns<char*>& args,
                                   cudaStream_t stream) {",
    );
    assert_has(&generated.unwrap().rust, &["fn serrate_op(args: &Columns<*mut u8>, stream"]);
}

#[test]
fn what_the_reader_does_not_know_is_refused_with_its_line() {
    let error = |text: &str| generate(text).err().expect("it is refused");
    for member in ["int a, b;", "int a : 3;", "int a = 0;", "union {", "alignas(8) int a;"] {
        let text = format!("struct Args {{  // [rust]\n  {member}\n}};");
        assert_has(&error(&text), &["csrc/a/op.cu:4: expected `type name;`", member]);
    }
    for (text, reason) in [
        ("struct Args : Pair {  // [rust]\n};", "got `Args : Pair`"),
        ("struct Args {  // [rust]\n  Untagged a;\n};", "`Untagged` is neither built in"),
        ("struct Args {  // [rust]\n  int a[kOther];\n};", "`kOther` is neither an integer"),
        ("enum class Mode { kSum };  // [rust]", "expected `enum class Name : type {`"),
        ("using Size = int;  // [rust]", "only a struct"),
        ("extern \"C\" cudaError_t serrate_op(int size) {", "a launcher takes"),
    ] {
        assert_has(&error(text), &["csrc/a/op.cu:3: ", reason]);
    }
}
