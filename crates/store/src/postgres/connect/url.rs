//! Splits a libpq URL into parameters. The `url` crate cannot, because such a URL may have several
//! hosts or none.

use percent_encoding::percent_decode_str;

/// Returns the percent-decoded parameters of `url` in order, or `None` if it is malformed. The user,
/// password, hosts, ports and database come first, under their parameter names.
pub fn parse_url(
    url: &str,
    is_parameter_name: impl Fn(&str) -> bool,
) -> Option<Vec<(String, Vec<u8>)>> {
    let text = url.strip_prefix("postgres://").or(url.strip_prefix("postgresql://"))?;
    let (credentials, text) = split_credentials(text, &is_parameter_name);
    let (user, password) = split_at_first(credentials, ':');
    let (location, query) = split_at_first(text, '?');
    let (authority, database) = split_at_first(location, '/');
    let (hosts, ports): (Vec<_>, Vec<_>) =
        authority.split(',').map(split_host_and_port).collect::<Option<_>>()?;
    let (hosts, ports) = (hosts.join(","), ports.join(","));
    let mut pairs = vec![
        ("user", user),
        ("password", password),
        ("host", &hosts),
        ("port", &ports),
        ("dbname", database),
    ];
    pairs.retain(|(_, value)| !value.is_empty());

    let (mut is_after_password, mut remaining_query) = (false, query);
    while !remaining_query.is_empty() {
        let (pair, next_pairs) = split_at_first(remaining_query, '&');
        if !pair.is_empty() {
            let (name, value) = pair.split_once('=')?;
            // Errors show an unknown name, so it must not be part of an unencoded password.
            is_after_password |= name.contains("password");
            if (is_after_password || remaining_query.contains('@')) && !is_parameter_name(name) {
                return None;
            }
            pairs.push((name, value));
        }
        remaining_query = next_pairs;
    }
    let decode_pair = |(name, value)| {
        let name = percent_decode_str(name).decode_utf8().ok()?;
        Some((name.into_owned(), percent_decode_str(value).collect()))
    };
    pairs.into_iter().map(decode_pair).collect()
}

fn split_at_first(text: &str, separator: char) -> (&str, &str) {
    text.split_once(separator).unwrap_or((text, ""))
}

/// Returns `user:password` and the text after its `@`. A password may contain an unencoded `@` or
/// `/`, or else an unencoded `?`.
fn split_credentials(text: &str, is_parameter_name: impl Fn(&str) -> bool) -> (&str, &str) {
    let (before_query, query) = split_at_first(text, '?');
    let separator_index = before_query.rfind('@').or_else(|| {
        let is_query = is_parameter_name(split_at_first(query, '=').0);
        split_at_first(text, '/').0.rfind('@').filter(|_| !is_query)
    });
    separator_index.map_or(("", text), |index| (&text[..index], &text[index + 1..]))
}

fn split_host_and_port(text: &str) -> Option<(&str, &str)> {
    let (host, port) = match text.strip_prefix('[') {
        Some(text) => match text.split_once(']')? {
            (host, "") => (host, ""),
            (host, suffix) => (host, suffix.strip_prefix(':')?),
        },
        None => split_at_first(text, ':'),
    };
    port.bytes().all(|byte| byte.is_ascii_digit()).then_some((host, port))
}
