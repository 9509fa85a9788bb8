//! The records of `__transaction_state`, in Kafka's encodings.

use std::collections::BTreeSet;

use millrace_wire::kafka::{self, GroupTopic, TransactionKey, TransactionValue};
use millrace_wire::{ProducerEpoch, ProducerId};

use super::state::{PHASES, Phase, State};
use crate::coordination::{BadRecord, Encoded, read_value, split_version};

const KEY: i16 = 0;
const VALUE: i16 = 1;
/// The `transaction_version` under which an epoch rises with each decision.
const BUMPING: i16 = 2;

/// No state is a tombstone.
pub(super) fn encode(id: &str, state: Option<&State>) -> Encoded {
    let key = kafka::encode_versioned(KEY, &TransactionKey { transactional_id: id.to_owned() });
    (key, state.map(|state| kafka::encode_flexible(VALUE, &value_of(state))))
}

/// None for a type that a later broker has added.
pub(super) fn decode(key: &[u8], value: Option<&[u8]>) -> Result<Option<(String, Option<State>)>, BadRecord> {
    let (KEY, key) = split_version(key)? else { return Ok(None) };
    let TransactionKey { transactional_id } = kafka::decode(KEY, key)?;
    let value = read_value(value, VALUE, |rest| kafka::decode_flexible(VALUE, rest))?;
    Ok(Some((transactional_id, value.map(state_of).transpose()?)))
}

fn value_of(state: &State) -> TransactionValue {
    let topic = |(name, indexes): (&String, &BTreeSet<i32>)| GroupTopic {
        name: name.clone(),
        partitions: indexes.iter().copied().collect(),
    };
    let previous_id = state.predecessor.map(|(id, _)| id).filter(|&id| id != state.producer.0);
    TransactionValue {
        producer_id: state.producer.0,
        producer_epoch: state.producer.1,
        timeout_ms: state.timeout_ms,
        status: state.phase.number() as i8,
        topics: (state.phase != Phase::Empty).then(|| state.partitions.iter().map(topic).collect()),
        updated_at_ms: state.updated_at_ms,
        started_at_ms: state.started_at_ms,
        previous_producer_id: previous_id.unwrap_or(ProducerId::NONE),
        next_producer_id: state.next_id.unwrap_or(ProducerId::NONE),
        transaction_version: if state.is_bumped { BUMPING } else { 0 },
        previous_epoch: state.predecessor.map_or(ProducerEpoch(-1), |(_, epoch)| epoch),
    }
}

fn state_of(value: TransactionValue) -> Result<State, BadRecord> {
    let &(phase, _) = PHASES.get(value.status as usize).ok_or(BadRecord::Status(value.status))?;
    let given = |id: ProducerId| (id != ProducerId::NONE).then_some(id);
    let previous_id = given(value.previous_producer_id).unwrap_or(value.producer_id);
    Ok(State {
        producer: (value.producer_id, value.producer_epoch),
        predecessor: (value.previous_epoch.0 >= 0).then_some((previous_id, value.previous_epoch)),
        next_id: given(value.next_producer_id),
        is_bumped: value.transaction_version >= BUMPING,
        phase,
        partitions: value
            .topics
            .into_iter()
            .flatten()
            .map(|it| (it.name, BTreeSet::from_iter(it.partitions)))
            .collect(),
        timeout_ms: value.timeout_ms,
        started_at_ms: value.started_at_ms,
        updated_at_ms: value.updated_at_ms,
    })
}
