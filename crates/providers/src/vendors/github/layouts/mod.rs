//! Declarative layouts for the events that need no custom code. The caller prefixes each title with
//! the repository name.

mod ci_cd;
mod comments;
mod members;
mod projects;
mod repository;

use crate::describe::Layout;

pub(super) fn find_layout(event_name: &str, action: &str) -> Option<Layout> {
    comments::find_layout(event_name, action)
        .or_else(|| ci_cd::find_layout(event_name, action))
        .or_else(|| repository::find_layout(event_name, action))
        .or_else(|| members::find_layout(event_name, action))
        .or_else(|| projects::find_layout(event_name))
}
