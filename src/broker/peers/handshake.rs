//! Each side sends a greeting and a `PeerHello`. The side that accepts answers even a broker that it then turns away,
//! so that both can say why.

use std::io::{self, ErrorKind};
use std::sync::OnceLock;
use std::time::Duration;

use bytes::Bytes;
use millrace_wire::frame::{FrameError, Greeting, Limits, Port};
use millrace_wire::peer::{Handshake, PeerHello};
use millrace_wire::{BrokerId, ClusterId, DecodeError, Endpoint, Incarnation, Message};

use crate::config::Config;
use crate::runtime::framed::{self, FrameReader, FrameWriter};
use crate::runtime::net::{self, Stream};
use crate::runtime::process::random_seed;
use crate::runtime::timeout;

pub(super) const DEADLINE: Duration = Duration::from_secs(2);
const LIMITS: Limits = Limits { body_bytes: 4096, payload_bytes: 0 };

/// This broker, as it introduces itself. Shared by the control executor and the shards.
#[derive(Debug)]
pub struct Local {
    pub broker: BrokerId,
    pub incarnation: Incarnation,
    /// Where other brokers can dial this one.
    pub endpoint: Endpoint,
    /// Set by the control driver as soon as it is known.
    pub cluster_id: OnceLock<ClusterId>,
}

impl Local {
    /// With a new incarnation.
    pub fn new(config: &Config) -> Self {
        let (broker, endpoint) = (config.broker_id, config.peer_advertised());
        Self { broker, incarnation: Incarnation(random_seed()), endpoint, cluster_id: OnceLock::new() }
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
    #[error(transparent)]
    Greeting(#[from] FrameError),
    #[error("its first frame is not a handshake: {0}")]
    Hello(#[from] DecodeError),
    #[error("it belongs to cluster {theirs}, and this broker to {ours}: check controller.quorum.voters and log.dirs")]
    OtherCluster { theirs: ClusterId, ours: ClusterId },
    #[error("it has broker.id={0}: check broker.id and controller.quorum.voters on both")]
    WrongBroker(BrokerId),
}

impl HandshakeError {
    /// Whether the host has shown that the broker is not at that address. Silence shows nothing.
    pub fn proves_absence(&self) -> bool {
        match self {
            Self::Io(error) => error.kind() == ErrorKind::ConnectionRefused,
            Self::OtherCluster { .. } | Self::WrongBroker(_) => true,
            Self::TimedOut | Self::Greeting(_) | Self::Hello(_) => false,
        }
    }

    /// Whether someone has to correct a setting, as opposed to a broker being down.
    pub fn is_mistake(&self) -> bool {
        !matches!(self, Self::Io(_) | Self::TimedOut)
    }
}

/// Connects to one of `broker`'s shards, or with None to its control plane. Resolves the name afresh, and has a deadline.
pub async fn dial(
    local: &Local,
    broker: BrokerId,
    endpoint: &Endpoint,
    shard: Option<u16>,
) -> Result<Connection, HandshakeError> {
    let connection = dial_anyone(local, endpoint, shard).await?;
    match connection.hello.broker {
        other if other != broker => Err(HandshakeError::WrongBroker(other)),
        _ => Ok(connection),
    }
}

pub(super) async fn dial_anyone(
    local: &Local,
    endpoint: &Endpoint,
    shard: Option<u16>,
) -> Result<Connection, HandshakeError> {
    within_deadline(async {
        let stream = net::connect(endpoint).await?;
        let (reader, mut writer) = framed::split(stream, LIMITS);
        introduce(local, shard, &mut writer).await?;
        let greeting = Greeting::decode(Port::Peer, &reader.stream().read_array().await?)?;
        finish(local, greeting, reader, writer).await
    })
    .await
}

/// A shard that this broker does not have wraps around, and the answer names the one chosen.
pub(super) async fn accept(local: &Local, stream: Stream, shards: u16) -> Result<Connection, HandshakeError> {
    let connection = within_deadline(async {
        let greeting = Greeting::decode(Port::Peer, &stream.read_array().await?);
        let shard = greeting.as_ref().ok().and_then(|greeting| greeting.shard?.checked_rem(shards));
        let (reader, mut writer) = framed::split(stream, LIMITS);
        introduce(local, shard, &mut writer).await?;
        finish(local, Greeting { shard, ..greeting? }, reader, writer).await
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

async fn introduce(local: &Local, shard: Option<u16>, writer: &mut FrameWriter) -> io::Result<()> {
    let hello = PeerHello {
        cluster_id: local.cluster_id.get().copied().unwrap_or(ClusterId::NONE),
        broker: local.broker,
        incarnation: local.incarnation,
        endpoint: local.endpoint.clone(),
    };
    writer.queue_head(Bytes::copy_from_slice(&Greeting::encode(Port::Peer, shard)));
    writer.queue(0, &Handshake::Hello(hello), Vec::new());
    writer.flush().await.map(drop)
}

async fn finish(
    local: &Local,
    greeting: Greeting,
    mut reader: FrameReader,
    writer: FrameWriter,
) -> Result<Connection, HandshakeError> {
    let frame = reader.frame().await?.ok_or(io::Error::from(ErrorKind::UnexpectedEof))?;
    let Handshake::Hello(hello) = Handshake::decode(frame.header.kind, &frame.body)?;
    match (hello.cluster_id, local.cluster_id.get()) {
        (theirs, Some(&ours)) if theirs != ours && theirs != ClusterId::NONE => {
            Err(HandshakeError::OtherCluster { theirs, ours })
        }
        _ => Ok(Connection { hello, shard: greeting.shard, reader, writer }),
    }
}
