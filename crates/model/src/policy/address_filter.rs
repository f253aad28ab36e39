//! SSRF protection: decides which IP addresses a delivery may connect to, depending on who set its
//! URL.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::{Arc, LazyLock},
};

use ipnet::IpNet;
use url::{Host, Url};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AddressFilter {
    /// The operator set the URL, so private and loopback addresses are allowed.
    Trusted,
    /// The URL is untrusted, so only public addresses and these networks are allowed.
    PublicOrAllowlisted(Arc<[IpNet]>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BlockedAddress {
    #[error(
        "{0} is a link-local, metadata, multicast or unspecified address, which is never allowed"
    )]
    AlwaysBlocked(IpAddr),
    #[error(
        "{0} is not a public address; to allow it, set the sink's address with an admin \
             token, or for /ingest add its network to `ingest.allow_networks` in the config \
             file"
    )]
    NotPublic(IpAddr),
}

fn parse_networks(list: &str) -> Vec<IpNet> {
    list.split_whitespace().filter_map(|network| network.parse().ok()).collect()
}

/// Unspecified, link-local, multicast and broadcast ranges, and the cloud metadata addresses
/// outside them.
static ALWAYS_BLOCKED_NETWORKS: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    parse_networks(
        "0.0.0.0/8 169.254.0.0/16 224.0.0.0/4 255.255.255.255/32 100.100.100.200/32
         ::/128 fe80::/10 ff00::/8 fd00:ec2::254/128",
    )
});

/// IANA's special-purpose ranges, and Azure's platform address. IPv6 outside 2000::/3 is not
/// public either.
static NON_PUBLIC_NETWORKS: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    parse_networks(
        "10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 168.63.129.16/32 172.16.0.0/12 192.0.0.0/24
         192.0.2.0/24 192.88.99.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24
         240.0.0.0/4 ::/3 4000::/2 8000::/1 2001::/23 2001:db8::/32 3fff::/20",
    )
});

impl AddressFilter {
    pub fn check_address(&self, address: IpAddr) -> Result<(), BlockedAddress> {
        let address = match address {
            IpAddr::V6(ipv6_address) => {
                extract_embedded_ipv4(ipv6_address).map_or(address, IpAddr::V4)
            }
            IpAddr::V4(_) => address,
        };
        let is_in_networks =
            |networks: &[IpNet]| networks.iter().any(|network| network.contains(&address));
        match self {
            _ if is_in_networks(&ALWAYS_BLOCKED_NETWORKS) => {
                Err(BlockedAddress::AlwaysBlocked(address))
            }
            Self::PublicOrAllowlisted(allowed_networks)
                if !is_in_networks(allowed_networks) && is_in_networks(&NON_PUBLIC_NETWORKS) =>
            {
                Err(BlockedAddress::NotPublic(address))
            }
            _ => Ok(()),
        }
    }
}

/// Returns the IPv4 address embedded in an IPv4-mapped, NAT64 or 6to4 address.
fn extract_embedded_ipv4(address: Ipv6Addr) -> Option<Ipv4Addr> {
    let (high_segment, low_segment) = match address.segments() {
        [0, 0, 0, 0, 0, 0xffff, high_segment, low_segment]
        | [0x64, 0xff9b, 0, 0, 0, 0, high_segment, low_segment]
        | [0x2002, high_segment, low_segment, ..] => (high_segment, low_segment),
        _ => return None,
    };
    Some(Ipv4Addr::from_bits(u32::from(high_segment) << 16 | u32::from(low_segment)))
}

/// Whether the host of `url` is a loopback address or `localhost`. Does not query DNS.
pub fn is_loopback(url: &Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        host => host == Some(Host::Domain("localhost")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn classify_addresses(filter: &AddressFilter, addresses: &str) -> Vec<&'static str> {
        let mut results: Vec<_> = addresses
            .split_whitespace()
            .map(|address| match filter.check_address(address.parse().unwrap()) {
                Ok(()) => "allowed",
                Err(BlockedAddress::NotPublic(_)) => "not public",
                Err(BlockedAddress::AlwaysBlocked(_)) => "never",
            })
            .collect();
        results.dedup();
        results
    }

    const PUBLIC_ADDRESSES: &str =
        "1.1.1.1 172.32.0.1 100.128.0.1 2606:4700::1111 ::ffff:8.8.8.8 64:ff9b::808:808";
    const PRIVATE_ADDRESSES: &str =
        "127.0.0.1 127.9.9.9 10.1.2.3 172.31.255.255 192.168.0.1 100.64.0.1
        198.19.0.1 240.0.0.1 ::1 fc00::1 fd12::1 fec0::1 ::ffff:127.0.0.1 ::127.0.0.1
        64:ff9b::a00:1 64:ff9b:1::1 2002:c0a8:1:: 2001::1 2001:db8::1";
    const ALWAYS_BLOCKED_ADDRESSES: &str =
        "169.254.169.254 ::ffff:169.254.169.254 64:ff9b::a9fe:a9fe fe80::1
        0.0.0.0 :: 224.0.0.1 ff02::1 fd00:ec2::254";

    #[test]
    fn classifies_addresses_for_each_filter() {
        assert_eq!(
            (ALWAYS_BLOCKED_NETWORKS.len(), NON_PUBLIC_NETWORKS.len()),
            (9, 19),
            "every network parses"
        );
        let public_only_filter = AddressFilter::PublicOrAllowlisted([].into());
        assert_eq!(classify_addresses(&public_only_filter, PUBLIC_ADDRESSES), ["allowed"]);
        assert_eq!(classify_addresses(&public_only_filter, PRIVATE_ADDRESSES), ["not public"]);
        assert_eq!(classify_addresses(&AddressFilter::Trusted, PRIVATE_ADDRESSES), ["allowed"]);
        let allow_all_filter =
            AddressFilter::PublicOrAllowlisted(parse_networks("0.0.0.0/0 ::/0").into());
        for filter in [public_only_filter, allow_all_filter, AddressFilter::Trusted] {
            assert_eq!(classify_addresses(&filter, ALWAYS_BLOCKED_ADDRESSES), ["never"]);
        }
    }

    #[test]
    fn allowlist_permits_only_listed_networks() {
        let filter = AddressFilter::PublicOrAllowlisted(parse_networks("10.1.0.0/16").into());
        assert_eq!(classify_addresses(&filter, "10.1.2.3 ::ffff:10.1.2.3"), ["allowed"]);
        assert_eq!(classify_addresses(&filter, "10.2.0.1 127.0.0.1"), ["not public"]);
    }
}
