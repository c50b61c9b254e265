//! Socket addresses as people write them.

use std::net::{SocketAddr, ToSocketAddrs};

use crate::{Error, SetupError};

/// Reads `HOST:PORT`, where the host is as for [`resolve_host`].
pub fn resolve(text: &str) -> Result<SocketAddr, SetupError> {
    let parts = split_port(text.trim()).and_then(|(host, port)| Some((host, port?)));
    let Some((host, port)) = parts else {
        let message = format!("{text:?} is not like node1:80, 127.0.0.1:80 or [fe80::1%eth0]:80");
        return Err(SetupError::new(Error::InvalidArgument, message));
    };
    resolve_host(host, port)
}

/// Splits `HOST` or `HOST:PORT`. An IPv6 address needs brackets only before a port.
pub fn split_port(text: &str) -> Option<(&str, Option<u16>)> {
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if host.ends_with(']') || !host.contains(':') => {
            (host, Some(port.parse().ok()?))
        }
        _ => (text, None),
    };
    (!host.is_empty()).then_some((host, port))
}

/// Looks up a host's name or IP address, which may have brackets and a zone. It blocks while a name
/// server answers. IPv4 is preferred, since a server at `0.0.0.0` answers nowhere else.
pub fn resolve_host(host: &str, port: u16) -> Result<SocketAddr, SetupError> {
    let bare = host.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
    let found = (bare.unwrap_or(host), port).to_socket_addrs();
    let best = found.map(|found| found.min_by_key(SocketAddr::is_ipv6));
    let unknown = |why: &dyn std::fmt::Display| {
        let message = format!("cannot find the host {host:?}: {why}");
        SetupError::new(Error::InvalidArgument, message)
    };
    (best.map_err(|error| unknown(&error))?).ok_or_else(|| unknown(&"it has no address"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_may_be_names_and_zones_may_be_devices() {
        for (text, expected) in [
            (" 127.0.0.1:80\n", "127.0.0.1:80"),
            ("localhost:80", "127.0.0.1:80"),
            ("[::1]:80", "[::1]:80"),
            ("[fe80::1%1]:80", "[fe80::1%1]:80"),
            ("[fe80::1%lo]:80", "[fe80::1%1]:80"),
        ] {
            assert_eq!(resolve(text).unwrap().to_string(), expected);
        }
    }

    #[test]
    fn an_address_needs_a_host_and_a_port() {
        for text in ["", "localhost", ":80", "::1", "[::1]", "localhost:65536"] {
            let error = resolve(text).unwrap_err();
            assert!(error.to_string().contains("is not like"), "{error}");
        }
    }
}
