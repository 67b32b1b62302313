//! Where a launcher listens for the others.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use super::link::{self, Settings};
use super::output::notice;
use super::{Acceptor, Hosts, LaunchError, listen, local_address};

/// A secret with fewer bytes gets a warning. Sixteen hexadecimal digits hold only 64 bits.
const SHORT_SECRET_BYTES: usize = 16;
const RETRY: Duration = Duration::from_millis(100);

pub(super) struct Doors {
    /// The address of the first.
    pub(super) address: SocketAddr,
    _first: Acceptor,
    /// On the master's port, if the first is not.
    second: Option<Acceptor>,
    last_try: Option<Instant>,
}

impl Doors {
    /// Listens at the first of the master's `addresses` that this host can have, as node 0 does.
    pub(super) fn at_master(
        hosts: &Hosts,
        addresses: &[SocketAddr],
        settings: &Settings,
    ) -> Result<Self, String> {
        let mut failure = None;
        for &address in addresses {
            match Self::open(hosts, address, settings) {
                Ok(doors) => {
                    warn(hosts, doors.address.ip());
                    return Ok(doors);
                }
                Err(error) => _ = failure.get_or_insert(error),
            }
        }
        Err(failure.unwrap_or_default())
    }

    /// Listens on any port of `ip`, by which this host has reached another launcher.
    pub(super) fn at(hosts: &Hosts, ip: IpAddr, settings: &Settings) -> Result<Self, LaunchError> {
        Self::open(hosts, (ip, 0).into(), settings)
            .map_err(|why| LaunchError::cannot(format_args!("listen on {ip}"), why))
    }

    fn open(hosts: &Hosts, mut address: SocketAddr, settings: &Settings) -> Result<Self, String> {
        let may_expose = hosts.secret.is_some() || hosts.allow_no_secret;
        let masters = hosts.masters().map_err(|error| error.to_string())?;
        address.set_ip(masters[0].reachable_ip(address.ip(), may_expose));
        let listener = listen(&address.into()).map_err(|error| error.to_string())?;
        let address = local_address(&listener).map_err(|error| error.to_string())?;
        let first = link::accept(listener, settings.clone()).map_err(|error| error.to_string())?;
        Ok(Self { address, _first: first, second: None, last_try: None })
    }

    /// Listens on the master's port too, if that is free here, so that a new host can name this one.
    pub(super) fn take_master_port(&mut self, hosts: &Hosts, settings: &Settings) {
        if self.second.is_some() || self.last_try.is_some_and(|at| at.elapsed() < RETRY) {
            return;
        }
        self.last_try = Some(Instant::now());
        let port = hosts.masters().ok().map(|masters| masters[0].port);
        let address = port.map(|port| SocketAddr::new(self.address.ip(), port));
        let address = address.filter(|&address| address != self.address);
        let listener = address.and_then(|address| listen(&address.into()).ok());
        self.second = listener.and_then(|listener| link::accept(listener, settings.clone()).ok());
    }
}

fn warn(hosts: &Hosts, ip: IpAddr) {
    let master = hosts.masters().ok().map(|mut masters| masters.swap_remove(0));
    if let Some(master) = master.filter(|master| master.is_hidden_at(ip)) {
        notice(master.hidden_note(ip));
    }
    let is_short = hosts.secret.as_ref().is_some_and(|it| it.expose().len() < SHORT_SECRET_BYTES);
    if is_short && !ip.to_canonical().is_loopback() {
        notice(
            "the job's secret is short enough to be guessed, and whoever guesses it can join the \
             job: set DISTKIT_SECRET to the output of `openssl rand -hex 32`",
        );
    }
}
