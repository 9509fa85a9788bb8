//! Users, ACLs and quotas.
//!
//! ACLs can tell clients apart by address. So the harness, on 127.0.0.1, is the operator, and a guest comes from `GUEST`.

mod commands;
mod quotas;
mod rules;
mod storage;
mod walk;

use std::net::{Ipv4Addr, SocketAddr};

use millrace_wire::access::*;
use millrace_wire::admin::{AdminRequest, AdminResponse};
use millrace_wire::group::{self, FindCoordinatorRequest, FindCoordinatorResponse, Membership};
use millrace_wire::{BrokerId, Offset};
use rustix::net::{self, AddressFamily, SocketType};

use crate::harness::{Cluster, Connection, QUICK_GROUPS, Socket, eventually, wait_for};
use crate::kafka::Kafka;

const BROKER: BrokerId = BrokerId(0);
const GUEST: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 2);
/// Open to all, until `guarded` has covered every resource.
const ACLS_ON: [&str; 2] = ["authorizer.class.name=standard", "allow.everyone.if.no.acl.found=true"];

/// The guest may do nothing, and the operator everything.
fn guarded(brokers: usize, settings: &[&str]) -> Cluster {
    let cluster = Cluster::start(brokers, &[&ACLS_ON, QUICK_GROUPS, settings].concat());
    let kinds = [ResourceType::TOPIC, ResourceType::GROUP, ResourceType::TRANSACTIONAL_ID, ResourceType::CLUSTER];
    let everything = kinds.map(|kind| Acl { host: "127.0.0.1".into(), ..allow(Operation::ALL, kind, WILDCARD) });
    change_acls(&cluster, &[], &everything);
    cluster
}

/// For the guest.
fn allow(operation: Operation, kind: ResourceType, name: &str) -> Acl {
    let name = if kind == ResourceType::CLUSTER { CLUSTER_NAME } else { name };
    Acl { host: GUEST.to_string(), ..Acl::allowing("ANONYMOUS", operation, kind, name) }
}

#[track_caller]
fn change(cluster: &Cluster, change: AccessChange) {
    let request = AdminRequest { timeout_ms: 20_000, alter_access: vec![change], ..Default::default() };
    let response: AdminResponse = eventually("a change of access", || cluster.call(request.clone()));
    assert_eq!(response.results[0].outcome(), Ok(()));
}

#[track_caller]
fn change_acls(cluster: &Cluster, remove: &[Acl], set: &[Acl]) {
    let [remove, set] = [remove, set].map(|acls| acls.iter().cloned().map(AccessEntry::Acl).collect());
    change(cluster, AccessChange { remove, set });
}

fn guest_socket(cluster: &Cluster, broker: BrokerId) -> anyhow::Result<Socket> {
    let socket = net::socket_with(AddressFamily::INET, SocketType::STREAM, net::SocketFlags::CLOEXEC, None)?;
    net::bind(&socket, &SocketAddr::from((GUEST, 0)))?;
    net::connect(&socket, &cluster.endpoints[broker.0 as usize].to_string().parse::<SocketAddr>()?)?;
    Socket::plain(socket.into())
}

fn native_guest(cluster: &Cluster, broker: BrokerId) -> Connection {
    eventually("a connection", || Connection::over(guest_socket(cluster, broker)?, None, &Default::default()))
}

fn kafka_guest(cluster: &Cluster) -> Kafka {
    Kafka::over(guest_socket(cluster, BROKER).unwrap())
}

fn outsider(group: &str) -> Membership {
    Membership { group: group.to_owned(), generation: group::NO_GENERATION, ..Default::default() }
}

/// Of the first partition.
fn offsets(topic: &str, offset: i64) -> group::TopicOffsets {
    let partitions = vec![group::PartitionOffset { offset: Offset(offset), ..Default::default() }];
    group::TopicOffsets { topic: topic.to_owned(), partitions, ..Default::default() }
}

/// As the operator.
fn commit(cluster: &Cluster, group: &str, topics: &[&str]) {
    let find = FindCoordinatorRequest { key: group.to_owned(), transactional: false };
    eventually("a coordinator", || cluster.call::<FindCoordinatorResponse>(find.clone()));
    let request = group::OffsetCommitRequest {
        member: outsider(group),
        topics: topics.iter().map(|it| offsets(it, 1)).collect(),
    };
    let is_stored = |it: &group::OffsetCommitResponse| it.topics.iter().all(|topic| topic.partitions[0].code.is_ok());
    wait_for("a commit", || cluster.call(request.clone()), is_stored);
    eventually("every coordinator", || cluster.call::<group::ListGroupsResponse>(group::ListGroupsRequest {}));
}
