//! Checks every relative link and anchor in the README, the changelog and `docs/`.

use std::{
    collections::HashSet,
    fs,
    path::{Path, PathBuf},
};

use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};

use super::resolve_repo_path;

fn list_markdown_files(directory: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    let paths =
        paths.flat_map(|path| if path.is_dir() { list_markdown_files(&path) } else { vec![path] });
    paths.filter(|path| path.extension().is_some_and(|extension| extension == "md")).collect()
}

/// Returns the anchors that GitHub generates for the headings in `markdown`.
fn collect_anchors(markdown: &str) -> HashSet<String> {
    let (mut anchors, mut heading) = (HashSet::new(), String::new());
    for event in Parser::new(markdown) {
        match event {
            Event::Start(Tag::Heading { .. }) => heading.clear(),
            Event::Text(text) | Event::Code(text) => heading += &text,
            Event::End(TagEnd::Heading(_)) => {
                heading.retain(|c| c.is_alphanumeric() || " -_".contains(c));
                let base_anchor = heading.to_lowercase().replace(' ', "-");
                let numbered_anchors = (1..).map(|number| format!("{base_anchor}-{number}"));
                let mut candidates = [base_anchor.clone()].into_iter().chain(numbered_anchors);
                anchors.insert(candidates.find(|anchor| !anchors.contains(anchor)).unwrap());
            }
            _ => {}
        }
    }
    anchors
}

fn find_broken_links(page_path: &Path) -> Vec<String> {
    let text = fs::read_to_string(page_path).unwrap();
    let links = Parser::new_ext(&text, Options::ENABLE_TABLES).filter_map(|event| match event {
        Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => Some(dest_url),
        _ => None,
    });
    let is_valid_link = |link: &str| {
        let (file_name, anchor) = link.split_once('#').unwrap_or((link, ""));
        let target_path = if file_name.is_empty() {
            page_path.into()
        } else {
            page_path.with_file_name(file_name)
        };
        target_path.exists()
            && (anchor.is_empty()
                || collect_anchors(&fs::read_to_string(target_path).unwrap()).contains(anchor))
    };
    links
        .filter(|link| !link.contains(':') && !is_valid_link(link))
        .map(|link| link.to_string())
        .collect()
}

#[test]
fn every_link_resolves() {
    let mut page_paths = list_markdown_files(&resolve_repo_path("docs"));
    page_paths.extend(["README.md", "CHANGELOG.md"].map(resolve_repo_path));
    let mut broken_links: Vec<_> =
        page_paths.iter().map(|page| (page, find_broken_links(page))).collect();
    broken_links.retain(|(_, links)| !links.is_empty());
    assert!(broken_links.is_empty(), "{broken_links:#?}");
}

#[test]
fn detects_broken_links() {
    let directory = tempfile::tempdir().unwrap();
    let page_path = directory.path().join("a.md");
    let text = "# The `a_b`, c\n# The `a_b`, c\n```\n# Code\n```\n\
                [1](#the-a_b-c) [2](a.md#the-a_b-c-1) [3](#code) ![4](b.png)";
    fs::write(&page_path, text).unwrap();
    assert_eq!(find_broken_links(&page_path), ["#code", "b.png"]);
}
