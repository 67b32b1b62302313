//! Which address a rank dials, listens on, and advertises. A rank never looks up its own host's
//! name, which often maps to 127.0.1.1 or to nothing.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::time::{Duration, Instant};

use crate::{Error, Options, Result};

/// The pause between two lookups of a name that has no address yet.
pub(crate) const LOOKUP_PAUSE: Duration = Duration::from_millis(500);

/// Where rank 0 waits for the others.
#[derive(Clone, Debug)]
pub(crate) struct Master {
    /// A name or an IP address, without brackets.
    pub(crate) host: String,
    pub(crate) port: u16,
    /// Whether the job has ranks on other hosts, if the launcher says.
    pub(crate) spans_hosts: Option<bool>,
}

impl Master {
    pub(crate) fn parse(text: &str) -> Result<Self> {
        let parts = text.rsplit_once(':').and_then(|(host, port)| {
            let bracketed = host.strip_prefix('[').and_then(|host| host.strip_suffix(']'));
            let host = bracketed.or((!host.contains(':')).then_some(host))?;
            Some((host, port.parse().ok()?)).filter(|&(host, port)| !host.is_empty() && port != 0)
        });
        let (host, port) = parts.ok_or_else(|| {
            let reason = "expected HOST:PORT or [IPV6]:PORT, with a port from 1 to 65535";
            Error::invalid(format_args!("master address {text:?}"), reason)
        })?;
        Ok(Self { host: host.into(), port, spans_hosts: None })
    }

    /// At least one address, IPv4 first so that every rank prefers the same.
    pub(crate) fn resolve(&self) -> Result<Vec<SocketAddr>> {
        let failed = |reason: &dyn fmt::Display| {
            Error::system(format_args!("looking up the master {:?}", self.host), reason)
        };
        let found = (self.host.as_str(), self.port).to_socket_addrs().map_err(|it| failed(&it))?;
        let mut found: Vec<_> = found.collect();
        found.sort_by_key(SocketAddr::is_ipv6);
        if found.is_empty() { Err(failed(&"it has no address")) } else { Ok(found) }
    }

    /// Like [`Self::resolve`], but tries until `deadline`: a new pod's name comes into being late.
    pub(super) fn resolve_by(&self, deadline: Instant) -> Result<Vec<SocketAddr>> {
        loop {
            let found = self.resolve();
            let left = deadline.saturating_duration_since(Instant::now());
            if found.is_ok() || left.is_zero() {
                return found;
            }
            std::thread::sleep(left.min(LOOKUP_PAUSE));
        }
    }

    /// Whether the master's name means loopback here, at `own`, and may mean something else to
    /// other hosts of the job.
    pub(crate) fn is_hidden_at(&self, own: IpAddr) -> bool {
        let is_a_name = self.host.parse::<IpAddr>().is_err() && self.host != "localhost";
        is_a_name && own.is_loopback() && self.spans_hosts != Some(false)
    }

    /// The address to listen on, for a process that is at `own` on its way to the master.
    ///
    /// Only the other hosts know what a [hidden](Self::is_hidden_at) name means to them, so this
    /// one listens on every interface. If there may be no other hosts, it does so only when it
    /// `may_expose` itself, so that a job on one host needs no secret.
    pub(crate) fn reachable_ip(&self, own: IpAddr, may_expose: bool) -> IpAddr {
        match own {
            _ if !(self.is_hidden_at(own) && (may_expose || self.spans_hosts.is_some())) => own,
            IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        }
    }

    /// Why other hosts cannot connect to a master that listens on the loopback address `own`.
    pub(crate) fn hidden_note(&self, own: IpAddr) -> String {
        format!(
            "{} means {own} here, which no other host can reach: to listen for other hosts, set \
             DISTKIT_SECRET to the same text on all of them",
            self.host
        )
    }

    pub(super) fn listen_ip(&self, own: IpAddr, options: &Options) -> IpAddr {
        let may_expose = options.secret.is_some() || options.allow_no_secret;
        options.listen.unwrap_or(self.reachable_ip(own, may_expose))
    }
}

impl fmt::Display for Master {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.host.contains(':') {
            true => write!(f, "[{}]:{}", self.host, self.port),
            false => write!(f, "{}:{}", self.host, self.port),
        }
    }
}

/// The address that other ranks should dial, or `None` for "wherever you found the master".
/// `route` is this rank's end of its connection to the master, which rank 0 lacks.
pub(super) fn advertised_ip(
    listen: IpAddr,
    route: Option<IpAddr>,
    options: &Options,
) -> Option<IpAddr> {
    match (options.advertise, route) {
        (None, None) => None,
        (None, Some(route)) if listen.is_unspecified() => (!route.is_loopback()).then_some(route),
        (advertise, _) => advertise.or(Some(listen)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ip(text: &str) -> IpAddr {
        text.parse().unwrap()
    }

    #[test]
    fn master_addresses_are_read_and_written_alike() {
        for text in ["node7:29500", "10.0.0.1:1", "[::1]:65535"] {
            assert_eq!(Master::parse(text).unwrap().to_string(), text);
        }
        for text in ["", "node7", ":80", "::1:80", "node7:0", "node7:65536", "[::1]"] {
            assert!(Master::parse(text).unwrap_err().to_string().contains("HOST:PORT"), "{text}");
        }
    }

    #[test]
    fn a_name_that_maps_to_loopback_is_widened_only_for_a_job_on_several_hosts() {
        let listen = |host: &str, spans_hosts, own| {
            Master { host: host.into(), port: 1, spans_hosts: Some(spans_hosts) }
                .listen_ip(ip(own), &Options::default())
        };
        assert_eq!(listen("node7", true, "127.0.1.1"), ip("0.0.0.0"));
        assert_eq!(listen("node7", false, "127.0.1.1"), ip("127.0.1.1"));
        assert_eq!(listen("node7", true, "10.0.0.7"), ip("10.0.0.7"));
        assert_eq!(listen("127.0.0.1", true, "127.0.0.1"), ip("127.0.0.1"));
        assert_eq!(listen("localhost", true, "127.0.0.1"), ip("127.0.0.1"));
    }

    #[test]
    fn with_no_word_on_the_hosts_a_name_is_widened_only_for_a_job_with_a_secret() {
        let master = Master::parse("node7:1").unwrap();
        assert_eq!(master.reachable_ip(ip("127.0.1.1"), true), ip("0.0.0.0"));
        assert_eq!(master.reachable_ip(ip("127.0.1.1"), false), ip("127.0.1.1"));
    }

    #[test]
    fn the_address_that_reached_the_master_is_advertised_unless_overridden() {
        let (any, route, mut options) = (ip("0.0.0.0"), ip("10.0.0.8"), Options::default());
        assert_eq!(advertised_ip(any, Some(route), &options), Some(route));
        assert_eq!(advertised_ip(any, Some(ip("127.0.0.1")), &options), None);
        assert_eq!(advertised_ip(ip("10.1.0.8"), Some(route), &options), Some(ip("10.1.0.8")));
        options.advertise = Some(ip("10.2.0.8"));
        assert_eq!(advertised_ip(any, Some(route), &options), options.advertise);
    }
}
