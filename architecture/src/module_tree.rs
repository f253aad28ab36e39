//! Parses crates into modules, and records what each module defines, imports and refers to.
//!
//! An item or a `use` declaration inside a function counts as part of the enclosing module.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use syn::{
    Expr, ExprLit, Ident, Item, ItemMod, Lit, Type, UseTree, Visibility,
    visit::{self, Visit},
};

use crate::token_paths::{find_paths, find_quoted_paths};

/// The crate name, then the name of each nested module.
pub type ModulePath = Vec<String>;
/// The segments of a path as written in the source.
pub type SourcePath = Vec<String>;
type ReadFile<'a> = &'a dyn Fn(&Path) -> Option<String>;

#[derive(Default)]
pub struct ModuleTree {
    pub modules: BTreeMap<ModulePath, Module>,
}

#[derive(Default)]
pub struct Module {
    pub file: PathBuf,
    pub bindings: BTreeMap<String, Vec<Binding>>,
    pub glob_imports: Vec<GlobImport>,
    /// The paths in `use` declarations.
    pub imported_paths: BTreeSet<SourcePath>,
    /// All other paths.
    pub inline_paths: BTreeSet<SourcePath>,
    pub variable_names: BTreeSet<String>,
    /// The names in the arguments of item macros, which those macros may define.
    pub macro_argument_names: BTreeSet<String>,
    /// The self type of each `impl` block.
    pub impl_types: Vec<SourcePath>,
}

pub struct Binding {
    pub kind: BindingKind,
    pub is_private: bool,
}

pub enum BindingKind {
    Module,
    Type,
    Value,
    Import(SourcePath),
}

pub struct GlobImport {
    pub path: SourcePath,
    pub is_private: bool,
}

impl ModuleTree {
    pub fn add_crate(&mut self, name: &str, root_file: &Path, read_file: ReadFile) {
        self.add_file(vec![name.into()], root_file, root_file.parent().unwrap(), read_file);
    }

    /// Builds a tree from the name and source of each file of each crate. The first file of a crate
    /// is its root.
    pub fn from_sources(crates: &[(&str, &[(&str, &str)])]) -> Self {
        let mut tree = Self::default();
        for (name, files) in crates {
            let read_file = |file: &Path| {
                files.iter().find(|entry| Path::new(entry.0) == file).map(|entry| entry.1.into())
            };
            tree.add_crate(name, Path::new(files[0].0), &read_file);
        }
        tree
    }

    fn add_file(&mut self, path: ModulePath, file: &Path, directory: &Path, read_file: ReadFile) {
        let source = read_file(file).unwrap_or_else(|| panic!("cannot read {}", file.display()));
        let syntax = syn::parse_file(&source)
            .unwrap_or_else(|error| panic!("cannot parse {}: {error}", file.display()));
        self.add_module(path, &syntax.items, file, directory, read_file);
    }

    /// `directory` contains the files of the module's children.
    fn add_module(
        &mut self,
        path: ModulePath,
        items: &[Item],
        file: &Path,
        directory: &Path,
        read_file: ReadFile,
    ) {
        let module = Module { file: file.into(), ..Module::default() };
        let mut collector = ModuleCollector { module, children: Vec::new() };
        items.iter().for_each(|item| collector.visit_item(item));
        for child in collector.children {
            let name = child.ident.to_string();
            let child_directory = directory.join(name.trim_start_matches("r#"));
            let child_path = [&path[..], &[name]].concat();
            if let Some((_, items)) = &child.content {
                self.add_module(child_path, items, file, &child_directory, read_file);
            } else if let Some(relative_file) = get_path_attribute(child) {
                let child_file = file.with_file_name(relative_file);
                self.add_file(child_path, &child_file, child_file.parent().unwrap(), read_file);
            } else {
                let child_file = Some(child_directory.with_extension("rs"))
                    .filter(|candidate| read_file(candidate).is_some())
                    .unwrap_or_else(|| child_directory.join("mod.rs"));
                self.add_file(child_path, &child_file, &child_directory, read_file);
            }
        }
        self.modules.insert(path, collector.module);
    }
}

fn get_path_attribute(module: &ItemMod) -> Option<String> {
    let attribute = module.attrs.iter().find(|attribute| attribute.path().is_ident("path"))?;
    match &attribute.meta.require_name_value().ok()?.value {
        Expr::Lit(ExprLit { lit: Lit::Str(text), .. }) => Some(text.value()),
        _ => None,
    }
}

/// Visits the items of one module, without entering its children.
struct ModuleCollector<'ast> {
    module: Module,
    children: Vec<&'ast ItemMod>,
}

impl ModuleCollector<'_> {
    fn add_binding(&mut self, name: &Ident, kind: BindingKind, visibility: &Visibility) {
        let binding = Binding { kind, is_private: is_private(visibility) };
        self.module.bindings.entry(name.to_string()).or_default().push(binding);
    }

    fn add_imports(&mut self, prefix: &[String], tree: &UseTree, visibility: &Visibility) {
        let append_segment = |segment: &Ident| [prefix, &[segment.to_string()]].concat();
        let (name, alias) = match tree {
            UseTree::Name(leaf) => (&leaf.ident, &leaf.ident),
            UseTree::Rename(leaf) => (&leaf.ident, &leaf.rename),
            UseTree::Path(path) => {
                return self.add_imports(&append_segment(&path.ident), &path.tree, visibility);
            }
            UseTree::Group(group) => {
                return group
                    .items
                    .iter()
                    .for_each(|item| self.add_imports(prefix, item, visibility));
            }
            UseTree::Glob(_) => {
                self.module.imported_paths.insert(prefix.into());
                let glob = GlobImport { path: prefix.into(), is_private: is_private(visibility) };
                return self.module.glob_imports.push(glob);
            }
        };
        let path = if name == "self" { prefix.into() } else { append_segment(name) };
        let alias = if alias == "self" { path[path.len() - 1].clone() } else { alias.to_string() };
        self.module.imported_paths.insert(path.clone());
        let binding =
            Binding { kind: BindingKind::Import(path), is_private: is_private(visibility) };
        self.module.bindings.entry(alias).or_default().push(binding);
    }
}

impl<'ast> Visit<'ast> for ModuleCollector<'ast> {
    fn visit_item(&mut self, item: &'ast Item) {
        match item {
            Item::Mod(child) => {
                self.add_binding(&child.ident, BindingKind::Module, &child.vis);
                return self.children.push(child);
            }
            Item::Use(import) => self.add_imports(&[], &import.tree, &import.vis),
            Item::Struct(item) => self.add_binding(&item.ident, BindingKind::Type, &item.vis),
            Item::Enum(item) => self.add_binding(&item.ident, BindingKind::Type, &item.vis),
            Item::Trait(item) => self.add_binding(&item.ident, BindingKind::Type, &item.vis),
            Item::Type(item) => self.add_binding(&item.ident, BindingKind::Type, &item.vis),
            Item::Fn(item) => self.add_binding(&item.sig.ident, BindingKind::Value, &item.vis),
            Item::Const(item) => self.add_binding(&item.ident, BindingKind::Value, &item.vis),
            Item::Static(item) => self.add_binding(&item.ident, BindingKind::Value, &item.vis),
            Item::Impl(block) => self.module.impl_types.extend(get_type_path(&block.self_ty)),
            Item::Macro(item) => match &item.ident {
                Some(name) => self.add_binding(name, BindingKind::Value, &Visibility::Inherited),
                None => {
                    let paths = find_paths(item.mac.tokens.clone()).into_iter();
                    let names = paths.filter(|path| path.len() == 1).flatten();
                    self.module.macro_argument_names.extend(names);
                }
            },
            _ => {}
        }
        visit::visit_item(self, item);
    }

    fn visit_path(&mut self, path: &'ast syn::Path) {
        self.module.inline_paths.insert(to_source_path(path));
        visit::visit_path(self, path);
    }

    fn visit_pat_ident(&mut self, pattern: &'ast syn::PatIdent) {
        // A capitalised name in a pattern is a constant or a variant.
        let name = pattern.ident.to_string();
        match name.starts_with(char::is_uppercase) {
            true => self.module.inline_paths.insert(vec![name]),
            false => self.module.variable_names.insert(name),
        };
        visit::visit_pat_ident(self, pattern);
    }

    fn visit_macro(&mut self, invocation: &'ast syn::Macro) {
        self.visit_path(&invocation.path);
        self.module.inline_paths.extend(find_paths(invocation.tokens.clone()));
    }

    fn visit_meta_list(&mut self, list: &'ast syn::MetaList) {
        self.module.inline_paths.extend(find_paths(list.tokens.clone()));
        self.module.inline_paths.extend(find_quoted_paths(list.tokens.clone()));
    }
}

fn is_private(visibility: &Visibility) -> bool {
    matches!(visibility, Visibility::Inherited)
}

fn get_type_path(self_type: &Type) -> Option<SourcePath> {
    match self_type {
        Type::Path(type_path) => Some(to_source_path(&type_path.path)),
        Type::Reference(reference) => get_type_path(&reference.elem),
        _ => None,
    }
}

fn to_source_path(path: &syn::Path) -> SourcePath {
    path.segments.iter().map(|segment| segment.ident.to_string()).collect()
}
