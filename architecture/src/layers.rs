//! Finds dependencies between crates that break the layer order.

use crate::workspace::{Dependency, Package};

/// A crate may depend only on those before it, in its tests too.
const LAYERS: [&str; 13] = [
    "hookrelay-model",
    "hookrelay-templates",
    "hookrelay-providers",
    "hookrelay-sinks",
    "hookrelay-config",
    "hookrelay-store",
    TRANSPORT_CRATE,
    "hookrelay-registry",
    "hookrelay-engine",
    CONTROL_CRATE,
    "hookrelay-github",
    "hookrelay-server",
    "hookrelay",
];
/// This crate may take any position before [`CONTROL_CRATE`].
const API_TYPES_CRATE: &str = "hookrelay-api-types";
const CONTROL_CRATE: &str = "hookrelay-control";
const TRANSPORT_CRATE: &str = "hookrelay-transport";
const FORBIDDEN_FOR_TRANSPORT: [&str; 3] =
    ["hookrelay-store", "hookrelay-registry", "hookrelay-engine"];
/// These may depend on any layer. A layer may have them only as dev-dependencies.
const DEVELOPMENT_CRATES: [&str; 3] =
    ["hookrelay-architecture", "hookrelay-bench", "hookrelay-fuzz"];

pub fn find_violations(packages: &[Package]) -> Vec<String> {
    let layer_order = build_layer_order(packages);
    let mut violations = Vec::new();
    for Package { name, dependencies } in packages {
        if !layer_order.contains(&name.as_str()) && !DEVELOPMENT_CRATES.contains(&name.as_str()) {
            violations.push(format!("{name} is missing from the layer order"));
        }
        for dependency in dependencies {
            if let Some(reason) = find_violation_reason(&layer_order, name, dependency) {
                violations.push(format!("{name} depends on {}, {reason}", dependency.name));
            }
        }
    }
    violations
}

/// Inserts [`API_TYPES_CRATE`] at the earliest position that its dependencies allow.
fn build_layer_order(packages: &[Package]) -> Vec<&'static str> {
    let api_types = packages.iter().find(|package| package.name == API_TYPES_CRATE);
    let mut layer_order = LAYERS.to_vec();
    let candidates = &LAYERS[..find_index(&LAYERS, CONTROL_CRATE).unwrap()];
    let dependencies = api_types.into_iter().flat_map(|package| &package.dependencies);
    let last_index =
        dependencies.filter_map(|dependency| find_index(candidates, &dependency.name)).max();
    layer_order.insert(last_index.map_or(0, |index| index + 1), API_TYPES_CRATE);
    layer_order
}

fn find_violation_reason(
    layer_order: &[&str],
    package_name: &str,
    dependency: &Dependency,
) -> Option<&'static str> {
    let dependency_name = dependency.name.as_str();
    if dependency_name.starts_with("minijinja") && package_name != "hookrelay-templates" {
        return Some("which only hookrelay-templates may use");
    }
    if package_name == TRANSPORT_CRATE && FORBIDDEN_FOR_TRANSPORT.contains(&dependency_name) {
        return Some("but must be independent of the store, the registry and the engine");
    }
    let package_index = find_index(layer_order, package_name)?;
    if DEVELOPMENT_CRATES.contains(&dependency_name) && !dependency.is_dev {
        return Some("which may only be a dev-dependency");
    }
    (find_index(layer_order, dependency_name)? > package_index).then_some("which is a later layer")
}

fn find_index(layer_order: &[&str], name: &str) -> Option<usize> {
    layer_order.iter().position(|layer| *layer == name)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each entry is a package and its only dependency.
    fn find_dependency_violations(entries: &[(&str, &str)]) -> Vec<String> {
        let packages = entries.iter().map(|&(name, dependency)| Package {
            name: name.into(),
            dependencies: vec![Dependency { name: dependency.into(), is_dev: false }],
        });
        find_violations(&Vec::from_iter(packages))
    }

    #[test]
    fn accepts_dependencies_on_earlier_layers() {
        let violations = find_dependency_violations(&[
            ("hookrelay-templates", "minijinja"),
            (TRANSPORT_CRATE, "hookrelay-config"),
            (API_TYPES_CRATE, "hookrelay-model"),
            ("hookrelay-store", API_TYPES_CRATE),
            ("hookrelay-bench", "hookrelay-server"),
        ]);
        assert!(violations.is_empty(), "{violations:?}");
    }

    #[test]
    fn reports_each_forbidden_dependency() {
        for (package, dependency) in [
            ("hookrelay-model", "hookrelay-store"),
            (CONTROL_CRATE, "hookrelay-github"),
            (TRANSPORT_CRATE, "hookrelay-store"),
            (API_TYPES_CRATE, CONTROL_CRATE),
            ("hookrelay-sinks", "minijinja"),
            ("hookrelay-bench", "minijinja"),
            ("hookrelay-store", "hookrelay-fuzz"),
        ] {
            let violations = find_dependency_violations(&[(package, dependency)]);
            let expected = format!("{package} depends on {dependency}, ");
            assert!(
                matches!(&violations[..], [violation] if violation.starts_with(&expected)),
                "{expected}: {violations:?}"
            );
        }
    }

    #[test]
    fn api_types_follows_its_own_dependencies() {
        let violations = find_dependency_violations(&[
            (API_TYPES_CRATE, "hookrelay-store"),
            ("hookrelay-sinks", API_TYPES_CRATE),
        ]);
        assert_eq!(
            violations,
            ["hookrelay-sinks depends on hookrelay-api-types, which is a later layer"]
        );
    }

    #[test]
    fn reports_a_crate_without_a_layer() {
        let violations = find_dependency_violations(&[("hookrelay-extra", "serde")]);
        assert_eq!(violations, ["hookrelay-extra is missing from the layer order"]);
    }
}
