//! Reads as much of an op's schema as it takes to hold the op's function to it.

use super::parameter::STRUCTURE;

/// An op's schema, such as `add(Tensor x, SymInt[] sizes, bool exact=False) -> (Tensor, Tensor)`.
#[derive(Clone, Copy)]
pub struct Schema(pub &'static str);

/// The types of an op's arguments and results, as a kernel receives them.
#[derive(Debug)]
pub struct Signature {
    pub arguments: Vec<String>,
    pub results: Vec<String>,
}

impl Signature {
    /// Compares a function's types with a schema's, which does not spell out a structure's fields.
    pub fn matches(&self, stated: &Self) -> bool {
        let is_alike = |(ours, theirs): (&String, &String)| {
            ours == theirs || ours.starts_with(STRUCTURE) && theirs.starts_with(STRUCTURE)
        };
        self.results == stated.results
            && self.arguments.len() == stated.arguments.len()
            && self.arguments.iter().zip(&stated.arguments).all(is_alike)
    }
}

impl Schema {
    pub fn name(self) -> &'static str {
        self.0.split('(').next().unwrap_or_default()
    }

    /// A private op `_x` or `_x__variant` serves the public `x`, which is the name that users know.
    pub fn public_name(self) -> &'static str {
        self.name().trim_start_matches('_').split("__").next().unwrap_or_default()
    }

    pub fn argument_name(self, position: usize) -> &'static str {
        let argument = items(self.arguments_and_results().0).nth(position).unwrap_or_default();
        argument.split([' ', '=']).nth(1).unwrap_or_default()
    }

    pub fn signature(self) -> Signature {
        let (arguments, results) = self.arguments_and_results();
        Signature {
            arguments: items(arguments).map(type_of).collect(),
            results: items(results).map(type_of).collect(),
        }
    }

    /// Puts the fields of the function's structures in the places of their names.
    pub fn expanded(self, function: &Signature) -> String {
        let mut text = self.0.to_owned();
        for (stated, actual) in items(self.arguments_and_results().0).zip(&function.arguments) {
            if let Some(fields) = actual.strip_prefix(STRUCTURE) {
                text = text.replacen(stated, fields, 1);
            }
        }
        text
    }

    fn arguments_and_results(self) -> (&'static str, &'static str) {
        self.0[self.name().len()..].split_once(" -> ").unwrap_or_default()
    }
}

/// The type `Tensor(a!)`, which an op writes, becomes `Tensor!`.
fn type_of(item: &str) -> String {
    let stated = item.split(' ').next().unwrap_or(item);
    match stated.split_once('(').zip(stated.split_once("!)")) {
        Some(((before, _), (_, after))) => format!("{before}!{after}"),
        None => stated.replace("SymInt", "int"),
    }
}

fn items(list: &str) -> impl Iterator<Item = &str> {
    list.trim_matches(['(', ')']).split(',').map(str::trim).filter(|item| !item.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_names_and_types() {
        let schema = Schema("_cut(Tensor[] parts, SymInt? size=None) -> (Tensor, SymInt[])");
        assert_eq!((schema.name(), schema.public_name()), ("_cut", "cut"));
        assert_eq!(Schema("_cut_up__list() -> ()").public_name(), "cut_up");
        assert_eq!((schema.argument_name(0), schema.argument_name(1)), ("parts", "size"));
        assert_eq!(schema.signature().arguments, ["Tensor[]", "int?"]);
        assert_eq!(schema.signature().results, ["Tensor", "int[]"]);
        let in_place = Schema("fix(Tensor(a!) ids, Tensor(b!)? weights=None) -> ()").signature();
        assert_eq!(in_place.arguments, ["Tensor!", "Tensor!?"]);
        assert!(in_place.results.is_empty());
    }
}
