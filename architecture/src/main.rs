//! Tests the structure of the workspace: import cycles, scattered `impl` blocks and crate layers.
//!
//! This package depends on no other workspace crate, so `cargo test -p hookrelay-architecture`
//! builds quickly and runs even if the product does not compile.
//!
//! The checks read syntax only. They do not see method calls or `impl` blocks that a macro
//! generates.

#![allow(clippy::unwrap_used, clippy::expect_used)]

mod cycles;
mod impl_blocks;
mod layers;
mod module_tree;
mod resolver;
mod token_paths;
mod workspace;

use std::sync::LazyLock;

use crate::{module_tree::ModuleTree, workspace::Workspace};

static WORKSPACE: LazyLock<Workspace> = LazyLock::new(Workspace::load);
static MODULE_TREE: LazyLock<ModuleTree> = LazyLock::new(|| WORKSPACE.parse_sources());

#[track_caller]
fn assert_no_violations(violations: &[String], hint: &str) {
    assert!(violations.is_empty(), "\n{}\n\n{hint}\n", violations.join("\n"));
}

#[test]
fn sibling_modules_form_no_cycle() {
    assert_no_violations(
        &cycles::find_violations(&MODULE_TREE),
        "Move the shared items to a module that imports none of these modules.",
    );
}

#[test]
fn impl_blocks_of_a_type_span_at_most_three_files() {
    assert_no_violations(
        &impl_blocks::find_violations(&MODULE_TREE),
        "Split the type into components, or move its impl blocks together.",
    );
}

#[test]
fn crates_depend_only_on_earlier_layers() {
    assert_no_violations(
        &layers::find_violations(&WORKSPACE.packages),
        "The layer order is in architecture/src/layers.rs.",
    );
}
