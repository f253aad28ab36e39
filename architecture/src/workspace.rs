//! Reads the packages and targets of the workspace from `cargo metadata`.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::Value;

use crate::module_tree::ModuleTree;

pub struct Workspace {
    pub packages: Vec<Package>,
    root_directory: PathBuf,
    /// The name and root file of each library, binary, test, benchmark, example and build script.
    targets: Vec<(String, PathBuf)>,
}

pub struct Package {
    pub name: String,
    pub dependencies: Vec<Dependency>,
}

pub struct Dependency {
    pub name: String,
    pub is_dev: bool,
}

impl Workspace {
    pub fn load() -> Self {
        let output = Command::new(env!("CARGO"))
            .args(["metadata", "--no-deps", "--offline", "--format-version=1"])
            .output()
            .unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();
        let root_directory = PathBuf::from(get_text(&metadata, "workspace_root"));
        let targets = iter_array(&metadata, "packages")
            .flat_map(|package| iter_array(package, "targets"))
            .map(|target| parse_target(target, &root_directory))
            .collect();
        let packages = iter_array(&metadata, "packages").map(parse_package).collect();
        Self { packages, root_directory, targets }
    }

    pub fn parse_sources(&self) -> ModuleTree {
        let read_file = |file: &Path| fs::read_to_string(self.root_directory.join(file)).ok();
        let mut tree = ModuleTree::default();
        for (name, root_file) in &self.targets {
            tree.add_crate(name, root_file, &read_file);
        }
        tree
    }
}

/// A library is named as other crates import it. Any other target is named by its root file,
/// because target names repeat across packages.
fn parse_target(target: &Value, root_directory: &Path) -> (String, PathBuf) {
    let root_file = Path::new(get_text(target, "src_path")).strip_prefix(root_directory).unwrap();
    let name = match target["kind"][0] == "lib" {
        true => get_text(target, "name").into(),
        false => root_file.display().to_string(),
    };
    (name, root_file.into())
}

fn parse_package(package: &Value) -> Package {
    let dependencies = iter_array(package, "dependencies").map(|dependency| Dependency {
        name: get_text(dependency, "name").into(),
        is_dev: dependency["kind"] == "dev",
    });
    Package { name: get_text(package, "name").into(), dependencies: dependencies.collect() }
}

fn get_text<'a>(object: &'a Value, key: &str) -> &'a str {
    object[key].as_str().unwrap()
}

fn iter_array<'a>(object: &'a Value, key: &str) -> std::slice::Iter<'a, Value> {
    object[key].as_array().unwrap().iter()
}
