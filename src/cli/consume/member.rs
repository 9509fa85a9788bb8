//! `millrace consume --group`. A record is committed only after its line has left the process.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;
use futures_lite::future::poll_once;
use millrace_client::{Assignor, Consumer, ConsumerConfig, Event, GroupConfig, OffsetReset, Position, Rebalance};
use millrace_loadgen::Interrupt;
use tokio::time::{MissedTickBehavior, interval};

use super::{Places, write_record};
use crate::cli::client::{Output, explain, while_output_is_read};
use crate::cli::position::Place;

const COMMIT_INTERVAL: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[group(id = "member")]
#[command(next_help_heading = "Groups")]
pub struct Args {
    /// Share the partitions with this group's other members, go on from its offsets, and commit what is printed
    #[arg(short, long, value_name = "G")]
    group: Option<String>,

    /// range, roundrobin, sticky or cooperative-sticky, the preferred first [default: range,cooperative-sticky]
    #[arg(long, requires = "group", value_name = "NAME,...", value_delimiter = ',')]
    assignor: Vec<Assignor>,

    /// Be a static member, whose partitions wait for its return until the session timeout
    #[arg(long, requires = "group", value_name = "ID")]
    instance_id: Option<String>,

    /// How long the group waits for a member that has fallen silent
    #[arg(long, requires = "group", default_value_t = 45_000, value_name = "MS")]
    session_timeout_ms: u64,

    /// Also how long it may take to hear of a rebalance
    #[arg(long, requires = "group", default_value_t = 3000, value_name = "MS")]
    heartbeat_ms: u64,

    /// Print the partitions that are assigned, revoked and lost to standard error
    #[arg(long, requires = "group")]
    show_rebalances: bool,
}

impl Args {
    pub fn config(&self) -> Option<GroupConfig> {
        let default = GroupConfig::new(self.group.as_ref()?);
        Some(GroupConfig {
            instance_id: self.instance_id.clone(),
            assignors: if self.assignor.is_empty() { default.assignors.clone() } else { self.assignor.clone() },
            auto_commit: None,
            session_timeout: Duration::from_millis(self.session_timeout_ms),
            heartbeat_interval: Duration::from_millis(self.heartbeat_ms),
            ..default
        })
    }
}

pub async fn consume(
    args: &super::Args,
    group: GroupConfig,
    starts: &Places,
    ends: &Places,
    output: &mut Output,
) -> Result<()> {
    let offset_reset = if args.from == Place::At(Position::End) { OffsetReset::Latest } else { OffsetReset::Earliest };
    let group = Some(GroupConfig { offset_reset, ..group });
    let config = ConsumerConfig { group, isolation: args.isolation, ..Default::default() };
    let mut interrupt = Interrupt::catch()?;
    let mut consumer = Consumer::connect(&args.brokers.config()?, config).await.map_err(explain)?;
    consumer.subscribe([&args.topic])?;

    let mut member = Member { args, starts, ends, consumer, output, unfinished: None, has_ended: false };
    let read = tokio::select! {
        read = while_output_is_read(member.read()) => read,
        () = interrupt.received() => member.end(),
    };
    // What went into a pipe that has since closed may never have been read.
    let commit = member.has_ended.then(|| member.consumer.commit());
    let leave = async {
        let left = member.consumer.close().await;
        match commit {
            Some(commit) if left.is_ok() => commit.await,
            _ => left,
        }
    };
    tokio::select! {
        left = leave => read.and(left.map_err(Into::into)),
        () = interrupt.received() => anyhow::bail!("stopped before the last commit was acknowledged"),
    }
}

struct Member<'a> {
    args: &'a super::Args,
    starts: &'a Places,
    ends: &'a Places,
    consumer: Consumer,
    output: &'a mut Output,
    /// The partitions that are not at their ends. None during a rebalance.
    unfinished: Option<BTreeSet<i32>>,
    /// Every record that was handed out has been written.
    has_ended: bool,
}

impl Member<'_> {
    async fn read(&mut self) -> Result<()> {
        let mut commits = interval(COMMIT_INTERVAL);
        commits.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut left = self.args.count.unwrap_or(u64::MAX);
        while left > 0 && !(self.args.exit_at_end && self.unfinished.as_ref().is_some_and(BTreeSet::is_empty)) {
            let event = match poll_once(self.consumer.recv_event()).await {
                Some(event) => event,
                None => {
                    self.output.flush()?;
                    tokio::select! {
                        biased;
                        _ = commits.tick() => {
                            drop(self.consumer.commit());
                            self.note_ends()?;
                            continue;
                        }
                        event = self.consumer.recv_event() => event,
                    }
                }
            };
            match event.transpose()? {
                Some(Event::Record(record)) => {
                    if self.ends.get(&record.partition).is_none_or(|end| record.offset < *end) {
                        write_record(self.output, &record, self.args)?;
                        left -= 1;
                    } else {
                        self.consumer.seek_to_offset(&record.topic, record.partition, record.offset)?;
                    }
                    if self.ends.get(&record.partition).is_some_and(|end| record.offset.next() >= *end) {
                        self.consumer.pause(&record.topic, record.partition)?;
                        self.unfinished.as_mut().map(|unfinished| unfinished.remove(&record.partition));
                    }
                }
                Some(Event::Rebalance(change)) => self.rebalance(&change)?,
                None => break,
            }
        }
        self.end()
    }

    fn end(&mut self) -> Result<()> {
        self.output.flush()?;
        self.has_ended = true;
        Ok(())
    }

    fn rebalance(&mut self, change: &Rebalance) -> Result<()> {
        self.unfinished = None;
        let (verb, partitions) = match change {
            Rebalance::Assigned(added) => {
                for at in added {
                    if let (None, Some(start)) =
                        (self.consumer.position(&at.topic, at.partition), self.starts.get(&at.partition))
                    {
                        self.consumer.seek_to_offset(&at.topic, at.partition, *start)?;
                    }
                }
                self.unfinished = Some(self.consumer.assignment().iter().map(|at| at.partition).collect());
                self.note_ends()?;
                ("assigned", added)
            }
            Rebalance::Revoked(revoked) => {
                self.output.flush()?;
                drop(self.consumer.commit());
                ("revoked", revoked)
            }
            Rebalance::Lost(lost) => ("lost", lost),
        };
        if self.args.member.show_rebalances {
            let numbers: Vec<_> = partitions.iter().map(|at| at.partition.to_string()).collect();
            let _ = io::stderr().write_all(format!("{verb} {}\n", numbers.join(",")).as_bytes());
        }
        Ok(())
    }

    /// Pauses the partitions that are at their ends, which a commit, a reset or a marker can bring about without any record.
    fn note_ends(&mut self) -> Result<()> {
        let Some(unfinished) = self.unfinished.as_mut().filter(|_| self.args.exit_at_end) else { return Ok(()) };
        let (topic, consumer) = (&self.args.topic, &self.consumer);
        let is_done = |partition: &i32| {
            self.ends.get(partition).is_none_or(|&end| consumer.position(topic, *partition) >= Some(end))
        };
        for partition in Vec::from_iter(unfinished.extract_if(.., is_done)) {
            self.consumer.pause(topic, partition)?;
        }
        Ok(())
    }
}
