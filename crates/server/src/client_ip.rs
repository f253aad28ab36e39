//! Determines the client's IP address behind reverse proxies.

use std::net::{IpAddr, SocketAddr};

use http::HeaderMap;
use ipnet::IpNet;

/// Each proxy appends its peer to `X-Forwarded-For`, so the client is the last address that is not
/// in `trusted_proxies`. Earlier entries are client-controlled.
pub fn resolve_client_ip(
    peer_ip: IpAddr,
    headers: &HeaderMap,
    trusted_proxies: &[IpNet],
) -> IpAddr {
    let header_values = headers.get_all("x-forwarded-for").iter().rev();
    let mut hops =
        header_values.flat_map(|header_value| header_value.as_bytes().rsplit(|byte| *byte == b','));
    let mut client_ip = peer_ip;
    while trusted_proxies.iter().any(|network| network.contains(&client_ip))
        && let Some(hop) = hops.next().and_then(parse_hop)
    {
        client_ip = hop.to_canonical();
    }
    client_ip
}

/// Parses one entry of `X-Forwarded-For`. Some proxies append the port.
fn parse_hop(hop: &[u8]) -> Option<IpAddr> {
    let hop = str::from_utf8(hop).ok()?.trim();
    hop.parse().or_else(|_| hop.parse::<SocketAddr>().map(|address| address.ip())).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn uses_forwarded_for_only_from_trusted_proxies() {
        let resolve_ip = |peer_ip: &str, header_values: &[&str]| {
            let to_header_value =
                |text: &str| http::HeaderValue::from_bytes(text.as_bytes()).unwrap();
            let to_header =
                |text: &&str| ("x-forwarded-for".parse().unwrap(), to_header_value(text));
            let headers: HeaderMap = header_values.iter().map(to_header).collect();
            resolve_client_ip(peer_ip.parse().unwrap(), &headers, &["10.0.0.0/8".parse().unwrap()])
                .to_string()
        };
        assert_eq!(resolve_ip("192.0.2.1", &["198.51.100.7"]), "192.0.2.1");
        assert_eq!(
            resolve_ip("10.0.0.1", &["203.0.113.9, 198.51.100.7:4711", "10.0.0.2"]),
            "198.51.100.7"
        );
        assert_eq!(resolve_ip("10.0.0.1", &["é, [2001:db8::1]:80"]), "2001:db8::1");
        assert_eq!(resolve_ip("10.0.0.1", &["198.51.100.7, unknown"]), "10.0.0.1");
        assert_eq!(resolve_ip("10.0.0.1", &[]), "10.0.0.1");
    }

    #[test]
    fn fuzz_client_cannot_spoof_its_address() {
        let samples = ["10.0.0.7", "10.0.0.7:80, 203.0.113.9", "[::ffff:10.0.0.7]:1,", "\"a, b\""];
        hookrelay_fuzz::fuzz_bytes(2000, &samples, |client_input| {
            let header_value =
                http::HeaderValue::from_bytes(&[client_input, b", 198.51.100.7"].concat());
            let Ok(header_value) = header_value else { return false };
            let headers =
                HeaderMap::from_iter([("x-forwarded-for".parse().unwrap(), header_value)]);
            let client_ip =
                resolve_client_ip([10, 0, 0, 1].into(), &headers, &["10.0.0.0/8".parse().unwrap()]);
            assert_eq!(client_ip, IpAddr::from([198, 51, 100, 7]));
            true
        });
    }
}
