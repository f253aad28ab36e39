//! Finds workspace types whose inherent and trait `impl` blocks are spread over too many files.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    module_tree::ModuleTree,
    resolver::{Definition, resolve_path},
};

const MAX_FILES_PER_TYPE: usize = 3;

pub fn find_violations(tree: &ModuleTree) -> Vec<String> {
    let mut files_by_type = BTreeMap::<_, BTreeSet<_>>::new();
    for (module_path, module) in &tree.modules {
        let file = module.file.display().to_string();
        for definition in
            module.impl_types.iter().flat_map(|path| resolve_path(tree, module_path, path))
        {
            if let Definition::Type { module_path: defining_module_path, name } = definition {
                let type_name = format!("{}::{name}", defining_module_path.join("::"));
                files_by_type.entry(type_name).or_default().insert(file.clone());
            }
        }
    }
    files_by_type
        .into_iter()
        .filter(|(_, files)| files.len() > MAX_FILES_PER_TYPE)
        .map(|(type_name, files)| {
            let (file_count, file_list) = (files.len(), Vec::from_iter(files).join("\n  ")); format!("{type_name} has impl blocks in {file_count} files (maximum {MAX_FILES_PER_TYPE}):\n  {file_list}")
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the violations of a crate whose type `Store` has `impl` blocks in three files, plus
    /// `extra_source`.
    fn find_violations_with_extra_file(extra_source: &str) -> Vec<String> {
        let files = [
            ("lib.rs", "mod a; mod b; mod c; mod extra; pub use a::Store;"),
            ("a.rs", "pub struct Store; impl Store {} mod tests { impl super::Store {} }"),
            ("b.rs", "use crate::Store; impl Store {} impl Clone for Store {}"),
            ("c.rs", "impl Drop for crate::a::Store {}"),
            ("extra.rs", extra_source),
        ];
        find_violations(&ModuleTree::from_sources(&[("app", &files)]))
    }

    #[test]
    fn reports_type_exceeding_max_files() {
        for source in [
            "use crate::Store as Renamed; impl Renamed {}",
            "use super::*; impl<T> From<T> for &Store {}",
        ] {
            let expected = "app::a::Store has impl blocks in 4 files (maximum 3):\n  a.rs\n  b.rs\n  \
                     c.rs\n  extra.rs";
            assert_eq!(find_violations_with_extra_file(source), [expected], "{source}");
        }
    }

    #[test]
    fn distinguishes_types_by_defining_module() {
        for source in [
            "use super::*; struct Store; impl Store {}",
            "use external::Store; impl Local for Store {}",
            "impl From<crate::Store> for String {}",
        ] {
            let violations = find_violations_with_extra_file(source);
            assert!(violations.is_empty(), "{source}: {violations:?}");
        }
    }

    #[test]
    fn counts_files_in_other_crates() {
        let source = "impl Local for model::Time {}";
        let tree = ModuleTree::from_sources(&[
            ("model", &[("model.rs", "pub struct Time; impl Time {}")]),
            ("a", &[("a.rs", source)]),
            ("b", &[("b.rs", source)]),
            ("c", &[("c.rs", source)]),
        ]);
        let expected = "model::Time has impl blocks in 4 files (maximum 3):\n  a.rs\n  b.rs\n  \
                 c.rs\n  model.rs";
        assert_eq!(find_violations(&tree), [expected]);
    }
}
