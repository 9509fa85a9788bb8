//! The native protocol with no retries or routing, so that a test decides what each broker is sent.

use std::io::{ErrorKind, Read, Write};

use anyhow::{Result, anyhow};
use bytes::Bytes;
use millrace_client::{Login, Security};
use millrace_wire::batch::{self, BatchBuilder, Compression, Origin, Records};
use millrace_wire::client::*;
use millrace_wire::frame::{self, Greeting, Header, Limits, Port};
use millrace_wire::login::{AuthenticateRequest, AuthenticateResponse};
use millrace_wire::{Endpoint, LeaderEpoch, Message, Offset, PartitionId, Refusal};

use super::{Socket, log_in};

pub struct Connection {
    socket: Socket,
    last_id: u64,
}

impl Connection {
    /// Sends no greeting.
    pub fn dial(endpoint: &Endpoint) -> Result<Self> {
        Ok(Self { socket: Socket::dial(endpoint, None)?, last_id: 0 })
    }

    pub fn open(endpoint: &Endpoint, shard: Option<u16>) -> Result<Self> {
        Self::open_as(endpoint, shard, &Security::default())
    }

    pub fn open_as(endpoint: &Endpoint, shard: Option<u16>, security: &Security) -> Result<Self> {
        Self::over(Socket::dial(endpoint, security.tls.as_ref())?, shard, security)
    }

    pub fn over(socket: Socket, shard: Option<u16>, security: &Security) -> Result<Self> {
        let mut connection = Self { socket, last_id: 0 };
        connection.send_bytes(&Greeting::encode(Port::Client, shard))?;
        Greeting::decode(Port::Client, &connection.read_array()?)?;
        security.login.iter().try_for_each(|login| connection.log_in(login))?;
        Ok(connection)
    }

    pub fn log_in(&mut self, login: &Login) -> Result<()> {
        let mut mechanism = Some(login.mechanism.to_string());
        log_in(login, |token| {
            Ok(self.call::<AuthenticateResponse>(AuthenticateRequest { mechanism: mechanism.take(), token })?.token)
        })
    }

    pub fn send_bytes(&mut self, bytes: &[u8]) -> Result<()> {
        Ok(self.socket.write_all(bytes)?)
    }

    /// Returns the request's id.
    pub fn send(&mut self, request: impl Into<Request>, payload: &[u8]) -> Result<u64> {
        self.last_id += 1;
        self.send_bytes(&[&frame::encode(self.last_id, &request.into(), payload.len()), payload].concat())?;
        Ok(self.last_id)
    }

    /// The next response, with its request's id and its payload. An `ErrorResponse` becomes a `Refusal`.
    pub fn receive<T: TryFrom<Response, Error = Response>>(&mut self) -> Result<(u64, T, Bytes)> {
        let (id, response, payload) = self.receive_any()?;
        match response.try_into() {
            Ok(response) => Ok((id, response, payload)),
            Err(Response::Error(ErrorResponse { code, message })) => Err(Refusal { code, message }.into()),
            Err(other) => Err(anyhow!("unexpected response {other:?}")),
        }
    }

    pub fn receive_any(&mut self) -> Result<(u64, Response, Bytes)> {
        let header = Header::decode(&self.read_array()?, Limits { body_bytes: 64 << 20, payload_bytes: 64 << 20 })?;
        let mut rest = vec![0; header.body_bytes + header.payload_bytes];
        self.socket.read_exact(&mut rest)?;
        let mut payload = Bytes::from(rest);
        let body = payload.split_to(header.body_bytes);
        header.verify(&body)?;
        Ok((header.request_id, Response::decode(header.kind, &body)?, payload))
    }

    pub fn call<T: TryFrom<Response, Error = Response>>(&mut self, request: impl Into<Request>) -> Result<T> {
        Ok(self.exchange(request, &[])?.0)
    }

    pub fn exchange<T>(&mut self, request: impl Into<Request>, payload: &[u8]) -> Result<(T, Bytes)>
    where
        T: TryFrom<Response, Error = Response>,
    {
        let sent = self.send(request, payload)?;
        let (id, response, payload) = self.receive()?;
        assert_eq!(id, sent, "a response to another request");
        Ok((response, payload))
    }

    pub fn produce(&mut self, partition: PartitionId, acks: Acks, batch: &[u8]) -> Result<ProduceResult> {
        let (mut response, _) =
            self.exchange::<ProduceResponse>(produce_request(acks, &[(partition, batch)]), batch)?;
        Ok(response.partitions.remove(0))
    }

    /// Does not wait for records.
    pub fn fetch(&mut self, partition: PartitionId, from: i64) -> Result<(FetchResult, Bytes)> {
        let (mut response, batches) = self.exchange::<FetchResponse>(fetch_request(&[partition], from), &[])?;
        Ok((response.partitions.remove(0), batches))
    }

    pub fn list_offset(&mut self, partition: PartitionId, timestamp: i64) -> Result<OffsetResult> {
        let partitions = vec![OffsetQuery { partition, leader_epoch: LeaderEpoch::NONE, timestamp }];
        Ok(self.call::<ListOffsetsResponse>(ListOffsetsRequest { partitions, read_committed: false })?.partitions[0])
    }

    #[track_caller]
    pub fn expect_hang_up(mut self) {
        if let Err(error) = self.socket.read_to_end(&mut Vec::new()) {
            assert_eq!(error.kind(), ErrorKind::ConnectionReset, "the broker left the connection open");
        }
    }

    fn read_array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.socket.read_exact(&mut bytes)?;
        Ok(bytes)
    }
}

pub fn produce_request(acks: Acks, batches: &[(PartitionId, &[u8])]) -> ProduceRequest {
    let part = |&(partition, batch): &(_, &[u8])| ProducePartition { partition, length: batch.len() as u32 };
    let partitions = batches.iter().map(part).collect();
    ProduceRequest { acks: acks as i16, timeout_ms: 20_000, partitions, transactional_id: None }
}

pub fn fetch_request(partitions: &[PartitionId], from: i64) -> FetchRequest {
    let (leader_epoch, offset, max_bytes) = (LeaderEpoch::NONE, Offset(from), 4 << 20);
    let partitions = partitions.iter().map(|&partition| FetchPartition {
        partition,
        leader_epoch,
        offset,
        max_bytes,
        last_epoch: LeaderEpoch::NONE,
    });
    FetchRequest { max_wait_ms: 0, min_bytes: 1, max_bytes, partitions: partitions.collect(), read_committed: false }
}

pub fn batch(values: &[impl AsRef<[u8]>], origin: Origin) -> Vec<u8> {
    let mut builder = BatchBuilder::new();
    values.iter().for_each(|value| builder.push(1, None, Some(value.as_ref()), &[]));
    builder.finish(Compression::None, origin).into()
}

/// The values in a run of batches, whose checksums must hold.
pub fn values(batches: Bytes) -> Vec<Bytes> {
    let records = batch::split(batches).map(Result::unwrap).flat_map(|(_, bytes)| {
        batch::verify(&bytes).unwrap();
        Records::new(&bytes).unwrap()
    });
    records.map(|record| record.unwrap().value.unwrap()).collect()
}
