//! TLS and SASL for listeners, and how brokers prove themselves to each other.

use std::path::PathBuf;
use std::time::Duration;

use millrace_wire::properties::decode;
use millrace_wire::sasl::{Mechanism, SecurityProtocol};
use millrace_wire::secret::Secret;

use super::table::{self, Key, Row};
use super::value::{Parsed, list};
use super::values::Values;
use super::{ConfigError, Listener, read_file};

const LISTENER_PREFIX: &str = "listener.name.";
/// The settings that one listener can have its own value of.
const OF_LISTENERS: [&Row; 10] = [
    &table::KEYSTORE.row,
    &table::KEY.row,
    &table::TRUSTSTORE.row,
    &table::KEYSTORE_TYPE.row,
    &table::TRUSTSTORE_TYPE.row,
    &table::CLIENT_AUTH.row,
    &table::TLS_VERSIONS.row,
    &table::MECHANISMS.row,
    &table::MAX_REAUTH.row,
    &table::LOGIN_MAX_BYTES.row,
];
/// Whoever sees a handshake can try secrets against it at leisure.
const MIN_SECRET_CHARS: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tls {
    /// The certificate, then the rest of its chain.
    pub keystore: PathBuf,
    /// May be the same file.
    pub key: PathBuf,
    /// The authorities for the other side's certificates. None if it is not asked for one.
    pub truststore: Option<PathBuf>,
    pub requires_certificate: bool,
    pub versions: Vec<TlsVersion>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TlsVersion {
    V12,
    V13,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ClientAuth {
    None,
    Requested,
    Required,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sasl {
    /// Never empty.
    pub mechanisms: Vec<Mechanism>,
    /// How long a login lasts. None is as long as its connection.
    pub lifetime: Option<Duration>,
    /// Of a frame before the login, and of a SASL message.
    pub max_bytes: usize,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Security {
    /// For TLS and SASL together.
    pub login_timeout: Duration,
    pub failure_delay: Duration,
    pub peer_tls: Option<Tls>,
    pub allows_unauthenticated_peers: bool,
    secret: Option<Secret>,
    secret_file: Option<PathBuf>,
}

impl Security {
    /// `for_peers` is the listener that `controller.listener.names` chose.
    pub(super) fn resolve(
        values: &Values,
        listeners: &[Listener],
        for_peers: Option<&Listener>,
    ) -> Result<Self, ConfigError> {
        let (secret, secret_file) = (values.given(&table::SECRET)?, values.given(&table::SECRET_FILE)?);
        if secret.is_some() && secret_file.is_some() {
            return Err(ConfigError("cluster.secret and cluster.secret.file are both set: remove one of them".into()));
        }
        let is_named = |name: &str| listeners.iter().chain(for_peers).any(|listener| listener.name == name);
        if let Some((name, setting)) = values.of_listeners().find(|(name, _)| !is_named(name)) {
            return Err(ConfigError(format!(
                "{setting} is for the listener {name}, and listeners has none of that name"
            )));
        }
        let mapped = for_peers.map(|listener| listener.protocol.tls);
        let uses_tls = match (values.given(&table::PEER_PROTOCOL)?, mapped) {
            (Some(false), Some(true)) => {
                return Err(ConfigError("peer.security.protocol is PLAINTEXT, and the peers' listener is SSL".into()));
            }
            (given, mapped) => given.or(mapped).unwrap_or(false),
        };
        let (name, has_secret) = (for_peers.map_or("", |it| &it.name), secret.is_some() || secret_file.is_some());
        Ok(Self {
            login_timeout: values.get(&table::LOGIN_TIMEOUT)?,
            failure_delay: values.get(&table::FAILURE_DELAY)?,
            peer_tls: uses_tls.then(|| peer_tls(values, name, has_secret)).transpose()?,
            allows_unauthenticated_peers: values.get(&table::PEER_UNAUTHENTICATED)?,
            secret,
            secret_file,
        })
    }

    /// Reads the cluster's secrets. A broker proves the first, and accepts any.
    pub fn secrets(&self) -> Result<Vec<Secret>, ConfigError> {
        let Some(path) = &self.secret_file else { return Ok(self.secret.iter().cloned().collect()) };
        let text = decode(&read_file(path, "cluster secret file")?);
        let lines: Vec<_> = text.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
        let secrets: Parsed<_> = if lines.is_empty() { vec![""] } else { lines }.into_iter().map(secret).collect();
        secrets.map_err(|fix| ConfigError(format!("a secret in {} is too short: {fix}", path.display())))
    }
}

/// The value that holds for a listener.
fn given<T>(values: &Values, listener: &str, key: &Key<T>) -> Result<Option<T>, ConfigError> {
    values.given_for(listener, key)?.map_or_else(|| values.given(key), |own| Ok(Some(own)))
}

fn get<T>(values: &Values, listener: &str, key: &Key<T>) -> Result<T, ConfigError> {
    values.given_for(listener, key)?.map_or_else(|| values.get(key), Ok)
}

/// A key is taken from the same place as its certificate.
fn identity(values: &Values, listener: &str) -> Result<Option<(PathBuf, Option<PathBuf>)>, ConfigError> {
    Ok(match values.given_for(listener, &table::KEYSTORE)? {
        Some(own) => Some((own, values.given_for(listener, &table::KEY)?)),
        None => values.given(&table::KEYSTORE)?.zip(Some(given(values, listener, &table::KEY)?)),
    })
}

pub(super) fn tls(values: &Values, name: &str, protocol: SecurityProtocol) -> Result<Tls, ConfigError> {
    let missing = |what| ConfigError(format!("the listener {name} uses {protocol}, so set {what}"));
    let (keystore, key) =
        identity(values, name)?.ok_or_else(|| missing("ssl.keystore.location to a PEM file with its certificate"))?;
    // As in Kafka, the common setting does not reach a listener that has SASL.
    let client_auth = match protocol.sasl {
        true => values.given_for(name, &table::CLIENT_AUTH)?.unwrap_or(ClientAuth::None),
        false => get(values, name, &table::CLIENT_AUTH)?,
    };
    let truststore = match (client_auth, given(values, name, &table::TRUSTSTORE)?) {
        (ClientAuth::None, _) => None,
        (_, None) => return Err(missing("ssl.truststore.location to the authorities of clients' certificates")),
        (_, truststore) => truststore,
    };
    let (requires_certificate, versions) =
        (client_auth == ClientAuth::Required, get(values, name, &table::TLS_VERSIONS)?);
    Ok(Tls { key: key.unwrap_or_else(|| keystore.clone()), keystore, truststore, requires_certificate, versions })
}

pub(super) fn sasl(values: &Values, name: &str, protocol: SecurityProtocol) -> Result<Sasl, ConfigError> {
    let mut mechanisms = get(values, name, &table::MECHANISMS)?;
    mechanisms.retain(|&mechanism| protocol.tls || mechanism != Mechanism::Plain);
    if mechanisms.is_empty() {
        return Err(ConfigError(format!(
            "the listener {name} has no TLS, without which PLAIN would show passwords to the network: make it \
             SASL_SSL, or add SCRAM-SHA-256 to sasl.enabled.mechanisms"
        )));
    }
    let lifetime = Some(get(values, name, &table::MAX_REAUTH)?).filter(|lifetime| !lifetime.is_zero());
    Ok(Sasl { mechanisms, lifetime, max_bytes: get(values, name, &table::LOGIN_MAX_BYTES)? })
}

/// Without a secret, any certificate that the truststore vouches for is a broker's, so that must be one of its own.
fn peer_tls(values: &Values, name: &str, has_secret: bool) -> Result<Tls, ConfigError> {
    let identity = match values.given(&table::PEER_KEYSTORE)? {
        Some(own) => Some((own, values.given(&table::PEER_KEY)?)),
        None => identity(values, name)?,
    };
    let (keystore, key) = identity.ok_or_else(|| {
        ConfigError("brokers are to use TLS, so set ssl.keystore.location or peer.ssl.keystore.location".into())
    })?;
    let own = values.given(&table::PEER_TRUSTSTORE)?.or(values.given_for(name, &table::TRUSTSTORE)?);
    let truststore = if has_secret { own.or(values.given(&table::TRUSTSTORE)?) } else { own };
    if truststore.is_none() {
        return Err(ConfigError(
            "brokers are to use TLS, so set peer.ssl.truststore.location to an authority that signs only brokers' \
             certificates. To trust one that signs clients' too, also set cluster.secret.file"
                .into(),
        ));
    }
    let (key, versions) = (key.unwrap_or_else(|| keystore.clone()), vec![TlsVersion::V13]);
    Ok(Tls { keystore, key, truststore, requires_certificate: true, versions })
}

/// The listener, in upper case, and the row that `listener.name.LISTENER.SETTING` is about.
pub(super) fn of_listener(name: &str) -> Option<(String, &'static Row)> {
    let rest = name.strip_prefix(LISTENER_PREFIX)?;
    let split = |row: &'static Row| Some((rest.strip_suffix(row.name)?.strip_suffix('.')?.to_ascii_uppercase(), row));
    OF_LISTENERS.into_iter().find_map(split)
}

pub(super) fn client_auth(text: &str) -> Parsed<ClientAuth> {
    match text.to_ascii_lowercase().as_str() {
        "none" => Ok(ClientAuth::None),
        "requested" => Ok(ClientAuth::Requested),
        "required" => Ok(ClientAuth::Required),
        _ => Err("give none, requested or required".to_owned()),
    }
}

pub(super) fn versions(text: &str) -> Parsed<Vec<TlsVersion>> {
    let version = |name: &str| match name.to_ascii_lowercase().as_str() {
        "tlsv1.2" => Some(TlsVersion::V12),
        "tlsv1.3" => Some(TlsVersion::V13),
        _ => None,
    };
    let versions: Option<Vec<_>> = list(text).into_iter().map(version).collect();
    versions.filter(|versions| !versions.is_empty()).ok_or_else(|| "give TLSv1.2, TLSv1.3 or both".to_owned())
}

pub(super) fn mechanisms(text: &str) -> Parsed<Vec<Mechanism>> {
    let names = Some(list(text)).filter(|names| !names.is_empty()).unwrap_or(vec![""]);
    names.into_iter().map(|name| name.parse().map_err(str::to_owned)).collect()
}

pub(super) fn peers_use_tls(text: &str) -> Parsed<bool> {
    match text.parse() {
        Ok(SecurityProtocol { tls, sasl: false }) => Ok(tls),
        _ => Err("give PLAINTEXT or SSL; in place of SASL, brokers have cluster.secret.file".to_owned()),
    }
}

pub(super) fn secret(text: &str) -> Parsed<Secret> {
    match text.chars().count() {
        MIN_SECRET_CHARS.. => Ok(Secret(text.to_owned())),
        _ => Err(format!("give {MIN_SECRET_CHARS} characters or more, such as `openssl rand -hex 32` prints")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;

    const SECRET: &str = "cluster.secret=correct horse battery";

    fn load(settings: &[&str]) -> Result<Config, ConfigError> {
        Config::load(None, &settings.iter().map(|text| text.to_string()).collect::<Vec<_>>())
    }

    #[test]
    fn each_listener_takes_its_own_settings_before_the_common_ones() {
        let config = load(&[
            "listeners=SSL://:1,SASL_SSL://:2,in://:3,SASL_PLAINTEXT://:4",
            "listener.security.protocol.map=IN:sasl_ssl",
            "ssl.keystore.location=a.crt",
            "ssl.key.location=a.key",
            "ssl.truststore.location=ca.pem",
            "ssl.client.auth=required",
            "listener.name.in.ssl.keystore.location=b.pem",
            "listener.name.in.ssl.client.auth=requested",
            "listener.name.sasl_ssl.sasl.enabled.mechanisms=plain",
        ]);
        let show = |Listener { tls, sasl, .. }: &Listener| {
            let tls = tls.as_ref().map(|tls| (&tls.key, tls.truststore.is_some(), tls.requires_certificate));
            format!("{tls:?} {:?}", sasl.as_ref().map(|sasl| &sasl.mechanisms))
        };
        let expected = [
            r#"Some(("a.key", true, true)) None"#,
            r#"Some(("a.key", false, false)) Some([Plain])"#,
            r#"Some(("b.pem", true, false)) Some([Scram(Sha256), Scram(Sha512), Plain])"#,
            "None Some([Scram(Sha256), Scram(Sha512)])",
        ];
        assert_eq!(config.unwrap().listeners.iter().map(show).collect::<Vec<_>>(), expected);
    }

    #[test]
    fn a_setting_that_would_leave_a_gap_is_refused_with_its_fix() {
        let (tls, keystore, peers) = ("listeners=SSL://:1", "ssl.keystore.location=a", "peer.security.protocol=SSL");
        let (truststore, required) = ("ssl.truststore.location=ca", "ssl.client.auth=required");
        let controller = ["listeners=a:1,C://a:2", "controller.listener.names=C"];
        let cases: &[(&[&str], &str)] = &[
            (&[tls], "set ssl.keystore.location"),
            (&[tls, keystore, required], "set ssl.truststore.location"),
            (&["ssl.keystore.type=JKS"], "give PEM"),
            (&["ssl.enabled.protocols=TLSv1.1"], "TLSv1.2"),
            (&["listeners=SASL_PLAINTEXT://:1", "sasl.enabled.mechanisms=PLAIN"], "would show passwords"),
            (&["sasl.enabled.mechanisms=GSSAPI"], "give SCRAM-SHA-256"),
            (&["listener.name.outside.ssl.client.auth=required"], "listeners has none of that name"),
            (&["listener.name.plaintext.ssl.client.auth=yes"], "none, requested or required"),
            (&["listener.name.plaintext.plain.sasl.jaas.config=x"], "millrace user"),
            (&[peers, keystore, truststore], "signs only brokers"),
            (&[controller[0], controller[1], "listener.security.protocol.map=C:SSL"], "brokers are to use TLS"),
            (&[controller[0], controller[1], "listener.security.protocol.map=C:SASL_SSL"], "cluster.secret.file"),
            (&[SECRET, "cluster.secret.file=a"], "remove one"),
        ];
        for (settings, advice) in cases {
            let error = load(settings).unwrap_err().to_string();
            assert!(error.contains(advice), "{settings:?}: {error}");
        }
        assert!(load(&[peers, tls, keystore, truststore, required, SECRET]).unwrap().security.peer_tls.is_some());
    }

    #[test]
    fn a_secret_is_in_no_error_description_or_debug_output() {
        let error = load(&["cluster.secret=horse"]).unwrap_err().to_string();
        assert!(error.contains("16 characters") && !error.contains("horse"), "{error}");
        let config = load(&[SECRET]).unwrap();
        assert!(!format!("{config:?} {:?}", config.describe_broker()).contains("horse"));
        assert_eq!(config.security.secrets().unwrap(), [Secret("correct horse battery".to_owned())]);
    }

    #[test]
    fn a_secret_file_has_one_secret_on_each_line() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let read = |text: &str| {
            std::fs::write(&file, text).unwrap();
            load(&[&format!("cluster.secret.file={}", file.path().display())]).unwrap().security.secrets()
        };
        let expected = ["0123456789abcdef", "fedcba9876543210"].map(|text| Secret(text.to_owned()));
        assert_eq!(read("\u{feff}0123456789abcdef \r\n\r\nfedcba9876543210").unwrap(), expected);
        assert!(["\n", "0123456789abcdef\nshort"].iter().all(|text| read(text).is_err()));
    }
}
