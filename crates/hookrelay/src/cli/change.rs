//! The flow of every mutating command: request a preview, print the plan, confirm, and apply that
//! plan.

use anyhow::{Context, ensure};
use hookrelay_api_types::{ChangeResponse, Effect};
use hookrelay_config::to_inline_toml;
use reqwest::{Method, RequestBuilder, StatusCode};
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    api_response::ApiResponse,
    client::{ApiClient, ApiError, ConnectionOptions},
    credential_output::CredentialOutputOptions,
    output::{OutputFormat, escape_to_single_line, format_count, format_value},
    prompt,
};

/// Changes that have an effect even with a count of 0: `erase` completes an erasure that failed,
/// and `verify-again` updates the reasons of rejected requests.
const KINDS_APPLIED_WHEN_EMPTY: [&str; 2] = ["erase", "verify-again"];

/// The flags of a mutating command.
#[derive(clap::Args)]
#[group(id = "change")]
pub struct Options {
    /// Apply the change without confirmation
    #[arg(short, long)]
    yes: bool,
    /// Show the plan without applying it
    #[arg(long, conflicts_with = "yes")]
    pub dry_run: bool,
    #[command(flatten)]
    pub format: OutputFormat,
    #[command(flatten)]
    pub connection_options: ConnectionOptions,
}

impl Options {
    /// Submits a change that is a POST request and issues no credentials.
    pub async fn submit_post(&self, path: &[&str], body: impl Serialize) -> anyhow::Result<()> {
        self.submit_json(Method::POST, path, body).await
    }

    pub async fn submit_json(
        &self,
        method: Method,
        path: &[&str],
        body: impl Serialize,
    ) -> anyhow::Result<()> {
        let client = self.connection_options.connect()?;
        self.submit_request(&client, client.build_request(method, path).json(&body), None)
            .await
            .map(drop)
    }

    /// Prints the plan and the result. Returns the API's response if the change was applied.
    pub async fn submit_request(
        &self,
        client: &ApiClient,
        request: RequestBuilder,
        credential_output: Option<&CredentialOutputOptions>,
    ) -> anyhow::Result<Option<ApiResponse<ChangeResponse>>> {
        let direct_request = request.try_clone().context("the request cannot be cloned")?;
        let preview: ApiResponse<ChangeResponse> =
            client.send_and_parse_json(request.query(&[("preview", "true")])).await?;
        let (is_empty, kind) = (preview.count == 0, format_value(&preview.change["kind"]));
        if self.dry_run || is_empty && !KINDS_APPLIED_WHEN_EMPTY.contains(&&*kind) {
            self.format.print_response(&preview, format_preview)?;
            let is_refused = !self.dry_run && preview.out_of_order_count.unwrap_or(0) > 0;
            ensure!(!is_refused, "nothing was changed");
            return Ok(None);
        }
        eprintln!("{}\n", format_preview(&preview));
        ensure!(self.yes || is_empty || prompt::confirm("Apply this?")?, "nothing was changed");
        // Open the secrets file first: after the change is applied, it is too late to report that
        // the credentials cannot be saved.
        let credential_writer =
            credential_output.map(CredentialOutputOptions::open_writer).transpose()?;
        let plan = preview.plan.as_ref().context("the preview has no plan")?;
        let mut result = match apply_plan(client, &plan.id).await {
            // On a busy relay, the deliveries and events that match a plan change constantly.
            Err(error) if is_conflict(&error) && preview.effects.is_empty() => {
                ensure!(
                    self.yes,
                    "{error}\n  With -y, the change applies to whatever matches at that time."
                );
                let result: ApiResponse<ChangeResponse> =
                    client.send_and_parse_json(direct_request).await?;
                eprintln!(
                    "The plan was out of date. Applied instead: {}\n",
                    format_preview(&result)
                );
                result
            }
            result => result?,
        };
        let receipt_id = result.receipt.as_ref().map(|receipt| &receipt.id);
        let mut report = format!("Applied. Receipt {}.", format_value(&receipt_id));
        if let Some(credential_writer) = credential_writer {
            report += &credential_writer.write_credentials(
                &mut result.json["credentials"],
                client.get_hooks_base_url().await,
            )?;
        }
        self.format.print_value(&result, |_| report)?;
        Ok(Some(result))
    }
}

/// Applies the plan `plan_id`, and retries once if no response arrives. This is safe because a plan
/// is applied at most once.
async fn apply_plan(
    client: &ApiClient,
    plan_id: &str,
) -> anyhow::Result<ApiResponse<ChangeResponse>> {
    let (path, body) = (["plans", plan_id, "apply"], json!({}));
    match client.post_json(&path, &body).await {
        Err(error) if !error.is::<ApiError>() => client
            .post_json(&path, &body)
            .await
            .with_context(|| format!("plan {plan_id} may or may not have been applied")),
        response => response,
    }
}

fn is_conflict(error: &anyhow::Error) -> bool {
    error
        .downcast_ref::<ApiError>()
        .is_some_and(|api_error| api_error.status == StatusCode::CONFLICT)
}

fn format_preview(preview: &ChangeResponse) -> String {
    let Some(count @ 1..) = preview.out_of_order_count else { return format_action(preview) };
    let warning = format!(
        "{} would arrive after a later event with the same order key, and will not be sent \
         without --force.",
        format_count(count, ["delivery", "deliveries"])
    );
    if preview.count == 0 { warning } else { format!("{}\n{warning}", format_action(preview)) }
}

fn format_action(preview: &ChangeResponse) -> String {
    let (change_json, count) = (&preview.change, preview.count);
    let effects: Vec<_> = preview.effects.iter().map(format_effect).collect();
    let format_target = || {
        let kind = if change_json["source"].is_string() { "source" } else { "sink" };
        format!("{kind} {}", format_value(&change_json[kind]))
    };
    match format_value(&change_json["kind"]).as_str() {
        "replay" if count == 0 && change_json["includeResolved"].is_null() => {
            "No delivery matches. Add --include-resolved for acknowledged and cancelled ones."
                .into()
        }
        "replay" | "cancel" | "acknowledge" if count == 0 => "No delivery matches.".into(),
        "erase" => format!("erase {} for good", format_count(count, ["payload", "payloads"])),
        "verify-again" => format!(
            "admit {}; `hookrelay rejected` lists any that remain, and why",
            format_count(count, ["request", "requests"])
        ),
        _ if count == 0 => "Nothing to change.".into(),
        _ if !effects.is_empty() => effects.join("\n"),
        "pause" => format!("pause {}: its deliveries are held", format_target()),
        "resume" => format!("resume {}", format_target()),
        "acknowledge-signal" => {
            format!("acknowledge signal {}", format_value(&change_json["signal"]))
        }
        kind => format!("{kind} {}", format_count(count, ["delivery", "deliveries"])),
    }
}

fn format_effect(Effect { kind, name, action, before, after, notes }: &Effect) -> String {
    let mut lines = vec![format!("{} {} {name}", format_value(action), format_value(kind))];
    let is_removed = |key: &str| after.get(key).is_none_or(Value::is_null);
    for (key, old_value) in before.iter().filter(|(key, value)| is_removed(key) && !value.is_null())
    {
        lines.push(format!("  - {key} = {}", to_inline_toml(old_value)));
    }
    for (key, new_value) in after.iter().filter(|(_, new_value)| !new_value.is_null()) {
        lines.push(match before.get(key) {
            None | Some(Value::Null) => format!("  + {key} = {}", to_inline_toml(new_value)),
            Some(old_value) => {
                format!("  ~ {key} = {} → {}", to_inline_toml(old_value), to_inline_toml(new_value))
            }
        });
    }
    lines.extend(notes.iter().map(|note| format!("  note: {note}")));
    lines.iter().map(|line| escape_to_single_line(line)).collect::<Vec<_>>().join("\n")
}
