use millrace_wire::group::OFFSETS_TOPIC;
use millrace_wire::txn::{TRANSACTIONS_TOPIC, Transactor};
use millrace_wire::{CoordinatorEpoch, ErrorCode, ProducerEpoch};

use super::*;
use crate::harness::wait_for;
use crate::transactions::{SMALL_TOPICS, batch_in, committed};

const ID: &str = "payments";
const GROUP: &str = "readers";
const NONE: ErrorCode = ErrorCode::NONE;

fn first_of(topic: &str) -> Vec<GroupTopic> {
    vec![GroupTopic { name: topic.into(), partitions: vec![0] }]
}

pub fn add(producer: &Transactor, topic: &str) -> AddPartitionsToTxnRequest {
    let Transactor { transactional_id, producer_id, producer_epoch } = producer.clone();
    AddPartitionsToTxnRequest { transactional_id, producer_id, producer_epoch, topics: first_of(topic) }
}

pub fn add_offsets(producer: &Transactor) -> AddOffsetsToTxnRequest {
    let Transactor { transactional_id, producer_id, producer_epoch } = producer.clone();
    AddOffsetsToTxnRequest { transactional_id, producer_id, producer_epoch, group: GROUP.into() }
}

pub fn stage(producer: &Transactor, offset: i64) -> TxnOffsetCommitRequest {
    let Transactor { transactional_id, producer_id, producer_epoch } = producer.clone();
    let partitions = vec![TxnCommitPartition { offset: Offset(offset), ..Default::default() }];
    let (group, topics) = (GROUP.into(), vec![TxnCommitTopic { name: "events".into(), partitions }]);
    TxnOffsetCommitRequest { transactional_id, producer_id, producer_epoch, group, topics, ..Default::default() }
}

pub fn end(producer: &Transactor, commit: bool) -> EndTxnRequest {
    let Transactor { transactional_id, producer_id, producer_epoch } = producer.clone();
    EndTxnRequest { transactional_id, producer_id, producer_epoch, commit }
}

pub fn mark(
    &Transactor { producer_id, producer_epoch, .. }: &Transactor,
    topic: &str,
    commit: bool,
) -> WriteTxnMarkersRequest {
    let (topics, coordinator_epoch) = (first_of(topic), CoordinatorEpoch(0));
    WriteTxnMarkersRequest {
        markers: vec![TxnMarker { producer_id, producer_epoch, commit, topics, coordinator_epoch }],
    }
}

fn only(topics: Vec<OffsetOutcomes>) -> ErrorCode {
    topics[0].partitions[0].code
}

impl Kafka {
    fn init(&mut self, version: i16) -> Transactor {
        self.init_with_timeout(version, 600_000)
    }

    fn init_with_timeout(&mut self, version: i16, transaction_timeout_ms: i32) -> Transactor {
        let request =
            InitProducerIdRequest { transactional_id: Some(ID.into()), transaction_timeout_ms, ..Default::default() };
        let InitProducerIdResponse { code, producer_id, producer_epoch, .. } =
            wait_for("an epoch", || Ok(self.call(version, &request)), |it| !it.code.is_retriable());
        assert_eq!(code, NONE);
        Transactor { transactional_id: ID.into(), producer_id, producer_epoch }
    }

    /// Repeats only what a client would, after a coordinator was too slow.
    fn settled(&mut self, mut call: impl FnMut(&mut Self) -> ErrorCode) -> ErrorCode {
        wait_for("an answer", || Ok(call(self)), |code| !code.is_retriable())
    }

    fn write(&mut self, version: i16, producer: &Transactor, value: &str) -> ErrorCode {
        let request =
            ProduceRequest { transactional_id: Some(ID.into()), ..produce("events", 0, &batch_in(producer, 0, value)) };
        self.settled(|kafka| kafka.call(version, &request).topics[0].partitions[0].code)
    }

    fn stable_offset(&mut self) -> CommittedPartition {
        self.call(7, &groups::committed(GROUP, "events")).topics.remove(0).partitions.remove(0)
    }
}

/// Returns once every coordinator of the one broker has loaded.
fn start() -> (Cluster, Topic, Kafka) {
    let cluster = Cluster::start(1, &SMALL_TOPICS);
    let (topic, mut kafka) = (cluster.create("events", 2, 1, &[]), Kafka::to(&cluster, BROKER));
    for key_type in [GROUP_KEY, TRANSACTION_KEY] {
        let search = FindCoordinatorRequest { key_type, ..groups::find(ID) };
        assert_eq!(kafka.settled(|kafka| kafka.call(1, &search).code), NONE);
    }
    kafka.settled(|kafka| kafka.call(0, &ListGroupsRequest::default()).code);
    kafka.settled(|kafka| kafka.call(0, &ListTransactionsRequest::default()).code);
    (cluster, topic, kafka)
}

#[test]
fn every_version_commits_records_and_offsets_and_tells_a_fenced_producer_in_words_that_it_knows() {
    let ((cluster, topic, mut kafka), mut expected) = (start(), Vec::new());
    let features = kafka.call(3, &ApiVersionsRequest::default()).finalized_features;
    assert_eq!(features, [FinalizedFeature { name: "transaction.version".into(), min: 2, max: 2 }]);
    for version in 0..=5 {
        let (zombie, producer, value) = (kafka.init(version), kafka.init(version), format!("v{version}"));
        let (adding, adding_offsets) = (version.min(3), version.min(4));
        let fenced =
            |from| if version >= from { ErrorCode::PRODUCER_FENCED } else { ErrorCode::INVALID_PRODUCER_EPOCH };
        assert_eq!(only(kafka.call(adding, &add(&zombie, "events")).topics), fenced(2));
        assert_eq!(kafka.call(adding_offsets, &add_offsets(&zombie)).code, fenced(2));
        assert_eq!(kafka.call(version, &end(&zombie, true)).code, fenced(2));
        assert_eq!(only(kafka.call(version, &stage(&zombie, 99)).topics), ErrorCode::INVALID_PRODUCER_EPOCH);
        if version >= 3 {
            let Transactor { producer_id, producer_epoch, .. } = zombie;
            let (transactional_id, transaction_timeout_ms) = (Some(ID.into()), 1000);
            let request =
                InitProducerIdRequest { transactional_id, transaction_timeout_ms, producer_id, producer_epoch };
            assert_eq!(kafka.call(version, &request).code, fenced(4));
        }

        if version < 5 {
            let not_added = if version < 4 { ErrorCode::INVALID_TXN_STATE } else { ErrorCode::TRANSACTION_ABORTABLE };
            assert_eq!(kafka.write(7 + version, &producer, "unannounced"), not_added);
            assert_eq!(only(kafka.call(version, &stage(&producer, 99)).topics), not_added);
            assert_eq!(only(kafka.call(adding, &add(&producer, "events")).topics), NONE);
            assert_eq!(kafka.call(adding_offsets, &add_offsets(&producer)).code, NONE);
        }
        assert_eq!(kafka.write(7 + version, &producer, &value), NONE);
        assert_eq!(only(kafka.call(version, &stage(&producer, version.into())).topics), NONE);
        let codes = kafka.call(7, &groups::committed(GROUP, "events")).topics.remove(0).partitions;
        assert_eq!([codes[0].code, codes[1].code], [ErrorCode::UNSTABLE_OFFSET_COMMIT, NONE]);

        let (ended, again) = (kafka.call(version, &end(&producer, true)), kafka.call(version, &end(&producer, true)));
        let told = if version == 5 { producer.producer_epoch.next() } else { ProducerEpoch(-1) };
        assert_eq!((ended.code, ended.producer_epoch, &again), (NONE, told, &ended));
        assert_eq!(kafka.call(version, &end(&producer, false)).code, ErrorCode::INVALID_TXN_STATE);
        assert_eq!(
            wait_for("the marker", || Ok(kafka.stable_offset()), |it| it.code.is_ok()).offset.0,
            i64::from(version)
        );
        expected.push(value);
    }
    assert_eq!(committed(&cluster, &topic, 0), expected);
}

#[test]
fn an_operator_finds_a_transaction_and_can_abort_it_on_a_partition_but_not_commit_it_or_touch_the_log_of_states() {
    let (cluster, topic, mut kafka) = start();
    let producer = kafka.init(4);
    let mixed =
        AddPartitionsToTxnRequest { topics: [first_of("events"), first_of("absent")].concat(), ..add(&producer, "") };
    let codes: Vec<_> = kafka.call(3, &mixed).topics.iter().map(|it| it.partitions[0].code).collect();
    assert_eq!(codes, [ErrorCode::OPERATION_NOT_ATTEMPTED, ErrorCode::UNKNOWN_TOPIC_OR_PARTITION]);
    let mut list = |states: &[&str], producer_ids, min_duration_ms| {
        let states = states.iter().map(|state| state.to_string()).collect();
        let listed = kafka.call(1, &ListTransactionsRequest { states, producer_ids, min_duration_ms });
        (listed.transactions.len(), listed.unknown_states.len())
    };
    assert_eq!([list(&["Empty", "Busy"], vec![], -1), list(&["Ongoing"], vec![], -1)], [(1, 1), (0, 0)]);
    assert_eq!([list(&[], vec![producer.producer_id.next()], -1), list(&[], vec![], i64::MAX)], [(0, 0); 2]);

    assert_eq!(kafka.write(12, &producer, "hanging"), NONE);
    let described = kafka.call(0, &DescribeTransactionsRequest { transactional_ids: vec![ID.into(), "other".into()] });
    let [open, absent] = &described.transactions[..] else { panic!("{described:?}") };
    assert_eq!((open.state.as_str(), &open.topics), ("Ongoing", &first_of("events")));
    assert_eq!(absent.code, ErrorCode::TRANSACTIONAL_ID_NOT_FOUND);
    let mut marked = |topic, commit| only(kafka.call(1, &mark(&producer, topic, commit)).markers.remove(0).topics);
    assert_eq!(marked("events", true), ErrorCode::INVALID_REQUEST);
    assert_eq!(marked(TRANSACTIONS_TOPIC, false), ErrorCode::INVALID_TOPIC_EXCEPTION);
    assert_eq!((marked("events", false), committed(&cluster, &topic, 0).len()), (NONE, 0));

    assert!(kafka.call(12, &metadata(TRANSACTIONS_TOPIC, false)).topics[0].is_internal);
    assert_eq!(kafka.produce(9, TRANSACTIONS_TOPIC, 0, &one("x")).code, ErrorCode::INVALID_TOPIC_EXCEPTION);
    assert_eq!(only(kafka.call(3, &add(&producer, TRANSACTIONS_TOPIC)).topics), ErrorCode::TOPIC_AUTHORIZATION_FAILED);
    let uncompacted = operations::edit(TRANSACTIONS_TOPIC, SET_CONFIG, "cleanup.policy", "delete");
    assert!(format!("{:?}", kafka.call(1, &uncompacted)).contains("needs cleanup.policy=compact"));
}

#[test]
fn a_commit_after_the_timeout_is_told_that_it_is_fenced() {
    let (cluster, _, mut kafka) = start();
    let producer = kafka.init_with_timeout(5, 1);
    assert_eq!(kafka.settled(|kafka| only(kafka.call(3, &add(&producer, "events")).topics)), NONE);
    wait_for("the timeout", || Ok(cluster.counter(BROKER, "transactions_timed_out")), |&count| count == 1);
    assert_eq!(kafka.settled(|kafka| kafka.call(5, &end(&producer, true)).code), ErrorCode::PRODUCER_FENCED);
}

#[test]
fn the_coordinator_epoch_that_an_operator_gives_fences_no_coordinator() {
    let (cluster, _, mut kafka) = start();
    let producer = kafka.init(5);
    assert_eq!(kafka.write(12, &producer, "hanging"), NONE);
    assert_eq!(kafka.settled(|kafka| only(kafka.call(5, &stage(&producer, 1)).topics)), NONE);
    let mut request = mark(&producer, "events", false);
    request.markers[0].coordinator_epoch = CoordinatorEpoch(999);
    request.markers[0].topics.push(GroupTopic { name: OFFSETS_TOPIC.into(), partitions: vec![0, 1] });
    let topics = kafka.call(1, &request).markers.remove(0).topics;
    let stored = topics.iter().flat_map(|it| &it.partitions).filter(|it| it.code.is_ok());
    assert_eq!(stored.count(), 2, "only one partition has the group's offsets: {topics:?}");
    assert_eq!(kafka.settled(|kafka| kafka.call(5, &end(&producer, false)).code), NONE);
    wait_for("the markers", || Ok(cluster.counter(BROKER, "transactions_aborted")), |&count| count == 1);
}
