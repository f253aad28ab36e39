//! Resolves a path to its definitions, through imports, re-exports and glob imports.

use crate::module_tree::{BindingKind, ModulePath, ModuleTree};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Definition {
    Module(ModulePath),
    Type {
        module_path: ModulePath,
        name: String,
    },
    Value {
        module_path: ModulePath,
        name: String,
    },
    /// An item of a crate outside the workspace.
    External,
}

/// Returns the definitions of `path` as written in the module `importer_path`. A name may have
/// several, because types and values have separate namespaces. A path to a variant or an associated
/// item resolves to its type.
pub fn resolve_path(
    tree: &ModuleTree,
    importer_path: &[String],
    path: &[String],
) -> Vec<Definition> {
    Resolver { tree, active_lookups: Vec::new() }.resolve(importer_path, path, Namespace::Any)
}

#[derive(Clone, Copy, PartialEq)]
enum Namespace {
    Any,
    /// Modules and types, which are all that can precede `::`.
    Type,
}

struct Resolver<'a> {
    tree: &'a ModuleTree,
    /// Ends the recursion of imports that refer to each other or to their own name.
    active_lookups: Vec<(ModulePath, String, Namespace)>,
}

impl Resolver<'_> {
    fn resolve(
        &mut self,
        importer_path: &[String],
        path: &[String],
        namespace: Namespace,
    ) -> Vec<Definition> {
        let Some((name, prefix)) = path.split_last() else { return Vec::new() };
        if prefix.is_empty() {
            return self.resolve_first_segment(importer_path, name, namespace);
        }
        let mut definitions = Vec::new();
        for parent in self.resolve(importer_path, prefix, Namespace::Type) {
            match parent {
                Definition::Module(module) => {
                    definitions.extend(self.find_name(&module, name, importer_path, namespace));
                }
                other => definitions.push(other),
            }
        }
        definitions
    }

    fn resolve_first_segment(
        &mut self,
        importer_path: &[String],
        name: &str,
        namespace: Namespace,
    ) -> Vec<Definition> {
        let module_path = match name {
            "crate" => importer_path[..1].to_vec(),
            "self" => importer_path.to_vec(),
            _ => {
                let definitions = self.find_name(importer_path, name, importer_path, namespace);
                if !definitions.is_empty() {
                    return definitions;
                }
                vec![name.into()]
            }
        };
        let is_in_workspace = self.tree.modules.contains_key(&module_path);
        vec![if is_in_workspace { Definition::Module(module_path) } else { Definition::External }]
    }

    /// Returns the definitions of `name` in the module `module_path` that are visible from
    /// `importer_path`.
    fn find_name(
        &mut self,
        module_path: &[String],
        name: &str,
        importer_path: &[String],
        namespace: Namespace,
    ) -> Vec<Definition> {
        if name == "super" && module_path.len() > 1 {
            return vec![Definition::Module(module_path[..module_path.len() - 1].into())];
        }
        // A child module is the only definition of its name in the type namespace.
        let child_path = [module_path, &[name.into()]].concat();
        if namespace == Namespace::Type && self.tree.modules.contains_key(&child_path) {
            return vec![Definition::Module(child_path)];
        }
        let lookup = (module_path.to_vec(), name.to_string(), namespace);
        if self.active_lookups.contains(&lookup) {
            return Vec::new();
        }
        self.active_lookups.push(lookup);
        let can_access_private = importer_path.starts_with(module_path);
        let mut definitions = self.find_bindings(module_path, name, can_access_private, namespace);
        if definitions.is_empty() {
            definitions = self.find_glob_imports(module_path, name, can_access_private, namespace);
        }
        // Only a capitalised name is taken for a generated item. The others may be crate names.
        if definitions.is_empty()
            && name.starts_with(char::is_uppercase)
            && self.tree.modules[module_path].macro_argument_names.contains(name)
        {
            definitions
                .push(Definition::Type { module_path: module_path.into(), name: name.into() });
        }
        self.active_lookups.pop();
        definitions
    }

    fn find_bindings(
        &mut self,
        module_path: &[String],
        name: &str,
        can_access_private: bool,
        namespace: Namespace,
    ) -> Vec<Definition> {
        let bindings = self.tree.modules[module_path].bindings.get(name).into_iter().flatten();
        let mut definitions = Vec::new();
        for binding in bindings.filter(|binding| can_access_private || !binding.is_private) {
            let (module_path, name) = (module_path.to_vec(), name.to_string());
            match &binding.kind {
                BindingKind::Module => {
                    definitions.push(Definition::Module([module_path, vec![name]].concat()))
                }
                BindingKind::Type => definitions.push(Definition::Type { module_path, name }),
                BindingKind::Value if namespace == Namespace::Type => {}
                BindingKind::Value => definitions.push(Definition::Value { module_path, name }),
                // `use name;` re-exports a `macro_rules!` macro, whose own binding is private.
                BindingKind::Import(path) if path[..] == [name.as_str()] => {
                    definitions.push(Definition::Value { module_path, name });
                }
                BindingKind::Import(path) => {
                    definitions.extend(self.resolve(&module_path, path, namespace))
                }
            }
        }
        definitions
    }

    fn find_glob_imports(
        &mut self,
        module_path: &[String],
        name: &str,
        can_access_private: bool,
        namespace: Namespace,
    ) -> Vec<Definition> {
        let globs = &self.tree.modules[module_path].glob_imports;
        let mut definitions = Vec::new();
        for glob in globs.iter().filter(|glob| can_access_private || !glob.is_private) {
            for source in self.resolve(module_path, &glob.path, Namespace::Type) {
                if let Definition::Module(source) = source {
                    definitions.extend(self.find_name(&source, name, module_path, namespace));
                }
            }
        }
        definitions
    }
}
