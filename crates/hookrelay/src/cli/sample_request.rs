//! The sample request that `test` and `send` accept.

use std::{fs::File, io::Read, path::PathBuf};

use anyhow::{Context, ensure};
use hookrelay_api_types::SampleRequest;

/// The largest body that any source accepts.
const MAX_BODY_BYTES: u64 = 100 << 20;

#[derive(clap::Args)]
#[group(id = "sample_request")]
pub struct Options {
    /// The request's body, or - for standard input [default: the provider's built-in sample]
    file: Option<PathBuf>,
    /// A request header; can be repeated
    #[arg(short = 'H', long = "header", value_name = "NAME: VALUE")]
    headers: Vec<String>,
    /// The event name, for a provider that sends it in a header: issues, orders/paid
    #[arg(long, value_name = "NAME", requires = "file")]
    event_name: Option<String>,
}

impl Options {
    pub fn read_sample_request(self) -> anyhow::Result<SampleRequest> {
        let parse_header = |line: &String| {
            let (name, value) = line.split_once(':').context("write a header as 'Name: value'")?;
            anyhow::Ok((name.into(), value.into()))
        };
        Ok(SampleRequest {
            headers: self.headers.iter().map(parse_header).collect::<Result<_, _>>()?,
            event_name: self.event_name,
            ..self
                .file
                .map(read_body)
                .transpose()?
                .map(SampleRequest::from_body)
                .unwrap_or_default()
        })
    }
}

fn read_body(path: PathBuf) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read_result = match path.to_str() {
        Some("-") => std::io::stdin().take(MAX_BODY_BYTES + 1).read_to_end(&mut bytes),
        _ => {
            File::open(&path).and_then(|file| file.take(MAX_BODY_BYTES + 1).read_to_end(&mut bytes))
        }
    };
    read_result.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(
        bytes.len() as u64 <= MAX_BODY_BYTES,
        "{} exceeds the maximum body size of 100 MiB",
        path.display()
    );
    // Strip a byte order mark, which comes from a text editor and not from the provider.
    Ok(match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => text.into_owned().into(),
        _ => bytes,
    })
}
