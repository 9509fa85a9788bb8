//! How to reach a cluster.

use std::str::FromStr;
use std::time::Duration;

use millrace_wire::Endpoint;

use crate::{Error, Security};

/// What every kind of client needs. It parses from `HOST:PORT[,...]`.
#[derive(Clone, Debug)]
pub struct ClientConfig {
    /// Any of the cluster's brokers. The rest are learnt from whichever answers.
    pub brokers: Vec<Endpoint>,
    /// How long `connect` tries to reach one of them.
    pub connect_timeout: Duration,
    /// How long an admin call, an assignment or the look-up of a topic may take, retries included.
    pub call_timeout: Duration,
    pub security: Security,
    /// The application's name, by which a quota can tell it from others. Empty by default.
    pub client_id: String,
}

impl ClientConfig {
    pub fn new(brokers: Vec<Endpoint>) -> Self {
        Self {
            brokers,
            connect_timeout: Duration::from_secs(3),
            call_timeout: Duration::from_secs(15),
            security: Security::default(),
            client_id: String::new(),
        }
    }
}

impl FromStr for ClientConfig {
    type Err = Error;

    fn from_str(list: &str) -> Result<Self, Error> {
        let brokers: Result<_, _> = list.split(',').map(Endpoint::from_str).collect();
        brokers.map(Self::new).map_err(|error| Error::Invalid(error.to_string()))
    }
}

/// Keeps a deadline computable when the caller passes `Duration::MAX` to mean never.
pub(crate) fn bounded(timeout: Duration) -> Duration {
    timeout.min(Duration::from_secs(10 * 365 * 86_400))
}
