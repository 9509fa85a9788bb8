//! Reading committed batches, and waiting for them.

use std::future::poll_fn;
use std::rc::Rc;
use std::task::Poll;
use std::time::Instant;

use millrace_wire::client::{AbortedTransaction, FetchPartition, FetchRequest, FetchResult};
use millrace_wire::{ErrorCode, LeaderEpoch, Offset, PartitionId, Refusal};
use rustc_hash::FxHashMap;

use super::{EpochQuery, check_distinct, deadline_in};
use crate::broker::shard::{Interest, Shard};
use crate::log::Log;
use crate::runtime::net::Stream;
use crate::runtime::{self, Budget, Chunk, Permit};

/// The most that one response carries, as with Kafka's `fetch.max.bytes`.
const MAX_FETCH_BYTES: usize = 55 << 20;
/// The most while memory is short, so that many consumers get a turn.
const SHORT_FETCH_BYTES: usize = 1 << 20;
/// A response that keeps no more than this alive does not wait for memory.
const FREE_BYTES: usize = 2 << 10;
/// A chunk's places in queues, and the alignment of one that was read from the disk.
const CHUNK_BYTES: usize = 96;
const ALIGNMENT_BYTES: usize = 8 << 10;
/// The most that a read copies for one partition. Anything larger is spliced.
const COPIED_BYTES: usize = 48 << 10;

/// What a response's batches hold until they are sent.
#[derive(Default)]
pub struct Unsent {
    of_shard: Option<Permit>,
    _of_connection: Option<Permit>,
}

impl Unsent {
    pub fn bytes(&self) -> usize {
        self.of_shard.as_ref().map_or(0, Permit::bytes)
    }
}

pub struct Fetch {
    pub max_wait_ms: u32,
    pub min_bytes: u32,
    pub max_bytes: u32,
    pub partitions: Vec<Wanted>,
}

#[derive(Clone, Copy)]
pub struct Wanted {
    pub partition: PartitionId,
    pub leader_epoch: LeaderEpoch,
    pub offset: Offset,
    pub max_bytes: u32,
    /// Of the last batch that the client has read, or `NONE` for no check.
    pub last_epoch: LeaderEpoch,
    pub read_committed: bool,
}

impl Wanted {
    /// Where its reader must stop.
    fn end(&self, high_watermark: Offset, last_stable_offset: Offset) -> Offset {
        if self.read_committed { last_stable_offset } else { high_watermark }
    }
}

impl From<FetchRequest> for Fetch {
    fn from(FetchRequest { max_wait_ms, min_bytes, max_bytes, partitions, read_committed }: FetchRequest) -> Self {
        let wanted = |FetchPartition { partition, leader_epoch, offset, max_bytes, last_epoch }| Wanted {
            partition,
            leader_epoch,
            offset,
            max_bytes,
            last_epoch,
            read_committed,
        };
        Self { max_wait_ms, min_bytes, max_bytes, partitions: partitions.into_iter().map(wanted).collect() }
    }
}

pub struct Fetched {
    pub result: FetchResult,
    pub chunks: Vec<Chunk>,
    /// A limit cut it short, so waiting would not add to it.
    limited: bool,
}

impl Fetched {
    pub fn failed(partition: PartitionId, code: ErrorCode) -> Self {
        Self { result: FetchResult::bare(partition, code), chunks: Vec::new(), limited: false }
    }
}

impl Shard {
    /// The most that one response carries, unless its first batch is larger.
    pub fn max_fetch_bytes(&self) -> usize {
        MAX_FETCH_BYTES.min(self.budgets.unsent.limit() / 4)
    }

    /// The results, in the request's order. `own` is the connection's budget for them.
    pub async fn fetch(
        self: &Rc<Self>,
        request: Fetch,
        client: &Stream,
        own: &Budget,
    ) -> Result<(Vec<Fetched>, Unsent), Refusal> {
        let (fetched, mut permit) = self.gather(&request, own).await?;
        let (fetched, room) = match self.charge(fetched, client) {
            Ok(charged) => charged,
            Err(weight) => {
                // A connection has one place in the queue.
                drop(permit);
                permit = own.acquire(own.limit()).await;
                Box::pin(self.read_in_turn(&request, client, weight)).await
            }
        };
        Ok((fetched, Unsent { of_shard: Some(room), _of_connection: Some(permit) }))
    }

    /// For a connection that has one fetch at a time, and so needs no budget. If all the partitions belong to one
    /// shard, the whole of it happens there, waiting included.
    pub async fn fetch_alone(
        self: &Rc<Self>,
        request: Fetch,
        client: &Stream,
    ) -> Result<(Vec<Fetched>, Unsent), Refusal> {
        let metadata = self.metadata();
        let owner = |wanted: &Wanted| metadata.partition(wanted.partition).map(|state| self.owner(state.placement));
        let mut owners = request.partitions.iter().map(owner);
        let sole = owners.next().flatten().filter(|&first| owners.all(|other| other == Some(first)));
        drop(metadata);
        let gather = |shard: Rc<Self>| async move {
            let (fetched, _) = shard.gather(&request, &Budget::new(0)).await?;
            Ok::<_, Refusal>((fetched, request))
        };
        let (fetched, request) = self.submit(sole.unwrap_or(self.index), gather).await.result().await?;
        let (fetched, room) = match self.charge(fetched, client) {
            Ok(charged) => charged,
            Err(weight) => Box::pin(self.read_in_turn(&request, client, weight)).await,
        };
        Ok((fetched, Unsent { of_shard: Some(room), _of_connection: None }))
    }

    /// Memory is asked for after the read, because a fetch seldom gets what it allows. If there is none, the results
    /// are dropped, and the error is their weight.
    fn charge(&self, fetched: Vec<Fetched>, client: &Stream) -> Result<(Vec<Fetched>, Permit), usize> {
        let (unsent, weight) = (&self.budgets.unsent, self.weigh(&fetched, client));
        let room = if weight <= FREE_BYTES { Some(unsent.take(weight)) } else { unsent.try_acquire(weight) };
        Ok((fetched, room.ok_or(weight)?))
    }

    /// Waits for memory, and then reads again. A client that has not taken its earlier responses gets no turn.
    async fn read_in_turn(self: &Rc<Self>, request: &Fetch, client: &Stream, weight: usize) -> (Vec<Fetched>, Permit) {
        client.until_no_backlog().await;
        let reserved = weight.min(SHORT_FETCH_BYTES + 2 * self.budgets.pipe_bytes());
        let _turn = self.budgets.unsent.acquire(reserved).await;
        let max_bytes = reserved.min(SHORT_FETCH_BYTES).min(request.max_bytes as usize);
        let fetched = self.read_everywhere(&request.partitions, max_bytes).await;
        let room = self.budgets.unsent.take(self.weigh(&fetched, client));
        (fetched, room)
    }

    /// The memory that the results keep alive, even once the cache has let go of them.
    fn weigh(&self, fetched: &[Fetched], client: &Stream) -> usize {
        let (mut in_files, mut files) = (0, 0);
        let weigh = |chunk: &Chunk| match chunk {
            Chunk::Memory(bytes) => CHUNK_BYTES + bytes.len(),
            Chunk::Copied(bytes) => CHUNK_BYTES + ALIGNMENT_BYTES + bytes.len(),
            Chunk::File(range) => {
                (in_files, files) = (in_files + range.length, files + 1);
                CHUNK_BYTES
            }
        };
        let bytes: usize = fetched.iter().flat_map(|part| &part.chunks).map(weigh).sum();
        let aborted: usize = fetched.iter().map(|part| part.result.aborted.len()).sum();
        let bytes = bytes + aborted * size_of::<AbortedTransaction>();
        // Each range may keep open a file that the log has closed. A pipe is two descriptors.
        let descriptors = files * self.budgets.pipe_bytes() / 2;
        match client.is_encrypted() {
            true => bytes + descriptors + Stream::tls_bytes(bytes, in_files),
            false => bytes + descriptors + if files > 0 { self.budgets.pipe_bytes() } else { 0 },
        }
    }

    /// Reads until there is enough, or the time is up.
    async fn gather(self: &Rc<Self>, request: &Fetch, own: &Budget) -> Result<(Vec<Fetched>, Permit), Refusal> {
        check_distinct(request.partitions.iter().map(|wanted| wanted.partition))?;
        let deadline = deadline_in(request.max_wait_ms);
        let max_bytes = self.max_fetch_bytes().min(request.max_bytes as usize);
        let mut expired = request.max_wait_ms == 0;
        loop {
            let permit = own.acquire(max_bytes).await;
            let fetched = self.read_everywhere(&request.partitions, max_bytes).await;
            let bytes: usize = fetched.iter().map(|part| part.result.length as usize).sum();
            let is_final = |part: &Fetched| part.limited || part.result.has_diverged() || !part.result.code.is_ok();
            if expired || bytes >= request.min_bytes as usize || fetched.iter().any(is_final) {
                return Ok((fetched, permit));
            }
            drop(permit);
            let with_end = |(&wanted, Fetched { result, .. }): (&Wanted, Fetched)| {
                (wanted, wanted.end(result.high_watermark, result.last_stable_offset))
            };
            let seen = request.partitions.iter().zip(fetched).map(with_end).collect();
            expired = runtime::timeout_at(deadline, self.wait_everywhere(seen)).await.is_err();
        }
    }

    async fn read_everywhere(self: &Rc<Self>, wanted: &[Wanted], max_bytes: usize) -> Vec<Fetched> {
        let (groups, unknown) = self.route(wanted.to_vec(), |wanted| wanted.partition);
        let mut fetched: Vec<_> = unknown
            .iter()
            .map(|wanted| Fetched::failed(wanted.partition, self.unknown(wanted.partition).code))
            .collect();
        let in_order = groups.len() == 1 && unknown.is_empty();
        let mut parts = Vec::with_capacity(groups.len());
        for (owner, group) in groups {
            parts.push(self.submit(owner, move |shard| shard.read_here(group, max_bytes)).await);
        }
        for part in parts {
            fetched.extend(part.result().await);
        }
        if !in_order {
            let positions: FxHashMap<_, _> = wanted.iter().map(|wanted| wanted.partition).zip(0usize..).collect();
            fetched.sort_by_key(|part| positions[&part.result.partition]);
            keep_within(&mut fetched, max_bytes);
        }
        fetched
    }

    async fn read_here(self: Rc<Self>, wanted: Vec<Wanted>, max_bytes: usize) -> Vec<Fetched> {
        let mut fetched = Vec::with_capacity(wanted.len());
        let (mut taken, mut copying) = (0, None);
        let most_copied = max_bytes.max(COPIED_BYTES).min(wanted.len() * COPIED_BYTES);
        for wanted in wanted {
            let room = max_bytes.saturating_sub(taken).min(wanted.max_bytes as usize);
            let before_disk = async {
                if copying.is_none() {
                    copying = Some(self.budgets.reading.acquire(most_copied).await);
                }
            };
            let part = self.read_partition(wanted, room, taken == 0, before_disk).await;
            let part = part.unwrap_or_else(|code| Fetched::failed(wanted.partition, code));
            taken += part.result.length as usize;
            fetched.push(part);
        }
        fetched
    }

    async fn read_partition(
        &self,
        wanted: Wanted,
        room: usize,
        is_first: bool,
        before_disk: impl Future<Output = ()>,
    ) -> Result<Fetched, ErrorCode> {
        let Wanted { partition, leader_epoch, offset, last_epoch, .. } = wanted;
        let log = self.log_for(&wanted)?;
        // Taken once, so that the batches agree with what the response says, however the log moves during the read.
        let (start_offset, high_watermark) = (log.start_offset(), log.high_watermark());
        let last_stable_offset = log.last_stable_offset();
        let below = wanted.end(high_watermark, last_stable_offset);
        let result = FetchResult {
            start_offset,
            high_watermark,
            last_stable_offset,
            ..FetchResult::bare(partition, ErrorCode::NONE)
        };
        let mut fetched = Fetched { result, chunks: Vec::new(), limited: false };
        // The reader may have this offset from our successor, and would give up on being told that there is none.
        if offset > log.end_offset() && !self.replicas.borrow().has_lease(Instant::now()) {
            return Err(ErrorCode::NOT_LEADER_OR_FOLLOWER);
        }
        if last_epoch.0 >= 0 && offset >= start_offset {
            let (epoch, end) = self.epoch_end(EpochQuery { partition, leader_epoch, asked: last_epoch })?;
            if end == Offset::NONE {
                return Err(ErrorCode::OFFSET_OUT_OF_RANGE);
            } else if epoch < last_epoch || end < offset {
                (fetched.result.diverged_epoch, fetched.result.diverged_end) = (epoch, end);
                return Ok(fetched);
            }
        }
        // An offset past a new leader's watermark may have been read from the old one, so only the end is the limit.
        if offset < start_offset || offset > log.end_offset() {
            fetched.result.code = ErrorCode::OFFSET_OUT_OF_RANGE;
        } else if offset < below {
            let cached = match wanted.read_committed {
                true => log.read_committed_cached(offset, below, room, is_first),
                false => log.read_cached(offset, below, room, is_first).map(|read| (read, Vec::new())),
            };
            let (read, aborted) = match cached {
                Some(read) => {
                    self.count(|counters| counters.cache_hits += 1);
                    read
                }
                None => {
                    self.count(|counters| counters.cache_misses += 1);
                    before_disk.await;
                    // Boxed, or every fetch that waits would have room for it.
                    let read = match wanted.read_committed {
                        true => Box::pin(log.read_committed(offset, below, room, is_first)).await,
                        false => Box::pin(log.read(offset, below, room, is_first)).await.map(|read| (read, Vec::new())),
                    };
                    self.log_for(&wanted)?;
                    if offset < log.start_offset() {
                        (fetched.result.code, fetched.result.start_offset) =
                            (ErrorCode::OFFSET_OUT_OF_RANGE, log.start_offset());
                        return Ok(fetched);
                    }
                    read.map_err(|error| super::storage_error(partition, &error))?
                }
            };
            (fetched.result.length, fetched.result.aborted) = (read.bytes as u32, aborted);
            (fetched.chunks, fetched.limited) = (read.chunks, read.bytes == 0 || read.next_offset < below);
        }
        Ok(fetched)
    }

    fn log_for(&self, wanted: &Wanted) -> Result<Log, ErrorCode> {
        self.replicas.borrow().led_log(wanted.partition, wanted.leader_epoch).cloned()
    }

    /// Ends when any partition's readable end is no longer the one seen, or its leader has changed.
    async fn wait_everywhere(self: &Rc<Self>, seen: Vec<(Wanted, Offset)>) {
        let (groups, unknown) = self.route(seen, |(wanted, _)| wanted.partition);
        if !unknown.is_empty() {
            return;
        }
        let mut waits = Vec::with_capacity(groups.len());
        for (owner, group) in groups {
            waits.push(Box::pin(self.submit(owner, move |shard| shard.wait_here(group)).await.result()));
        }
        poll_fn(|context| {
            let any = waits.iter_mut().any(|wait| wait.as_mut().poll(context).is_ready());
            if any { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }

    async fn wait_here(self: Rc<Self>, seen: Vec<(Wanted, Offset)>) {
        let unchanged = |(wanted, seen): &(_, Offset)| {
            self.log_for(wanted).is_ok_and(|log| wanted.end(log.high_watermark(), log.last_stable_offset()) == *seen)
        };
        if seen.iter().all(unchanged) {
            let interests = seen.iter().map(|(wanted, _)| Interest::Partition(wanted.partition)).collect();
            self.watchers.watch(interests).changed().await;
        }
    }
}

/// Each shard has read up to the whole limit. Empties the results that do not fit, but never the first with batches.
fn keep_within(fetched: &mut [Fetched], max_bytes: usize) {
    let mut taken = 0;
    for part in fetched.iter_mut().filter(|part| part.result.length > 0) {
        let length = part.result.length as usize;
        if taken == 0 || taken + length <= max_bytes {
            taken += length;
        } else {
            (part.result.length, part.chunks, part.limited) = (0, Vec::new(), true);
            part.result.aborted.clear();
        }
    }
}
