//! What a run asks of a cluster besides records, through either driver.

use millrace_client::{self as client, ClientConfig, Endpoint, Error, Isolation, NewTopic, Offset, Position};
use millrace_wire::client::MetadataResponse;

#[cfg(feature = "kafka-driver")]
use super::kafka;
use crate::workload::{Driver, Workload};

pub(crate) enum Admin {
    Native(client::Admin),
    #[cfg(feature = "kafka-driver")]
    Kafka(kafka::Admin),
}

macro_rules! either {
    ($admin:expr, $it:ident => $native:expr, $kafka:expr) => {
        match $admin {
            Admin::Native($it) => $native,
            #[cfg(feature = "kafka-driver")]
            Admin::Kafka($it) => $kafka,
        }
    };
}

impl Admin {
    pub async fn connect(brokers: &ClientConfig, workload: &Workload, isolation: Isolation) -> Result<Self, Error> {
        match workload.driver {
            Driver::Native => Ok(Self::Native(client::Admin::connect(brokers).await?.with_isolation(isolation))),
            #[cfg(feature = "kafka-driver")]
            Driver::Kafka => {
                kafka::Admin::connect(brokers, &workload.client_settings, isolation).await.map(Self::Kafka)
            }
            #[cfg(not(feature = "kafka-driver"))]
            Driver::Kafka => {
                Err(Error::Invalid("--driver kafka needs a program that was built with --features kafka-driver".into()))
            }
        }
    }

    /// For what only Millrace's protocol tells: the quorum, and the brokers' counters.
    pub fn native(&self) -> Option<&client::Admin> {
        either!(self, _admin => Some(_admin), None)
    }

    pub async fn metadata(&self) -> Result<MetadataResponse, Error> {
        either!(self, admin => admin.metadata().await, admin.metadata().await)
    }

    pub async fn create_topic(&self, topic: NewTopic) -> Result<(), Error> {
        either!(self, admin => admin.create_topic(topic).await, admin.create_topic(topic).await)
    }

    pub async fn delete_topic(&self, name: &str) -> Result<(), Error> {
        either!(self, admin => admin.delete_topic(name).await, admin.delete_topic(name).await)
    }

    /// Where each of the topic's partitions ends, for a reader with this admin's isolation.
    pub async fn ends(&self, topic: &str) -> Result<Vec<Offset>, Error> {
        either!(self, admin => admin.list_offsets(topic, Position::End).await, admin.ends(topic).await)
    }

    /// It may wait for long on a broker that is frozen.
    pub async fn is_answering(&self, broker: &Endpoint) -> bool {
        either!(self, _admin => _admin.broker_status(broker, false).await.is_ok(), kafka::greet(broker).await.is_ok())
    }
}
