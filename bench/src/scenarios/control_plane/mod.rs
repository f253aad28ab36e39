//! Measures the latency of each API route and CLI command against a pre-filled store.
//!
//! The steps are in `api.txt` and `cli.txt`. The scenario fails if a route or command has no step.

mod fixture;

use std::{collections::BTreeMap, time::Instant};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use self::fixture::Fixture;
use crate::{
    Options,
    report::{Table, format_thousands},
};

const ROUND_COUNT: usize = 3;
const MAX_TABLE_ROWS: usize = 10;

/// Latency in milliseconds, keyed by route or command.
type Timings = BTreeMap<String, f64>;

pub async fn run_api(options: &Options) -> Result<Table> {
    let fixture = Fixture::start(options).await?;
    let openapi_document = fixture.api.get_json("/openapi.json").await?;
    let mut routes = Vec::new();
    for (path, methods) in
        openapi_document["paths"].as_object().context("/openapi.json has no `paths` object")?
    {
        let methods = methods.as_object().into_iter().flat_map(|methods| methods.keys());
        routes.extend(methods.map(|method| format!("{} {path}", method.to_uppercase())));
    }
    let timings = run_script(&fixture, include_str!("api.txt"), &routes).await?;
    build_table(&fixture, "Route", &routes, timings)
}

pub async fn run_cli(options: &Options) -> Result<Table> {
    let mut fixture = Fixture::start(options).await?;
    let mut commands = Vec::new();
    list_commands(&fixture, "hookrelay", &mut commands).await?;
    let timings = run_script(&fixture, include_str!("cli.txt"), &commands).await?;
    fixture.time_offline_commands().await?;
    commands.retain(|command| options.postgres.is_some() || command != "hookrelay db copy");
    build_table(&fixture, "Command", &commands, timings)
}

/// Appends `command` and its subcommands to `commands` by recursively parsing `--help`.
async fn list_commands(
    fixture: &Fixture<'_>,
    command: &str,
    commands: &mut Vec<String>,
) -> Result<()> {
    let help = fixture.run_command(&format!("{command} --help")).await?;
    let usage = help.lines().find(|line| line.starts_with("Usage:")).unwrap_or_default();
    if !usage.ends_with("<COMMAND>") {
        commands.push(command.into());
    }
    let lines = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let names = lines.map_while(|line| line.split_whitespace().next());
    for name in names.filter(|name| *name != "help") {
        Box::pin(list_commands(fixture, &format!("{command} {name}"), commands)).await?;
    }
    Ok(())
}

/// Runs `script` [`ROUND_COUNT`] times. For each of `names`, returns the median latency of its
/// slowest step.
async fn run_script(fixture: &Fixture<'_>, script: &str, names: &[String]) -> Result<Timings> {
    let steps = script.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    let mut steps: Vec<_> = steps.map(|step| (step, Vec::new())).collect();
    let mut variables = BTreeMap::from(fixture.list_script_variables());
    for round in 0..ROUND_COUNT {
        variables.insert("n".into(), round.to_string());
        for (step, timings) in &mut steps {
            let substitute_variable = |step: String, (name, value): (&String, &String)| {
                step.replace(&format!("${name}"), value)
            };
            let step = variables.iter().fold(step.to_string(), substitute_variable);
            let (step, capture) = step.split_once(" -> ").unwrap_or((&step, ""));
            let start_time = Instant::now();
            let response = run_step(fixture, step).await?;
            timings.push(start_time.elapsed().as_secs_f64() * 1e3);
            if let Some((name, pointer)) = capture.split_once(' ') {
                let value = response.pointer(pointer).and_then(Value::as_str);
                variables.insert(
                    name.into(),
                    value
                        .with_context(|| {
                            format!("the response to `{step}` has no string at {pointer}")
                        })?
                        .into(),
                );
            }
        }
    }
    let mut medians = Timings::new();
    for (step, mut timings) in steps {
        timings.sort_by(f64::total_cmp);
        if let Some(name) = find_matching_operation(step, names) {
            let median = medians.entry(name.clone()).or_default();
            *median = median.max(timings[ROUND_COUNT / 2]);
        }
    }
    Ok(medians)
}

async fn run_step(fixture: &Fixture<'_>, step: &str) -> Result<Value> {
    match step.splitn(3, ' ').collect::<Vec<_>>()[..] {
        ["hookrelay", ..] => fixture.run_command(step).await.map(Value::from),
        [method, path, ref body @ ..] => {
            fixture.api.send_request(method, path, &body.concat()).await
        }
        _ => anyhow::bail!(
            "invalid step `{step}`: expected a `hookrelay` command or `METHOD PATH [BODY]`"
        ),
    }
}

/// Returns the entry of `names` that matches `step` with the most literal words. A `{parameter}`
/// matches any word.
fn find_matching_operation<'a>(step: &str, names: &'a [String]) -> Option<&'a String> {
    let split_words = |text: &str| text.split([' ', '/']).map(String::from).collect::<Vec<_>>();
    let is_command = step.starts_with("hookrelay");
    let request = step.split([' ', '?']).take(2).collect::<Vec<_>>().join(" ");
    let step_words = split_words(if is_command { step } else { &request });
    let matches_step = |name: &&String| {
        let name_words = split_words(name);
        (name_words.len() == step_words.len() || is_command && name_words.len() < step_words.len())
            && name_words
                .iter()
                .zip(&step_words)
                .all(|(pattern, word)| pattern == word || pattern.starts_with('{'))
    };
    names
        .iter()
        .filter(matches_step)
        .max_by_key(|name| split_words(name).len() - name.matches('{').count())
}

fn build_table(
    fixture: &Fixture,
    heading: &str,
    names: &[String],
    mut timings: Timings,
) -> Result<Table> {
    timings.extend(
        fixture.one_off_timings.clone().into_iter().filter(|(name, _)| names.contains(name)),
    );
    let untimed_names: Vec<_> = names.iter().filter(|name| !timings.contains_key(*name)).collect();
    ensure!(untimed_names.is_empty(), "api.txt or cli.txt has no step for {untimed_names:?}");
    let mut timings: Vec<_> = timings.into_iter().collect();
    timings.sort_by(|(_, left), (_, right)| right.total_cmp(left));
    timings.iter().for_each(|(name, latency_ms)| eprintln!("  {name}: {latency_ms:.1} ms"));
    let (github_timings, core_timings): (Vec<_>, Vec<_>) =
        timings.iter().partition(|(name, _)| name.contains("github"));
    let mut text = format!("| {heading} | Median (ms) |\n|---|--:|");
    for (kind, timings, max_rows) in
        [("others", core_timings, MAX_TABLE_ROWS), ("others for GitHub", github_timings, 3)]
    {
        let (slowest, remaining) = timings.split_at(max_rows.min(timings.len()));
        text.extend(
            slowest.iter().map(|(name, latency_ms)| format!("\n| `{name}` | {latency_ms:.1} |")),
        );
        if let [(_, max_time), .., (_, min_time)] = remaining {
            text += &format!("\n| {} {kind} | {min_time:.1} to {max_time:.1} |", remaining.len());
        }
    }
    let history_count = format_thousands(fixture.history_count.into());
    Ok(Table::from_text(format!(
        "{text}\n\nThe store has {history_count} delivered events, plus 0.2% dead and 0.2% \
             pending. GitHub is a mock server on loopback."
    )))
}
