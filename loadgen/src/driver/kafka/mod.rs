//! The driver for any cluster that speaks Kafka's protocol, on librdkafka.

mod admin;
mod consumer;
mod producer;
mod raw;
mod transactor;

use std::collections::BTreeMap;

use millrace_client::{ClientConfig, Error, Isolation};
use millrace_wire::sasl::SecurityProtocol;
use millrace_wire::secret::HIDDEN;
use rdkafka::config::FromClientConfig;
use rdkafka::error::KafkaError;

use crate::security::shown;

pub(crate) use admin::{Admin, greet};
pub(crate) use consumer::{Consumer, News};
pub(crate) use producer::Producer;
pub(crate) use transactor::Transactor;

/// The user's settings for librdkafka.
type Settings = BTreeMap<String, String>;

/// librdkafka's own pauses run to seconds, and would hide how long a cluster takes to fail over.
const PROMPT: [(&str, &str); 7] = [
    ("socket.nagle.disable", "true"),
    ("retry.backoff.ms", "50"),
    ("retry.backoff.max.ms", "50"),
    ("reconnect.backoff.ms", "50"),
    ("reconnect.backoff.max.ms", "100"),
    ("allow.auto.create.topics", "false"),
    ("enable.metrics.push", "false"),
];

/// A client with the common settings, under its `own`, under the `user`'s.
fn create<T: FromClientConfig>(brokers: &ClientConfig, own: &[(&str, String)], user: &Settings) -> Result<T, Error> {
    if brokers.security.protocol() != SecurityProtocol::PLAINTEXT {
        return Err(Error::Invalid("librdkafka is built here without TLS and SCRAM: use --driver native".into()));
    }
    let mut config = rdkafka::ClientConfig::new();
    config.set("bootstrap.servers", brokers.brokers.iter().map(ToString::to_string).collect::<Vec<_>>().join(","));
    let own = own.iter().map(|(key, value)| (*key, value.as_str()));
    for (key, value) in PROMPT.into_iter().chain(own).chain(user.iter().map(|(key, value)| (&**key, &**value))) {
        config.set(key, value);
    }
    let explain = |error| match error {
        // Its own text repeats the value, which may be a password.
        KafkaError::ClientConfig(_, cause, name, value) if shown(&name, &value) != value => {
            format!("{name}: {}", cause.replace(&value, HIDDEN))
        }
        error => error.to_string(),
    };
    config.create().map_err(|error| Error::Invalid(format!("cannot start librdkafka: {}", explain(error))))
}

fn level(isolation: Isolation) -> (&'static str, String) {
    let name = match isolation {
        Isolation::ReadUncommitted => "read_uncommitted",
        Isolation::ReadCommitted => "read_committed",
    };
    ("isolation.level", name.to_owned())
}

/// Runs one of librdkafka's calls that wait.
async fn blocking<T: Send + 'static>(call: impl FnOnce() -> Result<T, Error> + Send + 'static) -> Result<T, Error> {
    tokio::task::spawn_blocking(call).await.map_err(|error| Error::Connection(error.to_string()))?
}
