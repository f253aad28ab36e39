//! Finds sibling modules that import each other in a cycle.
//!
//! An import by or from a descendant counts for the sibling that contains it. A parent and its own
//! children may import each other.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    module_tree::{Module, ModulePath, ModuleTree, SourcePath},
    resolver::{Definition, resolve_path},
};

/// For each importing sibling, the names of the items that it imports from each other sibling.
type ImportGraph = BTreeMap<String, BTreeMap<String, BTreeSet<String>>>;

pub fn find_violations(tree: &ModuleTree) -> Vec<String> {
    let mut violations = Vec::new();
    for (parent_path, graph) in build_graphs(tree) {
        let mut lines = Vec::new();
        for (importing_sibling, imports) in &graph {
            for (imported_sibling, item_names) in imports {
                if is_reachable(&graph, imported_sibling, importing_sibling) {
                    let item_list = Vec::from_iter(item_names.iter().cloned()).join(", ");
                    lines.push(format!("  {importing_sibling} -> {imported_sibling}: {item_list}"));
                }
            }
        }
        if !lines.is_empty() {
            violations.push(format!(
                "import cycle in {}:\n{}",
                parent_path.join("::"),
                lines.join("\n")
            ));
        }
    }
    violations
}

/// Returns the graph of the children of each module.
fn build_graphs(tree: &ModuleTree) -> BTreeMap<ModulePath, ImportGraph> {
    let mut graphs = BTreeMap::<_, ImportGraph>::new();
    for (module_path, module) in &tree.modules {
        for (target_path, item_name) in find_dependencies(tree, module_path, module) {
            let depth = module_path
                .iter()
                .zip(&target_path)
                .take_while(|(left, right)| left == right)
                .count();
            if depth > 0
                && let (Some(importing_sibling), Some(imported_sibling)) =
                    (module_path.get(depth), target_path.get(depth))
            {
                let graph = graphs.entry(module_path[..depth].to_vec()).or_default();
                let imports = graph.entry(importing_sibling.clone()).or_default();
                imports.entry(imported_sibling.clone()).or_default().insert(item_name);
            }
        }
    }
    graphs
}

/// Returns the module and name of each item that `module` refers to.
fn find_dependencies(
    tree: &ModuleTree,
    module_path: &[String],
    module: &Module,
) -> Vec<(ModulePath, String)> {
    let is_variable =
        |path: &SourcePath| matches!(&path[..], [name] if module.variable_names.contains(name));
    let inline_paths = module.inline_paths.iter().filter(|path| !is_variable(path));
    let mut dependencies = Vec::new();
    for path in module.imported_paths.iter().chain(inline_paths) {
        for definition in resolve_path(tree, module_path, path) {
            match definition {
                Definition::Type { module_path: module, name }
                | Definition::Value { module_path: module, name } => {
                    dependencies.push((module, name));
                }
                // Outside `use`, a lone name that matches a module is something else.
                Definition::Module(target_path) if module.imported_paths.contains(path) => {
                    let name = target_path[target_path.len() - 1].clone();
                    dependencies.push((target_path, name));
                }
                Definition::Module(_) | Definition::External => {}
            }
        }
        // The module that the path names is a dependency even if it only re-exports the item.
        if let Some((name, prefix)) = path.split_last() {
            for definition in resolve_path(tree, module_path, prefix) {
                if let Definition::Module(target_path) = definition {
                    dependencies.push((target_path, name.clone()));
                }
            }
        }
    }
    dependencies
}

fn is_reachable(graph: &ImportGraph, start_sibling: &str, end_sibling: &str) -> bool {
    let (mut visited_siblings, mut pending_siblings) = (BTreeSet::new(), vec![start_sibling]);
    while let Some(sibling) = pending_siblings.pop() {
        if visited_siblings.insert(sibling) {
            pending_siblings
                .extend(graph.get(sibling).into_iter().flatten().map(|(name, _)| name.as_str()));
        }
    }
    visited_siblings.contains(end_sibling)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn find_violations_in_source(source: &str) -> Vec<String> {
        find_violations(&ModuleTree::from_sources(&[("app", &[("lib.rs", source)])]))
    }

    #[test]
    fn reports_only_the_imports_in_the_cycle() {
        let violations = find_violations_in_source(
            "mod a { use crate::{b::{B, C}, leaf::Leaf}; pub struct A; }
             mod b { use super::c::run; pub struct B; pub struct C; }
             mod c { use crate::a::A as Renamed; pub fn run() {} }
             mod leaf { pub struct Leaf; }
             mod caller { use crate::a::A; }",
        );
        assert_eq!(
            violations,
            ["import cycle in app:\n  a -> b: B, C\n  b -> c: run\n  c -> a: A"]
        );
    }

    #[test]
    fn detects_each_form_of_reference() {
        for (parent, reference) in [
            ("", "fn run() { crate::a::A::new(); }"),
            ("", "fn run(_: Vec<super::a::A>) {}"),
            ("", "fn run() { use crate::a::A; }"),
            ("", "fn run() { assert!(matches!(1, crate::a::A)); }"),
            ("", "macro_rules! build { () => { $crate::a::A }; }"),
            ("", r#"#[serde(from = "crate::a::A")] struct Stored;"#),
            ("", "mod nested { use super::super::a::A; }"),
            ("pub use a::A;", "use crate::A;"),
            ("use self::a::A as Renamed;", "use super::Renamed;"),
            ("pub use a::*;", "use crate::A;"),
            ("use a::A;", "use super::*; fn run(_: A) {}"),
            ("", "use super::*; fn run(_: a::A) {}"),
        ] {
            let violations = find_violations_in_source(&format!(
                "{parent} mod a {{ use crate::b::B; pub struct A; }}
                 mod b {{ pub struct B; {reference} }}"
            ));
            let expected = ["import cycle in app:\n  a -> b: B\n  b -> a: A"];
            assert_eq!(violations, expected, "{parent} {reference}");
        }
    }

    #[test]
    fn follows_reexports_of_generated_types_and_of_functions_named_like_their_module() {
        let violations = find_violations_in_source(
            "pub use {id::*, verify::verify};
             mod id { define_id!(EventId); fn run() { crate::verify() } }
             mod verify { use crate::EventId; pub fn verify() {} }",
        );
        assert_eq!(
            violations,
            ["import cycle in app:\n  id -> verify: verify\n  verify -> id: EventId"]
        );
    }

    #[test]
    fn reads_modules_from_files() {
        let files = [
            ("src/lib.rs", "mod outer;"),
            ("src/outer.rs", r#"mod a; #[path = "other.rs"] mod b;"#),
            ("src/outer/a/mod.rs", "mod inner; pub struct A;"),
            ("src/outer/a/inner.rs", "use crate::outer::b;"),
            ("src/other.rs", "use super::a::A;"),
        ];
        let violations = find_violations(&ModuleTree::from_sources(&[("app", &files)]));
        assert_eq!(violations, ["import cycle in app::outer:\n  a -> b: b\n  b -> a: A"]);
    }

    #[test]
    fn accepts_references_that_form_no_sibling_cycle() {
        for reference in [
            "use crate::Parent;",
            "use super::*; fn run(_: Parent) {}",
            "use super::*; use std::fmt::Error; fn run(_: Error) {}",
            "use super::*; struct Error; fn run(_: Error) {}",
            "use super::*; fn run(parse: u8) -> u8 { parse }",
            "use super::*; fn run() { check!(value.parse(), Options { parse: 1 }, a); }",
            "/// See [`crate::a::Error`].\n fn run() { let _ = \"crate::a::Error\"; }",
        ] {
            let violations = find_violations_in_source(&format!(
                "use a::{{Error, parse}}; struct Parent(b::B);
                 mod a {{ use crate::b::B; pub struct Error; pub fn parse() {{}} }}
                 mod b {{ pub struct B; {reference} }}"
            ));
            assert!(violations.is_empty(), "{reference}: {violations:?}");
        }
    }
}
