//! The consumer's traffic with one shard: one fetch at a time, for all the partitions that it leads.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use millrace_wire::PartitionId;
use millrace_wire::client::{FetchPartition, FetchRequest, FetchResponse};

use super::ConsumerConfig;
use super::cursor::Cursor;
use crate::cluster::Cluster;
use crate::connection::{Call, Route, expect, silent};
use crate::{Error, Isolation, millis};

/// How long after `max_wait` a broker may take to answer.
const GRACE: Duration = Duration::from_secs(10);
const MAX_FETCH_BYTES: usize = 16 << 20;

pub(super) type Cursors = BTreeMap<PartitionId, Cursor>;

struct Fetch {
    call: Call,
    asked: Vec<FetchPartition>,
    deadline: Instant,
}

#[derive(Default)]
pub(super) struct Source {
    /// Those served longest ago come first, where a response that fills up cannot leave them out.
    pub members: Vec<PartitionId>,
    fetch: Option<Fetch>,
}

impl Source {
    pub fn abandon_fetch(&mut self) {
        self.fetch = None;
    }

    /// Hands the fetch's answer to the cursors, if it has come.
    pub fn receive(
        &mut self,
        context: &mut Context<'_>,
        cluster: &Cluster,
        route: &Route,
        cursors: &mut Cursors,
        now: Instant,
    ) {
        let Some(mut fetch) = self.fetch.take() else { return };
        let response = match Pin::new(&mut fetch.call).poll(context) {
            Poll::Ready(reply) => reply.map_err(|lost| lost.cause).and_then(expect),
            Poll::Pending if fetch.deadline <= now => {
                cluster.disconnect(route);
                Err(silent(&route.endpoint))
            }
            Poll::Pending => return self.fetch = Some(fetch),
        };
        if let Err(error) =
            response.and_then(|(response, payload)| self.distribute(&fetch, response, payload, cursors, now))
        {
            for asked in &fetch.asked {
                cursors.entry(asked.partition).and_modify(|cursor| cursor.handle_error(error.clone(), now));
            }
        }
    }

    /// Results are matched by partition, since they may come in any order.
    fn distribute(
        &mut self,
        fetch: &Fetch,
        response: FetchResponse,
        mut payload: Bytes,
        cursors: &mut Cursors,
        now: Instant,
    ) -> Result<(), Error> {
        let mut served = Vec::new();
        for result in response.partitions {
            if result.length as usize > payload.len() {
                return Err(Error::Connection("a fetch response is shorter than its lengths".into()));
            }
            let run = payload.split_to(result.length as usize);
            if let Ok(position) = fetch.asked.binary_search_by_key(&result.partition, |asked| asked.partition)
                && let Some(cursor) = cursors.get_mut(&result.partition)
                && cursor.wants_records()
                && cursor.fetch_offset == fetch.asked[position].offset
            {
                served.extend((!run.is_empty()).then_some(result.partition));
                cursor.handle_result(result, run, now);
            }
        }
        served.sort_unstable();
        self.members.sort_by_key(|partition| served.binary_search(partition).is_ok());
        Ok(())
    }

    /// Begins a fetch, unless one is in flight or more than half of `budget_bytes` waits to be handed out.
    pub fn request(
        &mut self,
        cluster: &Cluster,
        route: &Route,
        cursors: &mut Cursors,
        config: &ConsumerConfig,
        budget_bytes: usize,
        now: Instant,
    ) -> bool {
        if self.fetch.is_some() {
            return false;
        }
        let (mut asked, mut buffered_bytes, mut max_wait) = (Vec::new(), 0, config.max_wait);
        for &partition in &self.members {
            let Some(cursor) = cursors.get_mut(&partition) else { continue };
            buffered_bytes += cursor.buffered_bytes;
            cursor.retry_at.take_if(|at| *at <= now);
            if let Some(retry_at) = cursor.retry_at {
                // It can rejoin only when this fetch ends.
                max_wait = max_wait.min(retry_at - now + Duration::from_millis(1));
            } else if cursor.wants_records() {
                let (leader_epoch, offset) = (cursor.leader_epoch, cursor.fetch_offset);
                let max_bytes = config.partition_bytes.min(MAX_FETCH_BYTES) as u32;
                asked.push(FetchPartition {
                    partition,
                    leader_epoch,
                    offset,
                    max_bytes,
                    last_epoch: cursor.epoch_to_check(),
                });
            }
        }
        if asked.is_empty() || buffered_bytes > budget_bytes / 2 {
            return false;
        }
        let max_bytes = (budget_bytes / 2).clamp(1, MAX_FETCH_BYTES) as u32;
        let min_bytes = config.min_bytes.clamp(1, max_bytes as usize) as u32;
        let (max_wait_ms, partitions) = (millis(max_wait), asked.clone());
        let read_committed = config.isolation == Isolation::ReadCommitted;
        let request = FetchRequest { max_wait_ms, min_bytes, max_bytes, partitions, read_committed };
        asked.sort_unstable_by_key(|asked| asked.partition);
        let call = cluster.connection(route).send(request, Vec::new());
        self.fetch = Some(Fetch { call, asked, deadline: now + max_wait + GRACE });
        true
    }

    /// When to look again if no answer comes.
    pub fn deadline(&self, cursors: &Cursors) -> Option<Instant> {
        match &self.fetch {
            Some(fetch) => Some(fetch.deadline),
            None => self.members.iter().filter_map(|partition| cursors.get(partition)?.retry_at).min(),
        }
    }
}
