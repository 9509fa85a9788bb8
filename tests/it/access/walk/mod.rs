//! Every request type of both protocols, without authentication, without its ACLs, and with exactly those.
//!
//! The lists come from the protocols' own, through matches without a wildcard: a new type does not compile until it is
//! given its rights here.

mod kafka;
mod native;

use millrace_wire::Revision;
use millrace_wire::access::*;
use millrace_wire::client::{QuorumWatchRequest, QuorumWatchResponse};
use millrace_wire::group::{DescribeGroupsRequest, DescribeGroupsResponse};

use super::{BROKER, allow, change_acls, commit, guarded, guest_socket, native_guest};
use crate::harness::{Cluster, Topic, eventually};

const TOPIC: &str = "secret-topic";
/// For deletion.
const DOOMED: &str = "secret-doomed";
const GROUP: &str = "secret-group";
const TRANSACTOR: &str = "secret-transactor";

type Right = (Operation, ResourceType);

const fn topic(operation: Operation) -> Right {
    (operation, ResourceType::TOPIC)
}

const fn group(operation: Operation) -> Right {
    (operation, ResourceType::GROUP)
}

const fn transactor(operation: Operation) -> Right {
    (operation, ResourceType::TRANSACTIONAL_ID)
}

const fn cluster(operation: Operation) -> Right {
    (operation, ResourceType::CLUSTER)
}

/// The guest's answers, printed: one for each version. None where it was hung up on.
type Answers = Vec<Option<String>>;

struct Case {
    name: String,
    /// Each of them is needed, and together they are enough.
    rights: Vec<Right>,
    /// Any one of them is enough after all.
    needs_any: bool,
    /// It lists what may be seen, and is not refused. This is in its answer only with the rights.
    lists: Option<&'static str>,
    /// It is part of logging in.
    precedes_login: bool,
    ask: Box<dyn Fn(&Cluster) -> Answers>,
}

impl Case {
    fn new(name: String, rights: &[Right], ask: impl Fn(&Cluster) -> Answers + 'static) -> Self {
        Self { name, rights: rights.into(), needs_any: false, lists: None, precedes_login: false, ask: Box::new(ask) }
    }

    fn needing_any(self) -> Self {
        Self { needs_any: true, ..self }
    }

    fn listing(self, item: &'static str) -> Self {
        Self { lists: Some(item), ..self }
    }

    fn preceding_login(self) -> Self {
        Self { precedes_login: true, ..self }
    }

    fn answers_with(&self, cluster: &Cluster, acls: &[Acl]) -> Vec<String> {
        change_acls(cluster, &[], acls);
        let answers = (self.ask)(cluster);
        change_acls(cluster, acls, &[]);
        answers.into_iter().map(|answer| answer.unwrap_or_else(|| panic!("{} was hung up on", self.name))).collect()
    }

    fn assert_refused_without_login(&self, cluster: &Cluster) {
        for answer in (self.ask)(cluster).into_iter().flatten() {
            let is_refusal =
                ["ILLEGAL_SASL_STATE", "SASL_AUTHENTICATION_FAILED"].iter().any(|code| answer.contains(code));
            assert!(is_refusal, "{} was answered before a login: {answer}", self.name);
        }
    }

    fn assert_refused_without_rights(&self, cluster: &Cluster) {
        let mut trials =
            Vec::from_iter((!self.rights.is_empty()).then(|| (Vec::new(), "_AUTHORIZATION_FAILED".to_owned())));
        for &(operation, kind) in &self.rights {
            let mut acls: Vec<_> = self.rights.iter().map(|&(_, kind)| allow(Operation::ALL, kind, WILDCARD)).collect();
            let denied = self.rights.iter().filter(|&&right| self.needs_any || right == (operation, kind));
            acls.extend(
                denied
                    .map(|&(operation, kind)| Acl { permission: Permission::DENY, ..allow(operation, kind, WILDCARD) }),
            );
            trials.push((acls, format!("{}_AUTHORIZATION_FAILED", kind.to_string().replace('-', "_").to_uppercase())));
        }
        for (acls, code) in trials {
            for answer in self.answers_with(cluster, &acls) {
                let is_refused = self.lists.map_or(answer.contains(&code), |item| !answer.contains(item));
                assert!(is_refused, "{} should get {code}, not {answer}, under {acls:?}", self.name);
            }
        }
    }

    fn assert_served_with_rights(&self, cluster: &Cluster) {
        let acls: Vec<_> = self.rights.iter().map(|&(operation, kind)| allow(operation, kind, WILDCARD)).collect();
        let enough = if self.needs_any { acls.chunks(1).collect() } else { vec![&acls[..]] };
        for answer in enough.into_iter().flat_map(|acls| self.answers_with(cluster, acls)) {
            // Kafka's CreateTopics says that it leaves the settings out.
            let is_denied =
                answer.replace("configs_code: TOPIC_AUTHORIZATION_FAILED", "").contains("AUTHORIZATION_FAILED");
            assert!(!is_denied && self.lists.is_none_or(|item| answer.contains(item)), "{}: {answer}", self.name);
        }
    }
}

/// All that a request could change, and a restart does not.
fn state(cluster: &Cluster) -> String {
    let watch = QuorumWatchRequest { path: "/".into(), after_revision: Revision(0), max_wait_ms: 5000 };
    let mut nodes = eventually("the tree", || cluster.call::<QuorumWatchResponse>(watch.clone())).changes;
    let passing = ["/admin/answers", "/brokers/ids", "/brokers/admitted", "/controller"];
    nodes.retain(|node| !passing.iter().any(|path| node.path.starts_with(path)) && !node.path.ends_with("/state"));
    let nodes: Vec<_> = nodes.into_iter().map(|node| (node.path, node.value)).collect();
    let describe = || {
        let described: DescribeGroupsResponse = cluster.call(DescribeGroupsRequest { groups: vec![GROUP.into()] })?;
        anyhow::ensure!(described.groups[0].code.is_ok());
        Ok(described)
    };
    let group = eventually("the group", describe);
    let logs =
        cluster.status(BROKER).unwrap().replicas.into_iter().map(|it| (it.partition, it.start_offset, it.end_offset));
    format!("{nodes:#?} {group:#?} {:#?}", logs.collect::<Vec<_>>())
}

fn walk(cases: impl FnOnce(&Topic, &Topic) -> Vec<Case>) {
    let mut cluster = guarded(1, &["delete.topic.enable=true", "transaction.state.log.num.partitions=1"]);
    let (mut topic, doomed) = (cluster.create(TOPIC, 2, 1, &[]), cluster.create(DOOMED, 1, 1, &[]));
    topic.append(&cluster, 3, 10);
    commit(&cluster, GROUP, &[TOPIC]);
    native::make_transactor(&cluster);
    let (cases, before) = (cases(&topic, &doomed), state(&cluster));

    // Without ACLs, so that only the login stands in the way.
    cluster.stop(BROKER);
    let secured = ["listener.security.protocol.map=PLAINTEXT:SASL_PLAINTEXT", "authorizer.class.name="];
    cluster.launch(BROKER, &secured);
    eventually("the broker", || kafka::answers_versions(&cluster).then_some(()).ok_or("it does not"));
    cases.iter().filter(|case| !case.precedes_login).for_each(|case| case.assert_refused_without_login(&cluster));
    cluster.stop(BROKER);
    cluster.start_all();
    assert_eq!(state(&cluster), before);

    cases.iter().for_each(|case| case.assert_refused_without_rights(&cluster));
    assert_eq!(state(&cluster), before);

    native::await_transactor(&cluster);
    // The listings first, before anything is deleted.
    let (listings, others): (Vec<_>, Vec<_>) = cases.iter().partition(|case| case.lists.is_some());
    listings.into_iter().chain(others).for_each(|case| case.assert_served_with_rights(&cluster));
    assert_ne!(state(&cluster), before);
}

#[test]
fn every_native_request_is_refused_without_a_login_and_without_each_of_its_rights() {
    walk(native::cases);
}

#[test]
fn every_kafka_request_is_refused_without_a_login_and_without_each_of_its_rights() {
    walk(kafka::cases);
}
