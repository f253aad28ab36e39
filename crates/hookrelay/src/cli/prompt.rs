//! Interactive prompts. Without a terminal, each returns an error that names the flag to use
//! instead.

use std::io::{IsTerminal, stderr, stdin};

use anyhow::{Context, bail, ensure};
use dialoguer::{Confirm, Input, MultiSelect, Password, Select};
use hookrelay_config::read_text_from;

const MAX_VISIBLE_CHOICES: usize = 16;

pub fn is_interactive() -> bool {
    stdin().is_terminal() && stderr().is_terminal()
}

fn require_terminal(question: &str, flag: &str) -> anyhow::Result<()> {
    ensure!(
        is_interactive(),
        "cannot prompt without a terminal: {question}\n  Pass {flag} instead."
    );
    Ok(())
}

/// Prompts until `validate` accepts the input.
pub fn read_line(
    question: &str,
    flag: &str,
    default_value: Option<&str>,
    validate: impl Fn(&str) -> Result<(), String>,
) -> anyhow::Result<String> {
    require_terminal(question, flag)?;
    let mut input = Input::<String>::new().with_prompt(question);
    if let Some(default_value) = default_value {
        input = input.default(default_value.into());
    }
    Ok(input
        .validate_with(|input_text: &String| validate(input_text.trim()))
        .interact_text()?
        .trim()
        .into())
}

pub fn select_one<'a>(question: &str, flag: &str, choices: &[&'a str]) -> anyhow::Result<&'a str> {
    require_terminal(question, &format!("{flag}, one of: {}", choices.join(", ")))?;
    let select = Select::new()
        .with_prompt(question)
        .items(choices)
        .default(0)
        .max_length(MAX_VISIBLE_CHOICES);
    choices.get(select.interact()?).copied().context("no option was selected")
}

/// Prompts for any number of `choices`. Those paired with `true` are preselected.
pub fn select_many(
    question: &str,
    flag: &str,
    choices: &[(String, bool)],
) -> anyhow::Result<Vec<String>> {
    require_terminal(question, flag)?;
    let select =
        MultiSelect::new().with_prompt(format!("{question} (Space selects, Enter confirms)"));
    let selected_indexes =
        select.items_checked(choices.iter().cloned()).max_length(MAX_VISIBLE_CHOICES).interact()?;
    Ok(selected_indexes
        .into_iter()
        .filter_map(|index| Some(choices.get(index)?.0.clone()))
        .collect())
}

pub fn confirm(question: &str) -> anyhow::Result<bool> {
    require_terminal(question, "-y, or preview with --dry-run")?;
    Ok(Confirm::new().with_prompt(question).default(false).wait_for_newline(true).interact()?)
}

/// Reads secrets from hidden prompts, or from standard input, one per line.
pub struct SecretReader {
    /// `None` if secrets are read from prompts.
    stdin_lines: Option<std::vec::IntoIter<String>>,
}

impl SecretReader {
    pub fn new(from_stdin: bool) -> anyhow::Result<Self> {
        if !from_stdin || stdin().is_terminal() {
            return Ok(Self { stdin_lines: None });
        }
        let text = read_text_from(stdin()).context("standard input")?;
        let lines = text.lines().map(str::trim).filter(|line| !line.is_empty()).map(String::from);
        Ok(Self { stdin_lines: Some(lines.collect::<Vec<_>>().into_iter()) })
    }

    /// Reads the only secret of a command.
    pub fn read_single_secret(from_stdin: bool, label: &str) -> anyhow::Result<String> {
        let mut reader = Self::new(from_stdin)?;
        let secret = reader.read_secret(label)?;
        reader.finish().map(|()| secret)
    }

    pub fn read_secret(&mut self, label: &str) -> anyhow::Result<String> {
        let secret = self.read_optional_secret(label, "--secret-stdin")?;
        secret.with_context(|| format!("no value was entered for: {label}"))
    }

    /// Returns `None` if the user leaves the prompt blank.
    pub fn read_optional_secret(
        &mut self,
        label: &str,
        flag: &str,
    ) -> anyhow::Result<Option<String>> {
        if let Some(lines) = &mut self.stdin_lines {
            let Some(line) = lines.next() else {
                bail!(
                    "standard input has no line for: {label}\n  Provide one line for each secret."
                );
            };
            return Ok(Some(line));
        }
        require_terminal(label, flag)?;
        let prompt = Password::new().with_prompt(format!("{label} (hidden)"));
        let secret = prompt.allow_empty_password(true).interact()?;
        Ok(Some(secret.trim().to_owned()).filter(|secret| !secret.is_empty()))
    }

    /// Fails if input lines remain, since the secrets may then have been assigned to the wrong
    /// keys.
    pub fn finish(self) -> anyhow::Result<()> {
        ensure!(
            self.stdin_lines.is_none_or(|lines| lines.len() == 0),
            "standard input has more lines than there are secrets to read\n  Specify each \
                 additional secret with --ask KEY. For a multi-line value, use --set-file \
                 KEY=FILE."
        );
        Ok(())
    }
}
