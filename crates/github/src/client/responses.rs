//! Interprets GitHub responses: rate limits, pagination and errors.

use std::time::Duration;

use hookrelay_model::Time;
use hookrelay_sinks::SinkResponse;

/// GitHub requires a delay of at least one minute when a response specifies none.
const DEFAULT_RETRY_DELAY: Duration = Duration::from_mins(1);
const MAX_RETRY_DELAY: Duration = Duration::from_hours(1);
const MAX_MESSAGE_BYTES: usize = 300;

/// Returns the time until the hourly rate limit resets, if `response` reports no remaining
/// requests.
pub fn get_time_until_reset(response: &SinkResponse, now: Time) -> Option<Duration> {
    response
        .get_header("x-ratelimit-remaining")
        .filter(|remaining_count| *remaining_count == "0")?;
    let reset_at = Time::from_unix_seconds(response.get_header("x-ratelimit-reset")?.parse().ok()?);
    // The reset time is relative to GitHub's clock, so prefer the `Date` header to `now`.
    let now = response.get_header("date").and_then(Time::from_http_date).unwrap_or(now);
    Some(reset_at.duration_since(now).clamp(Duration::from_secs(1), MAX_RETRY_DELAY))
}

/// Returns the retry delay if `response` is a rate limit error. `rate_limited_count` is the number
/// of consecutive rate-limited responses before it.
pub fn get_rate_limit_delay(
    response: &SinkResponse,
    rate_limited_count: u32,
    now: Time,
) -> Option<Duration> {
    if !matches!(response.status, 403 | 429) {
        return None;
    }
    let retry_after = response.get_header("retry-after").and_then(|seconds| seconds.parse().ok());
    let is_rate_limited =
        response.status == 429 || get_error_message(response).to_lowercase().contains("rate limit");
    let backoff = is_rate_limited.then(|| DEFAULT_RETRY_DELAY * (1 << rate_limited_count.min(6)));
    let delay =
        retry_after.map(Duration::from_secs).or(get_time_until_reset(response, now)).or(backoff);
    delay.map(|delay| delay.clamp(Duration::from_secs(1), MAX_RETRY_DELAY))
}

/// Uses only the query of the `Link` URL, so that a response cannot redirect the token to another
/// host.
pub fn get_next_page_query(response: &SinkResponse) -> Option<String> {
    let mut links = response.get_header("link")?.split('<').filter_map(|link| link.split_once('>'));
    let (next_url, _) = links.find(|(_, parameters)| parameters.contains(r#"rel="next""#))?;
    Some(next_url.split_once('?')?.1.into())
}

/// Returns the major and minor version that an Enterprise Server reports in `response`.
pub fn get_enterprise_version(response: &SinkResponse) -> Option<(u32, u32)> {
    let version = response.get_header("x-github-enterprise-version")?;
    let mut numbers = version.trim_start_matches("enterprise-server@").split('.');
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}

/// Returns the error message in the response body.
pub fn get_error_message(response: &SinkResponse) -> String {
    let body = response.parse_json();
    let detail = body["errors"][0]["message"].as_str().or(body["message"].as_str());
    detail.unwrap_or("no message").into()
}

/// Formats an error response with a hint, redacting `token`. `target` is the repository or owner of
/// the request.
pub fn format_error(response: &SinkResponse, target: &str, is_app: bool, token: &str) -> String {
    let mut message = get_error_message(response).replace(token, "[redacted]");
    message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
    let hint = match response.status {
        300..=399 => "it has moved or been renamed; use its new name",
        401 if is_app => {
            "check the App's id and this machine's clock; if its key was revoked, run `hookrelay \
             github app replace-key`"
        }
        401 => {
            "the token is wrong or has expired; store a new one with `hookrelay github login`, or \
             for --gh run `gh auth login`"
        }
        403 if response.headers.contains_key("x-github-sso") => {
            "authorise the token for the organisation's single sign-on"
        }
        403 | 404 if is_app => {
            "check the name, that the App is installed on it, and that it may read and write Webhooks"
        }
        403 | 404 => {
            "check the name, that the token's user is an admin there, and that the token has the \
             scope `admin:repo_hook` (`admin:org_hook` for an organisation), or if it is \
             fine-grained may read and write Webhooks"
        }
        422 if message.contains("cannot have more than") => {
            "delete a hook that is no longer used, or choose fewer events"
        }
        _ => "nothing was changed by this request",
    };
    format!("GitHub returned {} for {target} ({message}): {hint}", response.status)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_response(
        status: u16,
        headers: &[(&'static str, &str)],
        message: &str,
    ) -> SinkResponse {
        let build_header = |(name, value): &(&'static str, &str)| {
            (http::HeaderName::from_static(name), value.parse().unwrap())
        };
        let body = serde_json::json!({ "message": message }).to_string().into();
        SinkResponse {
            status,
            headers: headers.iter().map(build_header).collect(),
            body,
            ..SinkResponse::default()
        }
    }

    #[test]
    fn rate_limit_delays_follow_github_documentation() {
        let get_delay_seconds = |response, rate_limited_count| {
            get_rate_limit_delay(&response, rate_limited_count, Time(1_000_000))
                .map(|delay| delay.as_secs())
        };
        let exhausted_limit_headers =
            [("x-ratelimit-remaining", "0"), ("x-ratelimit-reset", "1300")];
        let skewed_clock_headers = [
            exhausted_limit_headers[0],
            exhausted_limit_headers[1],
            ("date", "Thu, 01 Jan 1970 00:20:00 GMT"),
        ];
        assert_eq!(
            get_delay_seconds(
                build_response(
                    403,
                    &[exhausted_limit_headers[0], exhausted_limit_headers[1], ("retry-after", "7")],
                    ""
                ),
                0
            ),
            Some(7)
        );
        assert_eq!(
            get_delay_seconds(build_response(403, &exhausted_limit_headers, ""), 0),
            Some(300)
        );
        assert_eq!(get_delay_seconds(build_response(429, &skewed_clock_headers, ""), 0), Some(100));
        assert_eq!(
            get_delay_seconds(
                build_response(403, &[], "You have exceeded a secondary rate limit"),
                0
            ),
            Some(60)
        );
        assert_eq!(get_delay_seconds(build_response(429, &[], ""), 2), Some(240));
        assert_eq!(
            get_delay_seconds(build_response(429, &[("retry-after", "99999999999")], ""), 0),
            Some(3600)
        );
        assert_eq!(get_delay_seconds(build_response(403, &[], "Must have admin rights"), 0), None);
        assert_eq!(get_delay_seconds(build_response(200, &exhausted_limit_headers, ""), 0), None);
    }

    #[test]
    fn next_page_uses_only_the_link_query() {
        let link = r#"<https://a.example/x?page=1>; rel="prev", <https://b.example/y?page=3&a=b,c>; rel="next""#;
        assert_eq!(
            get_next_page_query(&build_response(200, &[("link", link)], "")).unwrap(),
            "page=3&a=b,c"
        );
    }
}
