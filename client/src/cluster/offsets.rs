//! Asks leaders where partitions start and end.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::time::Duration;

use millrace_wire::client::{EARLIEST, LATEST, ListOffsetsRequest, ListOffsetsResponse, OffsetQuery};
use millrace_wire::{ErrorCode, Offset, PartitionId, TopicState};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::{Cluster, View};
use crate::connection::Route;
use crate::{Error, backoff};

const PATIENCE: Duration = Duration::from_secs(5);

/// A place in a partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Position {
    Start,
    /// The high watermark, or under `Isolation::ReadCommitted` the last stable offset.
    End,
    Offset(Offset),
    /// The first record whose timestamp is at least this many milliseconds since 1970, or else the end.
    Time(i64),
}

/// Which records of transactions a reader sees.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Isolation {
    /// All of them, even of transactions that are open or were aborted.
    #[default]
    ReadUncommitted,
    /// Those that were committed. A partition ends where its oldest open transaction begins: the last stable offset.
    ReadCommitted,
}

impl FromStr for Isolation {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.to_ascii_lowercase().replace('-', "_").as_str() {
            "read_uncommitted" => Ok(Self::ReadUncommitted),
            "read_committed" => Ok(Self::ReadCommitted),
            _ => Err(Error::Invalid(format!("{text:?} is neither read_committed nor read_uncommitted"))),
        }
    }
}

/// A timestamp, `EARLIEST` or `LATEST`, and for which reader.
type Query = (i64, Isolation);
type Found = BTreeMap<i32, Offset>;

impl Cluster {
    /// The offset of `position` in each of the given partitions of a topic that is being followed.
    pub async fn offsets(
        &self,
        topic: &TopicState,
        indexes: &[i32],
        position: Position,
        isolation: Isolation,
    ) -> Result<Vec<Offset>, Error> {
        let count = topic.partitions.len();
        if let Some(&index) = indexes.iter().find(|&&index| !usize::try_from(index).is_ok_and(|index| index < count)) {
            return Err(Error::no_partition(&topic.name, index, count));
        }
        let list = |timestamp| self.list(topic, indexes, (timestamp, isolation));
        match position {
            Position::Start => list(EARLIEST).await,
            Position::End => list(LATEST).await,
            Position::Offset(offset) if offset.0 < 0 => Err(Error::Invalid(format!("offset {offset} is negative"))),
            Position::Offset(offset) => Ok(vec![offset; indexes.len()]),
            Position::Time(time) => {
                // The ends come first, so that a record written in between is not skipped.
                let ends = list(LATEST).await?;
                let offsets = list(time.max(0)).await?;
                Ok(offsets.into_iter().zip(ends).map(|(at, end)| if at == Offset::NONE { end } else { at }).collect())
            }
        }
    }

    async fn list(&self, topic: &TopicState, indexes: &[i32], query: Query) -> Result<Vec<Offset>, Error> {
        let mut found = Found::new();
        let mut obstacle = format!("no answer from a leader of topic {:?}", topic.name);
        let rounds = async {
            let mut failures = 0;
            loop {
                let view = self.view();
                let current = view.topic(&topic.name).filter(|current| current.id == topic.id);
                let current = current.ok_or_else(|| Error::topic_deleted(&topic.name))?;
                let round = tokio::select! {
                    round = self.ask_leaders(&view, current, indexes, query, &mut found) => round,
                    () = self.changed(view.clone()) => continue,
                };
                match round {
                    Err(error) if !error.is_retriable() => return Err(error),
                    Err(error) => obstacle = error.to_string(),
                    Ok(()) => {}
                }
                if let Some(offsets) = indexes.iter().map(|index| found.get(index).copied()).collect() {
                    return Ok(offsets);
                }
                failures += 1;
                sleep(backoff(failures)).await;
            }
        };
        let result = timeout(self.config.call_timeout, rounds).await;
        result.unwrap_or(Err(Error::TimedOut(obstacle)))
    }

    /// Asks once for each offset not yet found.
    async fn ask_leaders(
        &self,
        view: &View,
        topic: &TopicState,
        indexes: &[i32],
        (timestamp, isolation): Query,
        found: &mut Found,
    ) -> Result<(), Error> {
        let refusal = |code: ErrorCode, index| code.because(format!("no offset for {}-{index}", topic.name)).into();
        let mut outcome = Ok(());
        let mut requests = BTreeMap::<Route, ListOffsetsRequest>::new();
        for &index in indexes.iter().filter(|index| !found.contains_key(index)) {
            let state = topic.partitions.get(index as usize);
            match state.and_then(|state| Some((view.route(state)?, state.leader_epoch))) {
                Some((route, leader_epoch)) => {
                    let query =
                        OffsetQuery { partition: PartitionId { topic: topic.id, index }, leader_epoch, timestamp };
                    requests.entry(route).or_default().partitions.push(query);
                }
                None => outcome = Err(refusal(ErrorCode::LEADER_NOT_AVAILABLE, index)),
            }
        }
        let mut calls = JoinSet::new();
        for (route, mut request) in requests {
            request.read_committed = isolation == Isolation::ReadCommitted;
            let connection = self.connection(&route);
            calls.spawn(async move { connection.call::<ListOffsetsResponse>(request, PATIENCE).await });
        }
        while let Some(Ok(response)) = calls.join_next().await {
            let results = response.map(|response| response.partitions).unwrap_or_else(|error| {
                outcome = Err(error);
                Vec::new()
            });
            for result in results {
                if result.code.is_ok() {
                    found.insert(result.partition.index, result.offset);
                } else {
                    outcome = Err(refusal(result.code, result.partition.index));
                }
            }
        }
        outcome
    }
}
