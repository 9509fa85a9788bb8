//! One connection between two brokers.

use std::future::pending;
use std::io;
use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicU64, Ordering};

use futures_lite::future::or;
use millrace_wire::frame::{GREETING_BYTES, HEADER_BYTES, Header, Limits};
use millrace_wire::peer::Handshake;
use millrace_wire::{BrokerId, Message};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::watch;

use super::Route;

const BUFFER_BYTES: usize = 128 << 10;
const HELLO: Limits = Limits { body_bytes: 4096, payload_bytes: 0 };

pub(super) type Cuts = Vec<Cut>;

#[derive(Debug)]
pub(super) struct Cut {
    pub broker: BrokerId,
    /// None is every other broker.
    peer: Option<BrokerId>,
    dropped_bytes: AtomicU64,
}

impl Cut {
    pub fn new(broker: BrokerId, peer: Option<BrokerId>) -> Self {
        Self { broker, peer, dropped_bytes: AtomicU64::new(0) }
    }

    pub fn dropped_bytes(&self) -> u64 {
        self.dropped_bytes.load(Ordering::Relaxed)
    }

    fn severs(&self, [one, other]: [BrokerId; 2]) -> bool {
        let leads = |near, far| near == self.broker && far != near && self.peer.is_none_or(|peer| peer == far);
        leads(one, other) || leads(other, one)
    }
}

/// Closes both sides when either ends.
pub(super) async fn relay(mut dialler: TcpStream, route: Route, cuts: watch::Receiver<Cuts>) -> io::Result<()> {
    let (from, opening) = read_opening(&mut dialler).await?;
    let link = Link { ends: [from, route.broker], cuts };
    if link.swallows(opening.len()) {
        or(link.healed(), link.discard(&mut dialler)).await;
        return Ok(());
    }
    let mut acceptor = TcpStream::connect((Ipv4Addr::LOCALHOST, route.bound)).await?;
    dialler.set_nodelay(true).and(acceptor.set_nodelay(true))?;
    acceptor.write_all(&opening).await?;
    let ((from_dialler, to_dialler), (from_acceptor, to_acceptor)) = (dialler.split(), acceptor.split());
    or(link.pump(from_dialler, to_acceptor), link.pump(from_acceptor, to_dialler)).await
}

/// The greeting and the first frame, which a dialler sends unasked, and the broker that they name.
async fn read_opening(dialler: &mut TcpStream) -> io::Result<(BrokerId, Vec<u8>)> {
    let (mut greeting, mut head) = ([0; GREETING_BYTES], [0; HEADER_BYTES]);
    dialler.read_exact(&mut greeting).await?;
    dialler.read_exact(&mut head).await?;
    let header = Header::decode(&head, HELLO).map_err(io::Error::other)?;
    let mut body = vec![0; header.body_bytes];
    dialler.read_exact(&mut body).await?;
    let broker = match Handshake::decode(header.kind, &body).map_err(io::Error::other)? {
        Handshake::Challenge(challenge) => challenge.broker,
        Handshake::Hello(hello) => hello.broker,
        Handshake::Proof(_) => return Err(io::ErrorKind::InvalidData.into()),
    };
    Ok((broker, [&greeting[..], &head[..], &body[..]].concat()))
}

struct Link {
    ends: [BrokerId; 2],
    cuts: watch::Receiver<Cuts>,
}

impl Link {
    /// Whether the link is cut, in which case the bytes count as dropped.
    fn swallows(&self, bytes: usize) -> bool {
        let mut is_cut = false;
        for cut in self.cuts.borrow().iter().filter(|cut| cut.severs(self.ends)) {
            cut.dropped_bytes.fetch_add(bytes as u64, Ordering::Relaxed);
            is_cut = true;
        }
        is_cut
    }

    async fn healed(&self) {
        let _ = self.cuts.clone().wait_for(|cuts| !cuts.iter().any(|cut| cut.severs(self.ends))).await;
    }

    /// TCP never leaves a gap in a stream, so one that has lost anything carries no more, and ends with the cut.
    /// No sooner: the news that one side has hung up does not cross a cut either.
    async fn pump(&self, mut from: impl AsyncRead + Unpin, mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            let bytes = from.read(&mut buffer).await.unwrap_or(0);
            if self.swallows(bytes) {
                break;
            } else if bytes == 0 {
                return Ok(());
            }
            to.write_all(&buffer[..bytes]).await?;
        }
        let silence = async {
            self.discard(from).await;
            pending().await
        };
        or(self.healed(), silence).await;
        Ok(())
    }

    /// Until the sender hangs up.
    async fn discard(&self, mut from: impl AsyncRead + Unpin) {
        let mut buffer = vec![0; BUFFER_BYTES];
        while let Ok(bytes @ 1..) = from.read(&mut buffer).await {
            self.swallows(bytes);
        }
    }
}
