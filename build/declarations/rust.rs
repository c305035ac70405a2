//! Spells a declaration in Rust.

use super::{Comment, Declaration, Field, Kind, Scope, Struct, Variant};
use super::{built_in, template_and_argument};

pub(super) fn item(declaration: &Declaration, scope: Scope) -> String {
    let Declaration { name, comment, .. } = declaration;
    let docs = comment.docs();
    match &declaration.kind {
        Kind::Constant { ty, value } => {
            let ty = value_type(if ty == "int" { "size_t" } else { ty }, comment, None, scope);
            let (name, value) = (constant_name(name), value.trim_end_matches('f'));
            format!("{docs}pub const {name}: {ty} = {value};\n")
        }
        Kind::Enum { ty, variants } => {
            let (ty, derives) = (type_name(ty, None, scope), comment.derives());
            let default = if comment.has_option("Default") { "#[default]\n" } else { "" };
            let open =
                if comment.has_option("non_exhaustive") { "#[non_exhaustive]\n" } else { "" };
            let variants: String = variants.iter().map(variant).collect();
            format!(
                "{docs}{open}#[repr({ty})]\n#[derive({derives}, Debug, PartialEq, Eq)]\n\
                 pub enum {name} {{\n{default}{variants}}}\n"
            )
        }
        Kind::Struct(body) => {
            let keyword = if body.is_union { "union" } else { "struct" };
            let align = body.alignas.map(|bytes| format!(", align({bytes})")).unwrap_or_default();
            let generics = body.parameter.as_ref().map(|it| format!("<{it}>")).unwrap_or_default();
            let visibility = if comment.has_option("private") { "" } else { "pub " };
            let fields = body.fields.iter().map(|field| {
                let (docs, ty) = (field.comment.docs(), field_type(field, body, scope));
                format!("{docs}{visibility}{}: {ty},\n", field.name)
            });
            let (derives, fields) = (comment.derives(), fields.collect::<String>());
            format!(
                "{docs}#[repr(C{align})]\n#[derive({derives})]\n\
                 pub {keyword} {name}{generics} {{\n{fields}}}\n"
            )
        }
        Kind::Launcher { args } => format!(
            "unsafe extern \"C\" {{\n{docs}\
             fn {name}(args: &{}, stream: crate::cuda::Stream) -> crate::cuda::Status;\n}}\n",
            type_name(args, None, scope)
        ),
    }
}

fn variant(Variant { name, value, comment }: &Variant) -> String {
    format!("{}{} = {value},\n", comment.docs(), variant_name(name))
}

/// Turns `kRowZero` into `RowZero`.
pub(super) fn variant_name(name: &str) -> &str {
    name.strip_prefix('k').unwrap_or(name)
}

/// Turns `kMaxLevels` into `MAX_LEVELS`.
pub(super) fn constant_name(name: &str) -> String {
    let mut words = String::new();
    for letter in variant_name(name).chars() {
        if letter.is_ascii_uppercase() && !words.is_empty() {
            words.push('_');
        }
        words.push(letter.to_ascii_uppercase());
    }
    words
}

pub(super) fn field_type(field: &Field, owner: &Struct, scope: Scope) -> String {
    let ty = value_type(&field.ty, &field.comment, owner.parameter.as_deref(), scope);
    match &field.len {
        // As a number, the length needs no import.
        Some(len) if field.comment.rust_type().is_none() => {
            format!("[{ty}; {}]", scope.evaluate(len).expect("the struct has been laid out"))
        }
        _ => ty,
    }
}

/// The type of a field or a constant.
fn value_type(ty: &str, comment: &Comment, parameter: Option<&str>, scope: Scope) -> String {
    match (comment.rust_type(), ty) {
        (Some(chosen), _) => chosen.into(),
        (None, "int64_t" | "uint64_t") => "usize".into(),
        (None, _) => type_name(ty, parameter, scope),
    }
}

pub(super) fn type_name(ty: &str, parameter: Option<&str>, scope: Scope) -> String {
    if let Some(target) = ty.strip_suffix('*') {
        let (access, target) =
            target.strip_prefix("const ").map_or(("mut", target), |it| ("const", it));
        let name = template_and_argument(target).map_or(target, |(name, _)| name);
        let is_known = Some(name) == parameter || scope.find(name).is_some();
        format!("*{access} {}", type_name(if is_known { target } else { "char" }, parameter, scope))
    } else if let Some((name, argument)) = template_and_argument(ty) {
        format!("{name}<{}>", type_name(argument, parameter, scope))
    } else {
        built_in(ty).map_or(ty, |(name, _)| name).into()
    }
}

impl Comment {
    fn docs(&self) -> String {
        let text = self.lines.join("\n");
        text.trim().lines().map(|line| format!("/// {line}\n")).collect()
    }

    fn rust_type(&self) -> Option<&str> {
        self.tag.as_deref().filter(|tag| !tag.is_empty())
    }

    fn options(&self) -> impl Iterator<Item = &str> {
        self.tag.iter().flat_map(|tag| tag.split_terminator(',')).map(str::trim)
    }

    fn has_option(&self, name: &str) -> bool {
        self.options().any(|option| option == name)
    }

    fn derives(&self) -> String {
        let chosen = self.options().filter_map(|option| match option {
            "private" | "non_exhaustive" => None,
            "Pod" => Some("bytemuck::Pod, bytemuck::Zeroable"),
            other => Some(other),
        });
        ["Clone", "Copy"].into_iter().chain(chosen).collect::<Vec<_>>().join(", ")
    }
}
