//! Kafka's protocol, frame by frame.

mod admin;
mod bad_input;
mod fetch;
mod groups;
mod isolation;
mod operations;
mod produce;
mod quorum;
mod sasl;
mod transactions;
mod trim;

use std::io::{ErrorKind, Read, Write};

use bytes::{Buf, Bytes, BytesMut};
use millrace_wire::batch::Origin;
use millrace_wire::kafka::*;
use millrace_wire::{BrokerId, Endpoint, Offset};

use crate::harness::{Cluster, Socket, Topic, batch, values};

pub use trim::fetch_once;

const BROKER: BrokerId = BrokerId(0);

/// No retries or routing, so that a test decides what each broker is sent.
pub struct Kafka {
    socket: Socket,
    last_id: i32,
}

impl Kafka {
    pub fn dial(endpoint: &Endpoint) -> Self {
        Self::over(Socket::dial(endpoint, None).unwrap())
    }

    pub fn over(socket: Socket) -> Self {
        Self { socket, last_id: 0 }
    }

    /// With the cluster's TLS, and no login.
    pub fn to(cluster: &Cluster, broker: BrokerId) -> Self {
        let socket = Socket::dial(&cluster.endpoints[broker.0 as usize], cluster.security.tls.as_ref());
        Self { socket: socket.unwrap(), last_id: 0 }
    }

    pub fn send_bytes(&mut self, bytes: &[u8]) {
        self.socket.write_all(bytes).unwrap();
    }

    fn send<C: Call>(&mut self, version: i16, request: &C) -> Exchange {
        self.last_id += 1;
        let exchange = Exchange { api: C::API, version, correlation_id: self.last_id };
        self.send_bytes(&exchange.encode_request("test", request).bytes);
        exchange
    }

    fn frame(&mut self) -> std::io::Result<BytesMut> {
        let mut size = [0; 4];
        self.socket.read_exact(&mut size)?;
        let mut frame = BytesMut::zeroed(u32::from_be_bytes(size) as usize);
        self.socket.read_exact(&mut frame)?;
        Ok(frame)
    }

    #[track_caller]
    fn receive<T: Field>(&mut self, exchange: Exchange) -> T {
        let mut frame = self.frame().unwrap();
        assert_eq!(frame.get_i32(), exchange.correlation_id, "a response out of order");
        exchange.decode_response(frame).unwrap()
    }

    #[track_caller]
    pub fn call<C: Call>(&mut self, version: i16, request: &C) -> C::Response {
        let exchange = self.send(version, request);
        self.receive(exchange)
    }

    /// None if the broker hangs up.
    pub fn try_call<C: Call>(&mut self, version: i16, request: &C) -> Option<C::Response> {
        let exchange = self.send(version, request);
        Some(exchange.decode_response(self.frame().ok()?.split_off(4)).unwrap())
    }

    #[track_caller]
    pub fn produce(&mut self, version: i16, topic: &str, index: i32, batch: &[u8]) -> ProducedPartition {
        self.call(version, &produce(topic, index, batch)).topics.remove(0).partitions.remove(0)
    }

    #[track_caller]
    fn fetch(&mut self, version: i16, request: &FetchRequest) -> Vec<FetchedPartition> {
        partitions(self.call(version, request))
    }

    /// False if a response came instead.
    #[track_caller]
    fn is_closed(&mut self) -> bool {
        let Err(error) = self.frame() else { return false };
        assert!(matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset), "{error}");
        true
    }
}

/// Where the first partition's leader tells a consumer that the log now differs, if it has read to `end` in `epoch`.
/// Clients learn it from OffsetForLeaderEpoch or from Fetch, which must agree.
pub fn divergence(cluster: &Cluster, topic: &Topic, epoch: millrace_wire::LeaderEpoch, end: Offset) -> Offset {
    let mut kafka = Kafka::to(cluster, topic.state(cluster, 0).leader);
    let cut = kafka.call(4, &epoch_end(&topic.name, epoch.0)).topics[0].partitions[0].end_offset;
    let mut request = fetch(topic, &[(0, end.0)]);
    request.topics[0].partitions[0].last_fetched_epoch = epoch;
    let fetched = kafka.fetch(17, &request).remove(0);
    assert_eq!((fetched.diverging_epoch.end_offset, read(&fetched).len()), (cut, 0));
    cut
}

pub fn one(value: &str) -> Vec<u8> {
    batch(&[value], Origin::NONE)
}

pub fn produce(topic: &str, index: i32, batch: &[u8]) -> ProduceRequest {
    let partitions = vec![ProducePartition { index, records: Records::Here(batch.into()) }];
    let topics = vec![ProduceTopic { name: topic.to_owned(), partitions }];
    ProduceRequest { transactional_id: None, acks: -1, timeout_ms: 20_000, topics }
}

/// From each of `positions`, as (partition, offset), without waiting.
pub fn fetch(topic: &Topic, positions: &[(i32, i64)]) -> FetchRequest {
    let wanted =
        |&(index, from)| FetchPartition { index, offset: Offset(from), max_bytes: 4 << 20, ..Default::default() };
    let topics =
        vec![FetchTopic { name: topic.name.clone(), id: topic.id, partitions: positions.iter().map(wanted).collect() }];
    FetchRequest { min_bytes: 1, topics, ..Default::default() }
}

pub fn list_offsets(topic: &str, index: i32, timestamp: i64) -> ListOffsetsRequest {
    let partitions = vec![ListOffsetsPartition { index, timestamp, ..Default::default() }];
    ListOffsetsRequest { topics: vec![ListOffsetsTopic { name: topic.to_owned(), partitions }], ..Default::default() }
}

pub fn epoch_end(topic: &str, epoch: i32) -> OffsetForLeaderEpochRequest {
    let partitions = vec![EpochPartition { leader_epoch: millrace_wire::LeaderEpoch(epoch), ..Default::default() }];
    OffsetForLeaderEpochRequest {
        topics: vec![EpochTopic { name: topic.to_owned(), partitions }],
        ..Default::default()
    }
}

pub fn metadata(topic: &str, allow_auto_topic_creation: bool) -> MetadataRequest {
    let topics = Some(vec![MetadataTopic { name: Some(topic.to_owned()), ..Default::default() }]);
    MetadataRequest { topics, allow_auto_topic_creation, ..Default::default() }
}

pub fn create(topic: CreatableTopic) -> CreateTopicsRequest {
    CreateTopicsRequest { topics: vec![topic], timeout_ms: 20_000, validate_only: false }
}

pub fn describe_configs(resource_type: i8, name: &str) -> DescribeConfigsRequest {
    let resources = vec![ConfigResource { resource_type, name: name.to_owned(), keys: None }];
    DescribeConfigsRequest { resources, include_synonyms: true, include_documentation: false }
}

fn partitions(response: FetchResponse) -> Vec<FetchedPartition> {
    response.topics.into_iter().flat_map(|topic| topic.partitions).collect()
}

fn read(fetched: &FetchedPartition) -> Vec<Bytes> {
    let Records::Here(batches) = &fetched.records else { unreachable!("it was decoded") };
    values(batches.clone().freeze())
}
