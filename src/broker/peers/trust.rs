//! The exchange in which two brokers introduce themselves and, with a secret or certificates, prove it.
//!
//! A proof covers all that both have sent, and so each side's fresh nonce, and the side that makes it. So it is no use
//! on another connection, or sent back. The dialler proves itself first: whoever only connects learns nothing that
//! depends on the secret.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use anyhow::{Context, Result};
use bytes::Bytes;
use millrace_wire::frame::{self, GREETING_BYTES, HEADER_BYTES, Limits};
use millrace_wire::peer::{Handshake, PeerChallenge, PeerHello, PeerProof};
use millrace_wire::scram::random_bytes;
use millrace_wire::secret::{Secret, same_secret};
use millrace_wire::{BrokerId, Message};
use ring::hmac;

use super::{HandshakeError, Local};
use crate::broker::security::{Authorities, Certificates, PEERS};
use crate::config::Config;
use crate::runtime::Workers;
use crate::runtime::framed::FrameReader;
use crate::runtime::net::Stream;

pub(super) const LIMITS: Limits = Limits { body_bytes: 4096, payload_bytes: 0 };

/// What makes a broker one of this cluster's. By default nothing is asked.
#[derive(Clone, Debug, Default)]
pub struct Trust {
    secrets: Vec<Secret>,
    /// Peers have a thread of their own, so that no crowd of clients delays a failover.
    tls: Option<(Arc<Certificates>, Workers)>,
}

impl Trust {
    /// Without a secret, its authorities must stay apart from `of_listeners`.
    pub fn load(config: &Config, of_listeners: &Authorities) -> Result<Self> {
        let secrets = config.security.secrets()?;
        let authorities = if secrets.is_empty() { of_listeners.clone() } else { Authorities::default() };
        let watch = |files| Certificates::watch(files, PEERS, &authorities).context("cannot use TLS for other brokers");
        let tls = match &config.security.peer_tls {
            Some(files) => Some((watch(files)?, Workers::start("peer-tls", 1, false)?)),
            None => None,
        };
        Ok(Self { secrets, tls })
    }

    pub fn is_blind(&self) -> bool {
        self.demands() == Demands::default()
    }

    fn demands(&self) -> Demands {
        Demands { tls: self.tls.is_some(), secret: !self.secrets.is_empty() }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Demands {
    tls: bool,
    secret: bool,
}

impl std::fmt::Display for Demands {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(match (self.tls, self.secret) {
            (false, false) => "neither TLS nor a secret",
            (false, true) => "a secret without TLS",
            (true, false) => "TLS without a secret",
            (true, true) => "TLS and a secret",
        })
    }
}

#[derive(Clone, Copy)]
pub(super) enum Side<'a> {
    /// `wanted` is `NONE` if it only asks who is there.
    Dialler {
        host: &'a str,
        wanted: BrokerId,
    },
    Acceptor,
}

pub(super) struct Exchange<'a> {
    local: &'a Local,
    side: Side<'a>,
    reader: FrameReader,
    /// The greeting and the bodies of frames, except proofs.
    sent: Vec<Bytes>,
    received: Vec<Bytes>,
}

impl<'a> Exchange<'a> {
    pub fn new(local: &'a Local, side: Side<'a>, stream: &Stream) -> Self {
        // Bytes that came before TLS must never be taken for bytes that came through it.
        Self { local, side, reader: FrameReader::exact(stream.clone(), LIMITS), sent: Vec::new(), received: Vec::new() }
    }

    pub async fn read_greeting(&mut self) -> io::Result<[u8; GREETING_BYTES]> {
        let greeting = self.reader.stream().read_array().await?;
        self.received.push(Bytes::copy_from_slice(&greeting));
        Ok(greeting)
    }

    /// Sends the greeting and the first frame.
    pub async fn begin(&mut self, greeting: [u8; GREETING_BYTES]) -> io::Result<()> {
        self.sent.push(Bytes::copy_from_slice(&greeting));
        let Demands { tls: uses_tls, secret: uses_secret } = self.local.trust.demands();
        let first = if self.local.trust.is_blind() {
            self.local.hello().into()
        } else {
            let wanted = if let Side::Dialler { wanted, .. } = self.side { wanted } else { BrokerId::NONE };
            let nonce = Bytes::copy_from_slice(&random_bytes::<32>());
            PeerChallenge { broker: self.local.broker, wanted, nonce, uses_tls, uses_secret }.into()
        };
        let frame = self.encode(&first);
        self.reader.stream().write_all(&[&greeting[..], &frame].concat()).await
    }

    /// The other side's hello, once it has proved what it must.
    pub async fn finish(mut self) -> Result<PeerHello, HandshakeError> {
        let (trust, ours) = (&self.local.trust, self.local.trust.demands());
        let (theirs, wanted) = match self.receive().await? {
            Handshake::Hello(hello) if trust.is_blind() => return Ok(hello),
            Handshake::Hello(_) => (Demands::default(), BrokerId::NONE),
            Handshake::Challenge(it) => (Demands { tls: it.uses_tls, secret: it.uses_secret }, it.wanted),
            Handshake::Proof(_) => return Err(HandshakeError::OutOfTurn),
        };
        if theirs != ours {
            return Err(HandshakeError::OtherDemands { theirs, ours });
        }
        match (&trust.tls, self.side) {
            (Some((certificates, workers)), Side::Dialler { host, .. }) => {
                certificates.dial(self.reader.stream(), host, workers).await?;
            }
            (Some((certificates, workers)), Side::Acceptor) => {
                certificates.accept(self.reader.stream(), workers).await?
            }
            (None, _) => {}
        }
        if let Side::Dialler { .. } = self.side {
            self.introduce().await?;
            return self.check().await;
        }
        let hello = self.check().await;
        if let Err(HandshakeError::WrongSecret) = hello {
            _ = self.reader.stream().write_all(&frame::encode(0, &Handshake::Proof(PeerProof::default()), 0)).await;
        }
        let hello = hello?;
        self.introduce().await?;
        // Or whoever has a dead broker's address could pass the calls for it on to a live one, and take them over.
        if wanted == self.local.broker { Ok(hello) } else { Err(HandshakeError::NotWanted) }
    }

    async fn introduce(&mut self) -> io::Result<()> {
        let mut frames = self.encode(&self.local.hello().into()).to_vec();
        if let Some(secret) = self.local.trust.secrets.first() {
            let mac = Bytes::copy_from_slice(self.mac(secret, true).as_ref());
            frames.extend(frame::encode(0, &Handshake::Proof(PeerProof { mac }), 0));
        }
        self.reader.stream().write_all(&frames).await
    }

    async fn check(&mut self) -> Result<PeerHello, HandshakeError> {
        let hello = match self.receive().await? {
            Handshake::Hello(hello) => hello,
            Handshake::Proof(_) => return Err(HandshakeError::WrongSecret),
            Handshake::Challenge(_) => return Err(HandshakeError::OutOfTurn),
        };
        let secrets = &self.local.trust.secrets;
        if secrets.is_empty() {
            return Ok(hello);
        }
        let Handshake::Proof(PeerProof { mac }) = self.receive().await? else { return Err(HandshakeError::OutOfTurn) };
        let is_proved = secrets.iter().any(|secret| same_secret(self.mac(secret, false).as_ref(), &mac));
        if is_proved { Ok(hello) } else { Err(HandshakeError::WrongSecret) }
    }

    /// This side's proof, or the one that the other side owes.
    fn mac(&self, secret: &Secret, is_own: bool) -> hmac::Tag {
        let is_diallers = matches!(self.side, Side::Dialler { .. }) == is_own;
        let label = if is_diallers { "millrace dialler" } else { "millrace acceptor" };
        let (provers, checkers) = if is_own { (&self.sent, &self.received) } else { (&self.received, &self.sent) };
        let binding = self.reader.stream().channel_binding().unwrap_or_default();
        let mut mac = hmac::Context::with_key(&hmac::Key::new(hmac::HMAC_SHA256, secret.0.as_bytes()));
        for part in [label.as_bytes(), &binding].into_iter().chain(provers.iter().chain(checkers).map(|part| &part[..]))
        {
            mac.update(&(part.len() as u32).to_le_bytes());
            mac.update(part);
        }
        mac.sign()
    }

    fn encode(&mut self, message: &Handshake) -> Bytes {
        let frame = frame::encode(0, message, 0);
        self.sent.push(frame.slice(HEADER_BYTES..));
        frame
    }

    async fn receive(&mut self) -> Result<Handshake, HandshakeError> {
        let frame = self.reader.frame().await?.ok_or(io::Error::from(ErrorKind::UnexpectedEof))?;
        let message = Handshake::decode(frame.header.kind, &frame.body)?;
        if !matches!(message, Handshake::Proof(_)) {
            self.received.push(frame.body);
        }
        Ok(message)
    }
}
