//! Runs the code blocks of a guide verbatim, section by section.

use std::{collections::VecDeque, path::Path, process::Stdio};

use pulldown_cmark::{CodeBlockKind, Event, Parser, Tag, TagEnd};
use tokio::{process::Command, time::timeout};

use super::read_with_replacements;
use crate::harness::{Installation, TIMEOUT, TestServer};

const SERVE_COMMAND: &str = "hookrelay serve\n";

pub struct GuideRunner {
    pub installation: Installation,
    server: Option<TestServer>,
    /// The heading and the script of each section that has code.
    sections: VecDeque<(String, String)>,
}

impl GuideRunner {
    pub async fn load(guide_file_name: &str, replacements: &[(&str, &str)]) -> Self {
        let text = read_with_replacements(&format!("docs/guides/{guide_file_name}"), replacements);
        let (mut sections, mut language) = (VecDeque::<(String, String)>::new(), "".into());
        let mut buffer = String::new();
        for event in Parser::new(&text) {
            match event {
                Event::Start(Tag::Heading { .. }) => buffer.clear(),
                Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(fence_language))) => {
                    (language, buffer) = (fence_language, String::new());
                }
                Event::Text(text) => buffer += &text,
                Event::End(TagEnd::Heading(_)) => sections.push_back((buffer.clone(), "".into())),
                Event::End(TagEnd::CodeBlock) => {
                    sections.back_mut().unwrap().1 +=
                        &convert_code_block_to_script(&language, &buffer);
                }
                _ => {}
            }
        }
        sections.retain(|(_, script)| !script.is_empty());
        Self { installation: Installation::new().await, server: None, sections }
    }

    pub fn server(&self) -> &TestServer {
        self.server.as_ref().expect("the guide has not started the relay")
    }

    /// Runs the next section, which must be titled `heading`, and returns its stdout. Shell
    /// variables persist between sections.
    pub async fn run_section(&mut self, heading: &str) -> String {
        let (next_heading, mut script) =
            self.sections.pop_front().expect("the guide has no more sections");
        assert_eq!(next_heading, heading);
        if let Some(server) = &self.server {
            script = script.replace("127.0.0.1:8080", &server.address);
        }
        let script_before_serve = script.strip_suffix(SERVE_COMMAND);
        let script = format!(
            "set -aeo pipefail; touch .variables; . ./.variables\n{}\nexport -p > .variables",
            script_before_serve.unwrap_or(&script)
        );
        let binary_directory =
            Path::new(env!("CARGO_BIN_EXE_hookrelay")).parent().unwrap().display();
        let mut shell = Command::new("bash");
        shell.args(["-c", &script]).current_dir(self.installation.path("")).stdin(Stdio::null());
        shell.env_clear().envs(&self.installation.env).kill_on_drop(true);
        shell.env("PATH", format!("{binary_directory}:{}", std::env::var("PATH").unwrap()));
        let output = timeout(TIMEOUT, shell.output())
            .await
            .expect("the section's script timed out")
            .unwrap();
        assert!(output.status.success(), "{heading}: {output:?}");
        if script_before_serve.is_some() {
            self.server = Some(self.installation.start_server().await);
        }
        String::from_utf8(output.stdout).unwrap()
    }

    pub fn assert_all_sections_ran(self) {
        assert!(self.sections.is_empty(), "sections that were not run: {:?}", self.sections);
    }
}

/// Converts a code block to shell commands. A TOML block is written to the file named in its first
/// line.
fn convert_code_block_to_script(language: &str, code: &str) -> String {
    match (language, code.lines().next().and_then(|line| line.strip_prefix("# "))) {
        ("sh", _) => code.into(),
        ("toml", Some(file_name)) => format!("cat > {file_name} <<'END'\n{code}END\n"),
        _ => panic!("unsupported code block: {code}"),
    }
}
