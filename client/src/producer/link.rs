//! The producer's traffic with one shard: connecting, the requests in flight, and their answers.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use millrace_wire::client::{ProducePartition, ProduceRequest, ProduceResponse, Response};
use millrace_wire::{ErrorCode, Offset, PartitionId};
use rustc_hash::FxHashMap;

use super::ProducerConfig;
use super::lane::{Answer, Attempt};
use crate::cluster::Cluster;
use crate::connection::{Call, Connection, Lost, Reply, Route, expect, silent};
use crate::{Error, backoff, millis};

/// How long after its own timeout a broker may take to say so.
const GRACE: Duration = Duration::from_secs(2);

pub(super) type Answers = Vec<(PartitionId, Attempt, Answer)>;

enum State {
    Down {
        retry_at: Option<Instant>,
    },
    /// Nothing is sent yet, so a batch for a dead or frozen broker is known not to be written.
    Greeting(Connection, Call),
    Up(Connection),
}

struct InFlight {
    call: Call,
    attempts: Vec<(PartitionId, Attempt)>,
    sent_at: Instant,
    patience: Duration,
}

pub(super) struct Link {
    route: Route,
    /// The partitions that the shard leads.
    pub members: Vec<PartitionId>,
    state: State,
    requests: Vec<InFlight>,
    failures: u32,
    fault: Option<Error>,
    /// How long the broker has said that it will hold the next requests for the quota.
    pub throttled_until: Option<Instant>,
}

impl Link {
    pub fn new(route: Route) -> Self {
        let state = State::Down { retry_at: None };
        Self {
            route,
            members: Vec::new(),
            state,
            requests: Vec::new(),
            failures: 0,
            fault: None,
            throttled_until: None,
        }
    }

    /// The number of requests in flight, if more can be sent.
    pub fn load(&self) -> Option<usize> {
        matches!(self.state, State::Up(_)).then_some(self.requests.len())
    }

    /// Why nothing can be sent.
    pub fn obstacle(&self) -> Option<Error> {
        self.load().is_none().then(|| self.fault.clone().unwrap_or_else(|| silent(&self.route.endpoint)))
    }

    pub fn send(&mut self, batches: Vec<(PartitionId, Attempt, Bytes)>, config: &ProducerConfig, now: Instant) {
        let State::Up(connection) = &self.state else { unreachable!("batches are planned only for a link that is up") };
        let lengths =
            batches.iter().map(|(id, _, bytes)| ProducePartition { partition: *id, length: bytes.len() as u32 });
        let (acks, timeout_ms) = (config.acks as i16, millis(config.request_timeout));
        let transactional_id = config.transactional_id.clone();
        let request = ProduceRequest { acks, timeout_ms, partitions: lengths.collect(), transactional_id };
        let (attempts, payload) = batches.into_iter().map(|(id, attempt, bytes)| ((id, attempt), bytes)).unzip();
        let patience = config.request_timeout + GRACE;
        self.requests.push(InFlight { call: connection.send(request, payload), attempts, sent_at: now, patience });
    }

    /// Collects answers, connects if the link is `wanted`, and tells when to look again.
    pub fn poll(
        &mut self,
        context: &mut Context<'_>,
        cluster: &Cluster,
        wanted: bool,
        now: Instant,
        answers: &mut Answers,
    ) -> Option<Instant> {
        self.requests.retain_mut(|request| match Pin::new(&mut request.call).poll(context) {
            Poll::Ready(reply) => {
                if let Ok(Some((Response::Produce(ProduceResponse { throttle_ms: pause @ 1.., .. }), _))) = reply {
                    self.throttled_until = Some(now + Duration::from_millis(pause.into()));
                }
                interpret(&request.attempts, reply, answers);
                false
            }
            Poll::Pending => true,
        });
        if self.deadline().is_some_and(|deadline| deadline <= now) {
            self.hang_up(cluster, answers);
        }
        loop {
            match &mut self.state {
                State::Up(connection) if connection.is_closed() => self.state = State::Down { retry_at: None },
                State::Down { retry_at } if wanted && retry_at.is_none_or(|at| at <= now) => {
                    let connection = cluster.connection(&self.route);
                    self.state = State::Greeting(connection.clone(), connection.greeted());
                }
                State::Down { retry_at } => return retry_at.filter(|_| wanted),
                State::Greeting(connection, greeted) => match Pin::new(greeted).poll(context) {
                    Poll::Ready(Ok(_)) => {
                        (self.state, self.failures, self.fault) = (State::Up(connection.clone()), 0, None)
                    }
                    Poll::Ready(Err(lost)) => {
                        (self.failures, self.fault) = (self.failures + 1, Some(lost.cause));
                        self.state = State::Down { retry_at: Some(now + backoff(self.failures)) };
                    }
                    Poll::Pending => return None,
                },
                State::Up(_) => return self.deadline(),
            }
        }
    }

    /// When the oldest request is given up. One that waits for the quota is not late.
    fn deadline(&self) -> Option<Instant> {
        let oldest = self.requests.first()?;
        Some(self.throttled_until.map_or(oldest.sent_at, |until| until.max(oldest.sent_at)) + oldest.patience)
    }

    /// Closes the connection, which frees the batches queued on it, and gives up on its requests.
    pub fn hang_up(&mut self, cluster: &Cluster, answers: &mut Answers) {
        cluster.disconnect(&self.route);
        self.state = State::Down { retry_at: None };
        for request in self.requests.drain(..) {
            interpret(&request.attempts, Err(Lost { sent: true, cause: silent(&self.route.endpoint) }), answers);
        }
    }
}

/// Gives each attempt of a request its answer. Results are matched by partition, since they may come in any order.
pub(super) fn interpret(attempts: &[(PartitionId, Attempt)], reply: Result<Reply, Lost>, answers: &mut Answers) {
    let mut results = FxHashMap::default();
    let otherwise = match reply {
        Err(Lost { sent, cause }) => Answer::Failed { cause, maybe_written: sent },
        Ok(None) => Answer::Stored(Offset::NONE),
        Ok(reply) => match expect::<ProduceResponse>(reply) {
            Ok((response, _)) => {
                results.extend(response.partitions.into_iter().map(|result| (result.partition, result)));
                let cause = Error::Connection("a broker's response left a partition out".into());
                Answer::Failed { cause, maybe_written: true }
            }
            Err(cause) => {
                let maybe_written = cause.code().is_none_or(|code| code == ErrorCode::REQUEST_TIMED_OUT);
                Answer::Failed { cause, maybe_written }
            }
        },
    };
    answers.extend(attempts.iter().map(|&(partition, attempt)| {
        let answer = match results.remove(&partition) {
            Some(result) if result.code.is_ok() => Answer::Stored(result.base_offset),
            Some(result) => Answer::Failed {
                cause: result.code.because(result.message).into(),
                maybe_written: result.maybe_written,
            },
            None => otherwise.clone(),
        };
        (partition, attempt, answer)
    }));
}
