//! `hookrelay sink add`

use anyhow::ensure;
use clap::builder::PossibleValuesParser;
use hookrelay_control::DefinitionKind;
use hookrelay_model::SettingDescriptor;
use hookrelay_sinks::{SinkType, list_sink_type_names};

use crate::cli::{
    definitions::add::{self, NewDefinition, SettingsTable},
    prompt,
};

#[derive(clap::Args)]
#[group(id = "sink")]
#[command(after_help = r#"Examples:
  hookrelay sink add
  hookrelay sink add chat --type discord --secret-stdin -y < webhook-url.txt
  hookrelay sink add phone --type telegram --set chat_id=123456
  hookrelay sink add erp --type webhook --url https://erp.example.com/hooks --ask auth.bearer
  hookrelay sink add chat --type slack --print >> hookrelay.toml"#)]
pub struct Options {
    /// The service to deliver to
    #[arg(long = "type", value_name = "TYPE", ignore_case = true,
        value_parser = PossibleValuesParser::new(list_sink_type_names()))]
    sink_type: Option<String>,
    /// A webhook's URL, if it contains no secret
    #[arg(long)]
    url: Option<String>,
    #[command(flatten)]
    add_options: add::Options,
}

pub async fn run(Options { sink_type, url, add_options }: Options) -> anyhow::Result<()> {
    let (definition_store, argument_settings) = (
        add_options.open_definition_store()?,
        add_options.settings.parse_arguments(DefinitionKind::Sink)?,
    );
    ensure!(!argument_settings.contains_key("type"), "specify the type with --type");
    let type_names: Vec<_> = list_sink_type_names().collect();
    let sink_type = match &sink_type {
        Some(sink_type) => sink_type,
        None => prompt::select_one("Where should events go?", "--type", &type_names)?,
    };
    let sink_type = SinkType::find(sink_type)?;
    let is_webhook = sink_type.name == "webhook";
    let mut table = SettingsTable::from_iter([("type".into(), sink_type.name.into())]);
    if let Some(url) = url {
        ensure!(
            is_webhook && !url.contains(['@', '?']),
            "this URL may contain a secret, and other users can see a command's \
                 arguments\n  Omit --url to be prompted for it, or use --secret-stdin."
        );
        table.insert("url".into(), url.into());
    }
    table.extend(argument_settings);
    let name =
        add_options.resolve_name(&definition_store, DefinitionKind::Sink, sink_type.name).await?;

    let mut secret_reader = add_options.open_secret_reader()?;
    // If the URL is already set, the only secret that a webhook needs is its signing secret.
    if add_options.secret_stdin
        && is_webhook
        && table.contains_key("url")
        && !add_options.settings.has_secret_prompts()
    {
        table.insert("secret".into(), secret_reader.read_secret("The signing secret")?.into());
    }
    for setting in sink_type.list_prompted_settings() {
        let SettingDescriptor { key, label, hint, is_required, default, .. } = setting;
        let is_specified = table.contains_key(key) || add_options.settings.prompts_for_key(key);
        if is_specified || !is_required && !prompt::is_interactive() {
            continue;
        }
        if !is_required && default.is_none() {
            let flag = if setting.is_masked() {
                format!("--ask {key}")
            } else {
                format!("--set {key}=…")
            };
            eprintln!("{label} is optional ({flag}). {hint}");
            continue;
        }
        if prompt::is_interactive() && default.is_none() {
            eprintln!("{hint}");
        }
        let value = match setting.is_masked() {
            true => secret_reader.read_secret(label)?,
            false => prompt::read_line(label, &format!("--set {key}=…"), default, |_| Ok(()))?,
        };
        table.insert(key.into(), value.into());
    }
    add_options.settings.read_secrets(&mut table, secret_reader)?;

    let secret_instructions = match table.get("signature") {
        _ if !is_webhook || table.contains_key("secret") => "",
        Some(signature) if signature == "none" => "",
        None if !table.contains_key("format") => {
            "Give the secret to the receiver. Any Standard Webhooks library verifies requests with \
             it.\n"
        }
        _ => "Give the secret to the receiver, to verify requests with.\n",
    };
    let next_steps = format!(
        "{secret_instructions}Try it:          hookrelay sink test {name}\n\
         Give it events:  hookrelay source add --sink {name}{}",
        if add_options.print { " --print" } else { "" }
    );
    add_options
        .save_definition(
            definition_store,
            NewDefinition {
                kind: DefinitionKind::Sink,
                name,
                settings_table: table,
                credentials_to_generate: vec![],
                next_steps,
            },
        )
        .await
}
