//! Named listeners: where clients are accepted, and which address each of them is told.

use millrace_wire::Endpoint;
use millrace_wire::sasl::SecurityProtocol;

use super::security::{self, Sasl, Tls};
use super::value::{Parsed, endpoint, list};
use super::values::Values;
use super::{ConfigError, host_name, is_wildcard, reachable, table};

const PLAINTEXT: &str = "PLAINTEXT";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listener {
    /// In upper case. A client is told the other brokers' listeners of the same name.
    pub name: String,
    /// An empty host is every interface.
    pub address: Endpoint,
    pub advertised: Endpoint,
    pub protocol: SecurityProtocol,
    /// These two are for clients, as far as the protocol has them.
    pub tls: Option<Tls>,
    pub sasl: Option<Sasl>,
}

/// The clients' listeners, and the one that `controller.listener.names` gives to peers.
pub(super) fn resolve(values: &Values) -> Result<(Vec<Listener>, Option<Listener>), ConfigError> {
    let for_peers = values.given(&table::CONTROLLER_LISTENERS)?.unwrap_or_default();
    let protocols = values.given(&table::PROTOCOL_MAP)?.unwrap_or_default();
    let mut advertised = values.given(&table::ADVERTISED)?.unwrap_or_default();

    let (mut listeners, mut peers) = (Vec::new(), None);
    for (name, address) in values.get(&table::LISTENERS)? {
        let mapped = protocols.iter().find(|(mapped, _)| *mapped == name).map(|&(_, protocol)| protocol);
        let protocol = protocol(&name, mapped, for_peers.contains(&name)).map_err(ConfigError)?;
        let given = advertised.extract_if(.., |(known, _)| *known == name).next().map(|(_, address)| address);
        let advertised = given.unwrap_or_else(|| address.clone());
        if for_peers.contains(&name) {
            peers.get_or_insert(Listener { name, address, advertised, protocol, tls: None, sasl: None });
        } else {
            let tls = protocol.tls.then(|| security::tls(values, &name, protocol)).transpose()?;
            let sasl = protocol.sasl.then(|| security::sasl(values, &name, protocol)).transpose()?;
            listeners.push(Listener {
                name,
                address,
                advertised: reachable(&advertised, host_name),
                protocol,
                tls,
                sasl,
            });
        }
    }
    advertised.retain(|(name, _)| !for_peers.contains(name));
    let fault = match advertised.first() {
        _ if listeners.is_empty() => "listeners has none for clients: add PLAINTEXT://HOST:PORT".to_owned(),
        Some((name, _)) => format!("advertised.listeners names {name}, and listeners does not: use the same names"),
        None => return Ok((listeners, peers)),
    };
    Err(ConfigError(fault))
}

/// A name is never taken for plain text unless the user said so.
fn protocol(name: &str, mapped: Option<SecurityProtocol>, for_peers: bool) -> Result<SecurityProtocol, String> {
    match mapped.or(name.parse().ok()) {
        Some(protocol) if for_peers && protocol.sasl => Err(format!(
            "the listener {name} is for other brokers, which do not use SASL: make it SSL or PLAINTEXT, and set \
             cluster.secret.file"
        )),
        Some(protocol) => Ok(protocol),
        None if for_peers => Ok(SecurityProtocol::PLAINTEXT),
        None => Err(format!(
            "the listener {name} has no protocol: add {name}:PLAINTEXT, or SSL, SASL_PLAINTEXT or SASL_SSL, to \
             listener.security.protocol.map, or name it in controller.listener.names if it is for other brokers"
        )),
    }
}

pub(super) fn share_a_port(one: &Endpoint, other: &Endpoint) -> bool {
    one.port == other.port && (one.host == other.host || is_wildcard(one) || is_wildcard(other))
}

pub(super) fn addresses(text: &str) -> Parsed<Vec<(String, Endpoint)>> {
    let mut addresses: Vec<(String, Endpoint)> = Vec::new();
    for item in list(text) {
        let (name, address) = item.split_once("://").unwrap_or((PLAINTEXT, item));
        let Some(address) = endpoint(address).filter(|_| !name.is_empty()) else {
            return Err("give PLAINTEXT://HOST:PORT, with a port from 1 to 65535".to_owned());
        };
        let name = name.to_ascii_uppercase();
        if addresses.iter().any(|(earlier, _)| *earlier == name) {
            return Err(format!("give {item:?} a name of its own, as NAME://HOST:PORT"));
        }
        addresses.push((name, address));
    }
    Ok(addresses)
}

pub(super) fn advertised(text: &str) -> Parsed<Vec<(String, Endpoint)>> {
    let addresses = addresses(text)?;
    let is_undialable = |(_, address): &(_, Endpoint)| !address.host.is_empty() && is_wildcard(address);
    if addresses.iter().any(is_undialable) {
        Err("give a host that clients can dial".to_owned())
    } else {
        Ok(addresses)
    }
}

pub(super) fn peer(text: &str) -> Parsed<Endpoint> {
    match &addresses(text)?[..] {
        [(name, address)] if name == PLAINTEXT => Ok(address.clone()),
        _ => Err("give one address, as HOST:PORT".to_owned()),
    }
}

pub(super) fn names(text: &str) -> Parsed<Vec<String>> {
    Ok(list(text).into_iter().map(str::to_ascii_uppercase).collect())
}

pub(super) fn protocols(text: &str) -> Parsed<Vec<(String, SecurityProtocol)>> {
    let pair = |item: &String| {
        let (name, protocol) = item.split_once(':').ok_or("give NAME:PROTOCOL,...")?;
        Ok((name.trim().into(), protocol.trim().parse::<SecurityProtocol>()?))
    };
    names(text)?.iter().map(pair).collect()
}
