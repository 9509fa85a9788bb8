//! Fetch. The response is encoded around its batches, which go to the socket as they are stored.

use millrace_wire::access::Direction;
use millrace_wire::kafka::*;
use millrace_wire::{ErrorCode, PartitionId, client};

use super::partitions::{self, Hints};
use super::session::{Entry, Topic};
use super::{Client, respond, unsigned};
use crate::api::connection::Reply;
use crate::broker::caller::{Caller, Operation};
use crate::broker::ops::{Fetch, Fetched, Wanted};

pub async fn fetch(client: &Client, exchange: Exchange, request: FetchRequest) -> Reply {
    let refuse = |code| respond(exchange, &FetchResponse { code, ..Default::default() });
    let (by_id, read_committed) = (exchange.version >= 13, request.isolation_level == READ_COMMITTED);
    let [max_wait_ms, min_bytes, max_bytes] = [request.max_wait_ms, request.min_bytes, request.max_bytes].map(unsigned);
    let mut session = match client.sessions.open(request, by_id) {
        Ok(session) => session,
        Err(code) => return refuse(code),
    };
    let (mut response, incremental) =
        (FetchResponse { session_id: session.id, ..Default::default() }, session.incremental);
    let (entries, turns) = session.in_turn();

    let resolved = resolve(&client.caller, &entries, by_id, read_committed);
    let partitions: Vec<_> = resolved.iter().flatten().copied().collect();
    let max_wait_ms = if partitions.len() < entries.len() { 0 } else { max_wait_ms };
    let request = Fetch { max_wait_ms, min_bytes, max_bytes, partitions };
    let read = client.caller.fetch(request, &client.stream, None).await;
    response.throttle_time_ms = client.caller.throttle_ms(Direction::FETCH) as i32;
    let (mut fetched, held) = match read {
        Ok(Some((fetched, held))) => (fetched.into_iter(), held),
        Ok(None) => {
            // Java's consumer takes a full response without partitions only if it has a throttle time and no session.
            let (throttle_time_ms, session_id) =
                (response.throttle_time_ms.max(1), if incremental { session.id } else { 0 });
            if incremental {
                client.sessions.keep(session);
            }
            return respond(exchange, &FetchResponse { throttle_time_ms, session_id, ..response });
        }
        Err(refusal) => return refuse(refusal.code),
    };

    let (mut hints, mut batches) = (Hints::new(client), Vec::new());
    for ((topic, entry), wanted) in entries.into_iter().zip(resolved) {
        let fetched = wanted.and_then(|_| fetched.next().ok_or(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION));
        let fetched = fetched.unwrap_or_else(|code| Fetched::failed(PartitionId::default(), code));
        let answer = answer(entry.wanted.index, &fetched, exchange.version, &mut hints);
        if !entry.is_news(&answer, turns) && incremental {
            continue;
        }
        batches.push(fetched.chunks);
        match response.topics.last_mut().filter(|last| last.id == topic.id && last.name == *topic.name) {
            Some(last) => last.partitions.push(answer),
            None => response.topics.push(FetchedTopic {
                name: topic.name.to_string(),
                id: topic.id,
                partitions: vec![answer],
            }),
        }
    }
    client.sessions.keep(session);

    response.node_endpoints = hints.endpoints();
    let Encoded { bytes, gaps } = exchange.encode_response(&response);
    let chunks =
        gaps.into_iter().zip(batches).flat_map(|(gap, chunks)| chunks.into_iter().map(move |chunk| (gap, chunk)));
    Reply::Frame { head: bytes, chunks: chunks.collect(), unsent: held }
}

fn resolve(
    caller: &Caller,
    entries: &[(&Topic, &mut Entry)],
    by_id: bool,
    read_committed: bool,
) -> Vec<Result<Wanted, ErrorCode>> {
    let resolve = |(topic, entry): &(&Topic, &mut Entry)| {
        let FetchPartition { index, current_leader_epoch, offset, last_fetched_epoch, max_bytes, .. } = entry.wanted;
        let partition = if by_id {
            PartitionId { topic: topic.id, index }
        } else {
            partitions::find(caller, Operation::READ, &topic.name, index)?
        };
        let max_bytes = unsigned(max_bytes);
        Ok(Wanted {
            partition,
            leader_epoch: current_leader_epoch,
            offset,
            max_bytes,
            last_epoch: last_fetched_epoch,
            read_committed,
        })
    };
    entries.iter().map(resolve).collect()
}

fn answer(index: i32, fetched: &Fetched, version: i16, hints: &mut Hints) -> FetchedPartition {
    let Fetched { result, .. } = fetched;
    let code = match version {
        ..6 => partitions::by_name(partitions::without_storage_error(result.code)),
        6..13 => partitions::by_name(result.code),
        _ => result.code,
    };
    if !code.is_ok() {
        // Earlier versions could name the leader, but not its address.
        let current_leader = if version >= 16 { hints.leader(result.partition, code) } else { Default::default() };
        return FetchedPartition { index, code, current_leader, ..Default::default() };
    }
    let aborted =
        |&client::AbortedTransaction { producer_id, first_offset }| AbortedTransaction { producer_id, first_offset };
    FetchedPartition {
        index,
        high_watermark: result.high_watermark,
        last_stable_offset: result.last_stable_offset,
        aborted_transactions: Some(result.aborted.iter().map(aborted).collect()),
        log_start_offset: result.start_offset,
        records: Records::Gap(result.length as usize),
        diverging_epoch: EpochEnd { epoch: result.diverged_epoch, end_offset: result.diverged_end },
        ..Default::default()
    }
}
