//! Each side sends a greeting and a `PeerHello`, with the proofs that `trust` asks for. The side that accepts answers even a broker that it then turns away,
//! so that both can say why.

use std::io::{self, ErrorKind};
use std::sync::OnceLock;
use std::time::Duration;

use millrace_wire::frame::{FrameError, Greeting, Port};
use millrace_wire::peer::PeerHello;
use millrace_wire::{BrokerId, ClusterId, DecodeError, Endpoint, Incarnation};

use super::trust::{Demands, Exchange, LIMITS, Side, Trust};
use crate::config::Config;
use crate::runtime::framed::{self, FrameReader, FrameWriter};
use crate::runtime::net::{self, Stream};
use crate::runtime::process::random_seed;
use crate::runtime::timeout;

pub(super) const DEADLINE: Duration = Duration::from_secs(2);

/// This broker, as it introduces itself. Shared by the control executor and the shards.
#[derive(Debug)]
pub struct Local {
    pub broker: BrokerId,
    pub incarnation: Incarnation,
    /// Where other brokers can dial this one.
    pub endpoint: Endpoint,
    /// Set by the control driver as soon as it is known.
    pub cluster_id: OnceLock<ClusterId>,
    pub trust: Trust,
}

impl Local {
    /// With a new incarnation.
    pub fn new(config: &Config, trust: Trust) -> Self {
        let (broker, endpoint) = (config.broker_id, config.peer_advertised());
        Self { broker, incarnation: Incarnation(random_seed()), endpoint, cluster_id: OnceLock::new(), trust }
    }

    pub(super) fn hello(&self) -> PeerHello {
        let cluster_id = self.cluster_id.get().copied().unwrap_or(ClusterId::NONE);
        PeerHello { cluster_id, broker: self.broker, incarnation: self.incarnation, endpoint: self.endpoint.clone() }
    }
}

/// A connection whose handshake is done. Its reader takes only tiny frames until `set_limits` is called.
pub struct Connection {
    pub hello: PeerHello,
    /// The shard that the other side's greeting named.
    pub shard: Option<u16>,
    pub reader: FrameReader,
    pub writer: FrameWriter,
}

#[derive(Debug, thiserror::Error)]
pub enum HandshakeError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("there was no handshake within {DEADLINE:?}")]
    TimedOut,
    #[error("too many handshakes are unfinished, and its address has the most")]
    Displaced,
    #[error(transparent)]
    Greeting(#[from] FrameError),
    #[error("it sent a frame that is no part of a handshake: {0}")]
    Hello(#[from] DecodeError),
    #[error("it belongs to cluster {theirs}, and this broker to {ours}: check controller.quorum.voters and log.dirs")]
    OtherCluster { theirs: ClusterId, ours: ClusterId },
    #[error("it has broker.id={0}: check broker.id and controller.quorum.voters on both")]
    WrongBroker(BrokerId),
    #[error("it uses {theirs}, and this broker {ours}: check cluster.secret.file and peer.security.protocol on both")]
    OtherDemands { theirs: Demands, ours: Demands },
    #[error("it has another cluster secret: check cluster.secret.file on both")]
    WrongSecret,
    #[error("its handshake is out of order")]
    OutOfTurn,
    #[error("it only asked who is here, or wanted another broker")]
    NotWanted,
}

impl HandshakeError {
    /// Whether the host has shown that the broker is not at that address. Silence shows nothing.
    pub fn proves_absence(&self) -> bool {
        match self {
            Self::Io(error) => error.kind() == ErrorKind::ConnectionRefused,
            Self::OtherCluster { .. } | Self::WrongBroker(_) => true,
            _ => false,
        }
    }

    /// Whether someone has to correct a setting, as opposed to a broker being down.
    pub fn is_mistake(&self) -> bool {
        match self {
            Self::Io(error) => error.kind() == ErrorKind::InvalidData,
            Self::TimedOut | Self::NotWanted => false,
            _ => true,
        }
    }
}

/// Connects to one of `broker`'s shards, or with None to its control plane. Resolves the name afresh, and has a deadline.
pub async fn dial(
    local: &Local,
    broker: BrokerId,
    endpoint: &Endpoint,
    shard: Option<u16>,
) -> Result<Connection, HandshakeError> {
    let connection = dial_anyone(local, broker, endpoint, shard).await?;
    match connection.hello.broker {
        other if other != broker => Err(HandshakeError::WrongBroker(other)),
        _ => Ok(connection),
    }
}

/// Takes whichever broker answers. One that authenticates, and is not the one `wanted`, hangs up afterwards.
pub(super) async fn dial_anyone(
    local: &Local,
    wanted: BrokerId,
    endpoint: &Endpoint,
    shard: Option<u16>,
) -> Result<Connection, HandshakeError> {
    within_deadline(async {
        let stream = net::connect(endpoint).await?;
        let mut exchange = Exchange::new(local, Side::Dialler { host: &endpoint.host, wanted }, &stream);
        exchange.begin(Greeting::encode(Port::Peer, shard)).await?;
        let greeting = Greeting::decode(Port::Peer, &exchange.read_greeting().await?)?;
        finish(local, greeting, exchange, stream).await
    })
    .await
}

/// A shard that this broker does not have wraps around, and the answer names the one chosen.
pub(super) async fn accept(local: &Local, stream: Stream, shards: u16) -> Result<Connection, HandshakeError> {
    let connection = within_deadline(async {
        let mut exchange = Exchange::new(local, Side::Acceptor, &stream);
        let greeting = Greeting::decode(Port::Peer, &exchange.read_greeting().await?);
        let shard = greeting.as_ref().ok().and_then(|greeting| greeting.shard?.checked_rem(shards));
        exchange.begin(Greeting::encode(Port::Peer, shard)).await?;
        finish(local, Greeting { shard, ..greeting? }, exchange, stream).await
    })
    .await?;
    match connection.hello.broker {
        own if own == local.broker && connection.hello.incarnation == local.incarnation => Ok(connection),
        other if other == local.broker || other.0 < 0 => Err(HandshakeError::WrongBroker(other)),
        _ => Ok(connection),
    }
}

async fn within_deadline(
    handshake: impl Future<Output = Result<Connection, HandshakeError>>,
) -> Result<Connection, HandshakeError> {
    timeout(DEADLINE, handshake).await.map_err(|_| HandshakeError::TimedOut)?
}

async fn finish(
    local: &Local,
    greeting: Greeting,
    exchange: Exchange<'_>,
    stream: Stream,
) -> Result<Connection, HandshakeError> {
    let (hello, (reader, writer)) = (Box::pin(exchange.finish()).await?, framed::split(stream, LIMITS));
    match (hello.cluster_id, local.cluster_id.get()) {
        (theirs, Some(&ours)) if theirs != ours && theirs != ClusterId::NONE => {
            Err(HandshakeError::OtherCluster { theirs, ours })
        }
        _ => Ok(Connection { hello, shard: greeting.shard, reader, writer }),
    }
}
