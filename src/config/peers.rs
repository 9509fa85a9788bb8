//! How a broker finds the others, and they it.

use std::net::IpAddr;

use millrace_wire::{BrokerId, Endpoint};

use super::values::Values;
use super::{ConfigError, Listener, host_name, is_wildcard, reachable, table};

pub(super) struct Peers {
    pub listener: Endpoint,
    pub alias: Option<Endpoint>,
    pub voters: Vec<(BrokerId, Endpoint)>,
    pub bootstrap_servers: Vec<Endpoint>,
    /// The default for a topic.
    pub replicas: i16,
}

impl Peers {
    /// `named` is the listener that `controller.listener.names` chose, and `for_clients` an address of this broker.
    pub fn resolve(
        values: &Values,
        broker_id: BrokerId,
        named: Option<Listener>,
        for_clients: &Endpoint,
    ) -> Result<Self, ConfigError> {
        let (given, alias) = match (values.given(&table::PEER_LISTENER)?, named) {
            (None, Some(named)) => (Some(named.address), Some(named.advertised)),
            (given, _) => (given, None),
        };
        let mut voters = values.given(&table::VOTERS)?.unwrap_or_default();
        let mut bootstrap_servers = values.given(&table::BOOTSTRAP_SERVERS)?.unwrap_or_default();
        let replicas = if voters.is_empty() { bootstrap_servers.len() } else { voters.len() }.clamp(1, 3) as i16;

        let own_entry = voters.iter().find(|(id, _)| *id == broker_id).map(|(_, endpoint)| endpoint.clone());
        let Some(listener) = given.or(own_entry).or_else(|| {
            let is_alone = voters.is_empty() && bootstrap_servers.is_empty();
            is_alone.then(|| Endpoint { host: "127.0.0.1".to_owned(), port: 0 })
        }) else {
            return Err(ConfigError(format!(
                "broker.id={broker_id} is not in controller.quorum.voters: use a voter's id, or set \
                 peer.listener=HOST:PORT to run a broker that joins the others"
            )));
        };
        let dialled = reachable(alias.as_ref().unwrap_or(&listener), || for_clients.host.clone());
        bootstrap_servers.retain(|server| *server != dialled && !leads_to(server, &listener));
        if voters.is_empty() && bootstrap_servers.is_empty() {
            voters.push((broker_id, dialled));
        }
        Ok(Self { listener, alias, voters, bootstrap_servers, replicas })
    }
}

/// As far as can be told without looking a name up.
fn leads_to(address: &Endpoint, listener: &Endpoint) -> bool {
    let is_loopback = |host: &str| host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    let same_host = match (address.host.as_str(), listener.host.as_str()) {
        (host, _) if is_wildcard(listener) => is_loopback(host) || host == host_name(),
        ("localhost", "127.0.0.1") | ("127.0.0.1", "localhost") => true,
        (host, own) => host == own,
    };
    same_host && address.port == listener.port
}
