//! Reads as much of an op's schema as it takes to hold the op's function to it.

/// As in `add(Tensor x, SymInt[] sizes, bool exact=False) -> (Tensor, Tensor)`.
#[derive(Clone, Copy)]
pub struct Schema(pub &'static str);

/// The types of an op's arguments and results, as a kernel receives them.
#[derive(Debug, PartialEq)]
pub struct Signature {
    pub arguments: Vec<String>,
    pub results: Vec<String>,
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

    fn arguments_and_results(self) -> (&'static str, &'static str) {
        self.0[self.name().len()..].split_once(" -> ").unwrap_or_default()
    }
}

/// `Tensor(a!)`, which an op writes, becomes `Tensor!`.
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
