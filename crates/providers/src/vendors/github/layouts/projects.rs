//! Labels, milestones and projects.

use crate::describe::Layout;

pub(super) fn find_layout(event_name: &str) -> Option<Layout> {
    let with_title = Layout::with_title;
    let projects_link = "{sender.html_url:origin}/orgs/{organization.login:url_encode}/projects";
    Some(match event_name {
        "label" => with_title("{sender.login} {action:humanize} label {label.name}")
            .fields(&[("Former name", "{changes.name.from}")])
            .body("{label.description}")
            .url("{repository.html_url}/labels"),
        "milestone" => with_title("{sender.login} {action:humanize} milestone {milestone.title}")
            .fields(&[("Due", "{milestone.due_on}")])
            .body("{milestone.description:markdown}")
            .url("{milestone.html_url}"),
        "project" => with_title("{sender.login} {action:humanize} project {project.name}")
            .body("{project.body:markdown}")
            .url("{project.html_url}"),
        "project_card" => with_title(
            "{sender.login} {action:humanize} a project card<: {project_card.note:first_line}>",
        )
        .body("{project_card.note:markdown}")
        .url("{repository.html_url}/projects"),
        "project_column" => {
            with_title("{sender.login} {action:humanize} project column {project_column.name}")
                .url("{repository.html_url}/projects")
        }
        "projects_v2" => with_title("{sender.login} {action:humanize} project {projects_v2.title}")
            .body("{projects_v2.short_description}")
            .url(
                "{sender.html_url:origin}/orgs/{organization.login:url_encode}/projects/\
                 {projects_v2.number:url_encode}",
            ),
        "projects_v2_item" => with_title(
            "{sender.login} {action:humanize} a project item< ({projects_v2_item.content_type})>",
        )
        .fields(&[("Field", "{changes.field_value.field_name}<: {changes.field_value.to.name}>")])
        .url(projects_link),
        "projects_v2_status_update" => with_title(
            "{sender.login} {action:humanize} a project status update< \
             ({projects_v2_status_update.status:sentence_case})>",
        )
        .body("{projects_v2_status_update.body:markdown}")
        .url(projects_link),
        _ => return None,
    })
}
