use std::io::{ErrorKind, Write};
use std::sync::Arc;

use bytes::Bytes;
use futures_lite::future::{poll_once, zip};
use millrace_wire::Message;
use millrace_wire::client::{FetchRequest, Request};
use millrace_wire::frame::{self, Greeting, Port};

use super::*;
use crate::runtime::net::tests::connected_pair;
use crate::runtime::{Chunk, FileRange, Task, block_on, spawn_executor, yield_now};

const LIMITS: Limits = Limits { body_bytes: 1 << 20, payload_bytes: 1 << 30 };

fn message() -> Request {
    FetchRequest { max_wait_ms: 1, min_bytes: 2, max_bytes: 3, ..Default::default() }.into()
}

fn noise(length: usize) -> Bytes {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(length as u64).fill(&mut bytes);
    bytes.into()
}

fn file_of(bytes: &[u8]) -> Arc<std::fs::File> {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(bytes).unwrap();
    Arc::new(file)
}

fn range(file: &Arc<std::fs::File>, position: usize, length: usize) -> Chunk {
    Chunk::File(FileRange { fd: file.clone(), position: position as u64, length })
}

async fn pipeline() -> (FrameWriter, FrameReader) {
    let (near, far) = connected_pair().await;
    (FrameWriter::new(near), FrameReader::new(far, LIMITS))
}

#[test]
fn frames_of_any_size_arrive_whole_by_every_path() {
    let data = noise(9 << 20);
    let file = file_of(&data);
    let mut random = fastrand::Rng::with_seed(1);
    let small = (0..1500).map(|_| random.usize(..300)).collect::<Vec<_>>();
    let lengths = [&[0, 1, 3, 16 << 10, 100_000, 3 << 20, 8 << 20], &small[..]].concat();
    block_on(async {
        let (mut writer, mut reader) = pipeline().await;
        let mut expected = SentBytes::default();
        for (id, &length) in lengths.iter().enumerate() {
            let (cached, copied) = (length / 4, length / 8);
            let spliced = length - cached - copied;
            let chunks = vec![
                Chunk::Memory(data.slice(id..id + cached)),
                range(&file, id + cached, spliced),
                Chunk::Copied(data.slice(id + length - copied..id + length)),
            ];
            writer.queue(id as u64, &message(), chunks);
            expected.cache += cached as u64;
            expected.copy += copied as u64;
            expected.splice += spliced as u64;
        }
        let sender = Task::spawn(async move { writer.flush().await.unwrap() });
        for (id, &length) in lengths.iter().enumerate() {
            let frame = reader.frame().await.unwrap().unwrap();
            assert_eq!(frame.header.request_id, id as u64);
            assert_eq!(Request::decode(frame.header.kind, &frame.body).unwrap(), message());
            assert!(frame.payload == data[id..id + length], "frame {id}");
            assert_eq!(frame.payload.capacity(), length);
        }
        assert_eq!(sender.await, expected);
        assert!(reader.frame().await.unwrap().is_none());
    })
    .unwrap();
}

#[test]
fn more_pieces_than_one_write_takes_keep_their_order() {
    block_on(async {
        let (mut writer, mut reader) = pipeline().await;
        let data = noise(5000);
        writer.queue(0, &message(), (0..5000).map(|at| Chunk::Memory(data.slice(at..=at))).collect());
        let (sent, frame) = zip(writer.flush(), reader.frame()).await;
        assert_eq!((sent.unwrap().cache, writer.queued_bytes()), (5000, 0));
        assert_eq!(frame.unwrap().unwrap().payload, data);
    })
    .unwrap();
}

#[test]
fn a_read_cancelled_at_every_byte_loses_nothing() {
    block_on(async {
        let (near, far) = connected_pair().await;
        let mut reader = FrameReader::new(far, LIMITS);
        let bytes = [frame::encode(7, &message(), 9), noise(9)].concat();
        let (last, leading) = bytes.split_last().unwrap();
        for &byte in leading {
            near.write_all(&[byte]).await.unwrap();
            assert!(poll_once(reader.frame()).await.is_none());
            yield_now().await;
        }
        near.write_all(&[*last]).await.unwrap();
        assert_eq!(reader.frame().await.unwrap().unwrap().payload, noise(9));
    })
    .unwrap();
}

#[test]
fn a_connection_moves_to_another_executor_with_what_it_had_read_ahead() {
    block_on(async {
        let (near, far) = connected_pair().await;
        let (mut replies, mut writer) = split(near, LIMITS);
        writer.queue_head(Bytes::copy_from_slice(&Greeting::encode(Port::Peer, Some(1))));
        (1..=2).for_each(|id| writer.queue(id, &message(), Vec::new()));
        writer.flush().await.unwrap();

        assert_eq!(Greeting::decode(Port::Peer, &far.read_array().await.unwrap()).unwrap().shard, Some(1));
        let (mut reader, mut echo) = split(far, LIMITS);
        assert_eq!(reader.frame().await.unwrap().unwrap().header.request_id, 1);
        let other = spawn_executor("other", None, || async move {
            while let Some(frame) = reader.frame().await.unwrap() {
                echo.queue(frame.header.request_id, &message(), Vec::new());
                echo.flush().await.unwrap();
            }
        });
        for id in 2..100 {
            assert_eq!(replies.frame().await.unwrap().unwrap().header.request_id, id);
            writer.queue(id + 1, &message(), Vec::new());
            writer.flush().await.unwrap();
        }
        assert!(replies.frame().await.unwrap().is_some());
        replies.stream().shutdown();
        other.unwrap().join();
    })
    .unwrap();
}

#[test]
fn a_huge_claim_allocates_little_and_a_cut_frame_is_an_error() {
    block_on(async {
        let (mut writer, mut reader) = pipeline().await;
        writer.queue_head(frame::encode(0, &message(), 1 << 30));
        writer.queue_chunk(Chunk::Memory(noise(100)));
        writer.flush().await.unwrap();
        drop(writer);
        assert_eq!(reader.header().await.unwrap().unwrap().payload_bytes, 1 << 30);
        assert_eq!(reader.allocated_bytes(), 0);
        assert_eq!(reader.frame().await.unwrap_err().kind(), ErrorKind::UnexpectedEof);
        assert!(reader.allocated_bytes() < 3 << 20);
    })
    .unwrap();
}

#[test]
fn damaged_and_oversized_frames_are_refused() {
    let mut damaged = frame::encode(0, &message(), 0).to_vec();
    *damaged.last_mut().unwrap() ^= 1;
    for (bytes, cause) in [(damaged.into(), "checksum"), (frame::encode(0, &message(), 2 << 30), "exceeds")] {
        block_on(async {
            let (mut writer, mut reader) = pipeline().await;
            writer.queue_head(bytes);
            writer.flush().await.unwrap();
            let error = reader.frame().await.unwrap_err();
            assert!(error.kind() == ErrorKind::InvalidData && error.to_string().contains(cause), "{error}");
        })
        .unwrap();
    }
}

#[test]
fn a_file_shorter_than_its_range_is_an_error() {
    block_on(async {
        let (mut writer, _reader) = pipeline().await;
        writer.queue_chunk(range(&file_of(&noise(1000)), 500, 501));
        assert_eq!(writer.flush().await.unwrap_err().kind(), ErrorKind::UnexpectedEof);
    })
    .unwrap();
}

#[test]
fn stalled_and_abandoned_splices_do_not_disturb_another() {
    let data = noise(4 << 20);
    let file = file_of(&data);
    block_on(async {
        let mut stalled = Vec::new();
        for index in 0..6 {
            let (mut writer, reader) = pipeline().await;
            (0..16).for_each(|_| writer.queue_chunk(range(&file, 1, data.len() - 1)));
            let flush = Task::spawn(async move { writer.flush().await });
            yield_now().await;
            stalled.extend((index % 2 == 0).then_some((flush, reader)));
        }
        let (mut writer, mut reader) = pipeline().await;
        writer.queue(0, &message(), vec![range(&file, 0, data.len())]);
        let (sent, frame) = zip(writer.flush(), reader.frame()).await;
        assert_eq!(sent.unwrap().splice, data.len() as u64);
        assert!(frame.unwrap().unwrap().payload == data);
        for (flush, reader) in stalled {
            drop(reader);
            assert!(flush.await.is_err());
        }
    })
    .unwrap();
}
