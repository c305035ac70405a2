//! Reads the tagged declarations and the launchers of a file, line by line.

use std::mem;

use super::{Comment, Declaration, Field, Kind, Read, Scope, Struct, Variant};

const LAUNCHER: &str = "extern \"C\" cudaError_t ";
/// How the members of a struct that take no space in it begin.
const NOT_FIELDS: &[&str] =
    &["__device__", "__host__", "template ", "static ", "static_assert", "using ", "struct "];

/// Appends the declarations of a file and of its headers, in the order that the compiler sees.
pub(super) fn with_headers(
    file: &str,
    read: Read,
    visited: &mut Vec<String>,
    declarations: &mut Vec<Declaration>,
) -> Result<(), String> {
    visited.push(file.into());
    let text = read(file).map_err(|error| format!("cannot read csrc/{file}: {error}"))?;
    let mut lines = Lines { rest: text.lines(), number: 0 };
    let mut namespace = "";
    while let Some((mut code, mut comment)) = lines.next() {
        let template = between(code, "template <", ">");
        if let Some((next, beside)) = template.and_then(|_| lines.next()) {
            comment.lines.extend(beside.lines);
            (code, comment.tag) = (next, comment.tag.or(beside.tag));
        }
        if let Some(header) = between(code, "#include \"", "\"") {
            if !visited.iter().any(|known| known == header) {
                with_headers(header, read, visited, declarations)?;
            }
        } else if let Some(name) = between(code, "namespace ", " {") {
            namespace = name;
        } else if comment.tag.is_some() || code.starts_with(LAUNCHER) {
            let line = lines.number;
            let (name, kind) = declaration(code, template, &mut lines, Scope(declarations))
                .map_err(|reason| format!("csrc/{file}:{}: {reason}", lines.number))?;
            let (file, namespace) = (file.into(), namespace.into());
            declarations.push(Declaration { file, line, namespace, name, comment, kind });
        }
    }
    Ok(())
}

struct Lines<'a> {
    rest: std::str::Lines<'a>,
    /// The number of the line that was read last.
    number: usize,
}

impl<'a> Lines<'a> {
    /// Returns the next line that is more than a comment, with the comments above and beside it.
    fn next(&mut self) -> Option<(&'a str, Comment)> {
        let mut comment = Comment::default();
        for line in &mut self.rest {
            self.number += 1;
            let Some((code, text)) = line.split_once("//") else { return Some((line, comment)) };
            comment.push(text);
            if !code.trim().is_empty() {
                return Some((code.trim_end(), comment));
            }
        }
        None
    }

    fn expect_next(&mut self) -> Result<(&'a str, Comment), String> {
        self.next().ok_or("the file ends inside a declaration".into())
    }
}

impl Comment {
    fn push(&mut self, text: &str) {
        let mut text = text.to_owned();
        if let Some(start) = text.find("[rust]").or(text.find("[rust:")) {
            // The tag may name an array type, which has brackets of its own.
            let is_closed = |tag: &str| tag.matches('[').count() == tag.matches(']').count();
            let mut ends = text[start..].match_indices(']').map(|(at, _)| start + at + 1);
            let end = ends.find(|&end| is_closed(&text[start..end])).unwrap_or(text.len());
            let options = text[start + "[rust".len()..end - 1].trim_start_matches(':');
            self.tag = Some(options.trim().into());
            text.replace_range(start..end, "");
        }
        // Indented lines would become doctests.
        self.lines.push(text.trim().into());
    }
}

/// `template` is the head of a template, if the line before is one.
fn declaration(
    code: &str,
    template: Option<&str>,
    lines: &mut Lines,
    scope: Scope,
) -> Result<(String, Kind), String> {
    if let Some(head) = code.strip_prefix(LAUNCHER) {
        launcher(head, lines)
    } else if let Some(definition) = between(code, "constexpr ", ";") {
        constant(definition, scope)
    } else if let Some(head) = code.strip_prefix("enum class ") {
        enumeration(head, lines, scope)
    } else {
        structure(code, template, lines, scope)
    }
}

fn launcher(head: &str, lines: &mut Lines) -> Result<(String, Kind), String> {
    let mut head = head.to_owned();
    while !head.contains(')') {
        head += lines.expect_next()?.0.trim();
    }
    let parts = head.split_once("(const ").and_then(|(name, rest)| {
        let (args, rest) = rest.split_once("& ")?;
        rest.split_once(',')?.1.trim().starts_with("cudaStream_t stream)").then_some((name, args))
    });
    let (name, args) = parts.ok_or("a launcher takes `(const Args& args, cudaStream_t stream)`")?;
    Ok((identifier(name)?, Kind::Launcher { args: args.into() }))
}

fn constant(definition: &str, scope: Scope) -> Result<(String, Kind), String> {
    let parts = definition.split_once(" = ");
    let parts = parts.and_then(|(left, value)| Some((left.rsplit_once(' ')?, value)));
    let ((ty, name), value) = parts.ok_or("expected `constexpr type kName = value;`")?;
    let value = match ty {
        "float" | "double" => value.into(),
        _ => scope.evaluate(value)?.to_string(),
    };
    Ok((identifier(name)?, Kind::Constant { ty: ty.into(), value }))
}

fn enumeration(head: &str, lines: &mut Lines, scope: Scope) -> Result<(String, Kind), String> {
    let parts =
        head.split_once(" : ").and_then(|(name, rest)| Some((name, rest.split_once(" {")?)));
    let (name, (ty, mut code)) = parts.ok_or("expected `enum class Name : type {`")?;
    let (mut variants, mut comment) = (Vec::<Variant>::new(), Comment::default());
    loop {
        let entries = code.trim_end_matches("};").split(',').map(str::trim);
        for entry in entries.filter(|entry| !entry.is_empty()) {
            let (name, value) = match entry.split_once(" = ") {
                Some((name, value)) => (name, scope.evaluate(value)?),
                None => (entry, variants.last().map_or(0, |last| last.value + 1)),
            };
            let comment = mem::take(&mut comment);
            variants.push(Variant { name: identifier(name)?, value, comment });
        }
        if code.ends_with("};") {
            return Ok((identifier(name)?, Kind::Enum { ty: ty.into(), variants }));
        }
        (code, comment) = lines.expect_next()?;
    }
}

fn structure(
    head: &str,
    template: Option<&str>,
    lines: &mut Lines,
    scope: Scope,
) -> Result<(String, Kind), String> {
    let union = between(head, "union ", " {");
    let name = between(head, "struct ", " {").or(union);
    let name = name.ok_or("only a struct, union, enum class or constexpr can have this tag")?;
    let (alignas, name) = match name.strip_prefix("alignas(").and_then(|it| it.split_once(") ")) {
        Some((bytes, name)) => (Some(scope.evaluate(bytes)? as usize), name),
        None => (None, name),
    };
    let parameter = template.map(|it| identifier(it.trim_start_matches("class "))).transpose()?;
    let (name, mut fields) = (identifier(name)?, Vec::new());
    loop {
        let (code, comment) = lines.expect_next()?;
        if code == "};" {
            let is_union = union.is_some();
            return Ok((name, Kind::Struct(Struct { is_union, parameter, alignas, fields })));
        }
        // Members are indented by two spaces, and the bodies of methods by more.
        let Some(member) = code.strip_prefix("  ").filter(|it| !it.starts_with(' ')) else {
            continue;
        };
        let is_method = member.contains('(') && !member.ends_with(';');
        let is_other = NOT_FIELDS.iter().any(|start| member.starts_with(start));
        if !(is_method || is_other || matches!(member, "}" | "};")) {
            fields.push(field(member, comment).ok_or_else(|| {
                format!("expected `type name;` or `type name[length];`, got `{member}`")
            })?);
        }
    }
}

fn field(member: &str, comment: Comment) -> Option<Field> {
    let member = member.strip_suffix(';').filter(|it| !it.contains([',', ':', '=', '(', '}']))?;
    let (member, len) = match member.strip_suffix(']') {
        Some(array) => array.split_once('[').map(|(member, len)| (member, Some(len.into())))?,
        None => (member, None),
    };
    let (ty, name) = member.rsplit_once(' ')?;
    Some(Field { name: identifier(name).ok()?, ty: ty.into(), len, comment })
}

fn identifier(text: &str) -> Result<String, String> {
    match text.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_') {
        true => Ok(text.into()),
        false => Err(format!("expected a plain name, got `{text}`")),
    }
}

fn between<'a>(text: &'a str, prefix: &str, suffix: &str) -> Option<&'a str> {
    text.strip_prefix(prefix)?.strip_suffix(suffix)
}
