//! Lays structs out by the rules of C, and lists the numbers that both compilers must confirm.

use super::{Declaration, Kind, Scope, Struct, built_in, rust, template_and_argument};

/// A template is checked with the narrowest and the widest argument. Both compilers lay out its
/// other instances by the same rules.
const SAMPLE_ARGUMENTS: [&str; 2] = ["uint8_t", "uint64_t"];

/// A constant expression in each language, and the value that both must have.
pub(super) struct Check {
    pub in_cuda: String,
    pub in_rust: String,
    pub value: String,
}

fn check(in_cuda: String, in_rust: String, value: impl ToString) -> Check {
    Check { in_cuda, in_rust, value: value.to_string() }
}

pub(super) fn of(declaration: &Declaration, scope: Scope) -> Result<Vec<Check>, String> {
    let name = &declaration.name;
    match &declaration.kind {
        Kind::Launcher { .. } => Ok(Vec::new()),
        Kind::Constant { value, .. } => {
            Ok(vec![check(name.clone(), rust::constant_name(name), value)])
        }
        Kind::Enum { variants, .. } => {
            let values = variants.iter().map(|variant| {
                let in_cuda = format!("int64_t({name}::{})", variant.name);
                let in_rust = format!("{name}::{} as i64", rust::variant_name(&variant.name));
                check(in_cuda, in_rust, variant.value)
            });
            Ok(of_type(name, name, Layout::of(name, None, scope)?).chain(values).collect())
        }
        Kind::Struct(body) if body.parameter.is_none() => of_struct(name, body, None, scope),
        Kind::Struct(body) => {
            let checks = SAMPLE_ARGUMENTS.map(|sample| of_struct(name, body, Some(sample), scope));
            Ok(checks.into_iter().collect::<Result<Vec<_>, _>>()?.into_iter().flatten().collect())
        }
    }
}

fn of_type(cuda: &str, rust: &str, layout: Layout) -> impl Iterator<Item = Check> + use<> {
    let size = check(format!("sizeof({cuda})"), format!("size_of::<{rust}>()"), layout.size);
    let align = check(format!("alignof({cuda})"), format!("align_of::<{rust}>()"), layout.align);
    [size, align].into_iter()
}

fn of_struct(
    name: &str,
    body: &Struct,
    argument: Option<&str>,
    scope: Scope,
) -> Result<Vec<Check>, String> {
    let cuda = argument.map_or(name.into(), |argument| format!("{name}<{argument}>"));
    let rust = rust::type_name(&cuda, None, scope);
    let argument = argument.map(|argument| Layout::of(argument, None, scope)).transpose()?;
    let (layout, spans) = Layout::of_struct(body, argument, scope)?;
    let mut checks: Vec<_> = of_type(&cuda, &rust, layout).collect();
    for (field, Span { offset, size }) in body.fields.iter().zip(spans) {
        let (name, ty) = (&field.name, rust::field_type(field, body, scope));
        let in_rust = format!("std::mem::offset_of!({rust}, {name})");
        checks.push(check(format!("offsetof({cuda}, {name})"), in_rust, offset));
        // Outside its template, a type that names the parameter has no meaning.
        if !body.parameter.as_ref().is_some_and(|parameter| ty.contains(parameter)) {
            checks.push(check(
                format!("sizeof({cuda}::{name})"),
                format!("size_of::<{ty}>()"),
                size,
            ));
        }
    }
    Ok(checks)
}

#[derive(Clone, Copy)]
struct Layout {
    size: usize,
    align: usize,
}

/// The bytes of a field within its struct.
struct Span {
    offset: usize,
    size: usize,
}

impl Layout {
    /// Inside a template, `parameter` has the name and the layout of its parameter.
    fn of(ty: &str, parameter: Option<(&str, Self)>, scope: Scope) -> Result<Self, String> {
        if let Some((_, layout)) = parameter.filter(|&(name, _)| name == ty) {
            return Ok(layout);
        }
        if let Some((_, size)) = built_in(if ty.ends_with('*') { "size_t" } else { ty }) {
            return Ok(Self { size, align: size });
        }
        let (name, argument) = match template_and_argument(ty) {
            Some((name, argument)) => (name, Some(Self::of(argument, parameter, scope)?)),
            None => (ty, None),
        };
        match scope.find(name) {
            Some(Kind::Enum { ty, .. }) => Self::of(ty, None, scope),
            Some(Kind::Struct(body)) => Ok(Self::of_struct(body, argument, scope)?.0),
            _ => Err(format!("the type `{name}` is neither built in nor tagged with [rust]")),
        }
    }

    fn of_struct(
        body: &Struct,
        argument: Option<Self>,
        scope: Scope,
    ) -> Result<(Self, Vec<Span>), String> {
        let (mut end, mut align, mut spans) = (0_usize, body.alignas.unwrap_or(1), Vec::new());
        for field in &body.fields {
            let element = Self::of(&field.ty, body.parameter.as_deref().zip(argument), scope)?;
            let len = field.len.as_ref().map_or(Ok(1), |len| scope.evaluate(len))?;
            let offset = if body.is_union { 0 } else { end.next_multiple_of(element.align) };
            let size = element.size * len as usize;
            (end, align) = (end.max(offset + size), align.max(element.align));
            spans.push(Span { offset, size });
        }
        Ok((Self { size: end.next_multiple_of(align), align }, spans))
    }
}
