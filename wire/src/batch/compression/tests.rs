use std::io::Write;

use lz4_flex::frame::{BlockMode, BlockSize, FrameEncoder, FrameInfo};

use super::*;

const CODECS: [Compression; 4] = [Compression::Gzip, Compression::Snappy, Compression::Lz4, Compression::Zstd];

/// Runs that compress, between bytes that do not.
fn text(random: &mut fastrand::Rng, bytes: usize) -> Vec<u8> {
    let mut text = Vec::new();
    while text.len() < bytes {
        let (length, repeated) = (random.usize(1..200), random.bool().then(|| random.u8(..)));
        text.extend((0..length).map(|_| repeated.unwrap_or_else(|| random.u8(..))));
    }
    text.truncate(bytes);
    text
}

fn inflate(codec: Compression, stored: &[u8]) -> Option<Vec<u8>> {
    codec.inflate(stored).ok().flatten()
}

fn lz4_frame(info: FrameInfo, plain: &[u8]) -> Vec<u8> {
    let mut encoder = FrameEncoder::with_frame_info(info, Vec::new());
    encoder.write_all(plain).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn each_codec_gives_back_what_it_was_given() {
    let mut random = fastrand::Rng::with_seed(1);
    for bytes in [1, 15, 16, 1000, 32 << 10, (64 << 10) + 1, 200_000] {
        let plain = text(&mut random, bytes);
        for codec in CODECS {
            assert!(inflate(codec, &codec.deflate(&[], &plain)).as_ref() == Some(&plain), "{bytes} bytes of {codec}");
        }
    }
}

#[test]
fn snappy_may_be_raw_and_gzip_may_have_several_members() {
    let plain = text(&mut fastrand::Rng::with_seed(2), 100_000);
    for plain in [plain, vec![0; 100_000]] {
        let raw = snap::raw::Encoder::new().compress_vec(&plain).unwrap();
        assert!(inflate(Compression::Snappy, &raw) == Some(plain));
    }
    let members = Compression::Gzip.deflate(&Compression::Gzip.deflate(&[], b"one"), b"two");
    assert_eq!(inflate(Compression::Gzip, &members).unwrap(), b"onetwo");
}

#[test]
fn lz4_takes_every_option_but_linked_blocks() {
    let mut random = fastrand::Rng::with_seed(3);
    for bytes in (1..40).chain([70_000, 300_000]) {
        let plain = text(&mut random, bytes);
        let size = random.choice([BlockSize::Max64KB, BlockSize::Max256KB, BlockSize::Max1MB, BlockSize::Max4MB]);
        let info = FrameInfo::new()
            .block_size(size.unwrap())
            .block_checksums(random.bool())
            .content_checksum(true)
            .content_size(random.bool().then_some(bytes as u64));
        let mut frame = lz4_frame(info.clone(), &plain);
        assert!(inflate(Compression::Lz4, &frame).as_ref() == Some(&plain), "{info:?}");
        *frame.last_mut().unwrap() ^= 1;
        assert_eq!(inflate(Compression::Lz4, &frame), None);
        assert_eq!(inflate(Compression::Lz4, &lz4_frame(info.block_mode(BlockMode::Linked), &plain)), None);
    }
}

#[test]
fn a_stream_that_is_cut_short_or_followed_by_anything_is_refused() {
    let plain = text(&mut fastrand::Rng::with_seed(4), 600);
    for codec in CODECS {
        let stored = codec.deflate(&[], &plain);
        for length in 0..stored.len() {
            assert_eq!(inflate(codec, &stored[..length]).unwrap_or_default(), [], "{length} bytes of {codec}");
        }
        assert_eq!(inflate(codec, &[&stored[..], b"x"].concat()), None, "{codec}");
    }
}

#[test]
fn damaged_streams_never_panic() {
    let mut random = fastrand::Rng::with_seed(5);
    let plain = text(&mut random, 2000);
    let raw = (Compression::Snappy, snap::raw::Encoder::new().compress_vec(&plain).unwrap());
    for (codec, stored) in CODECS.map(|codec| (codec, codec.deflate(&[], &plain))).into_iter().chain([raw]) {
        let mut refused = 0;
        for _ in 0..1000 {
            let mut damaged = stored.clone();
            for _ in 0..random.usize(1..4) {
                let reach = if random.bool() { 32 } else { damaged.len() };
                damaged[random.usize(..reach)] = random.u8(..);
            }
            match inflate(codec, &damaged) {
                Some(records) => assert!(records.len() <= 255 * damaged.len()),
                None => refused += 1,
            }
        }
        assert!(refused > 300, "{codec} refused {refused}");
    }
}

#[test]
fn each_codec_inflates_to_the_limit_and_no_further() {
    const PIECE_BYTES: usize = 1 << 20;
    for codec in CODECS {
        // What comes before and after a stream's blocks. Repeating them is quicker than compressing so much.
        let (before, after) = match codec {
            Compression::Snappy => (16, 0),
            Compression::Lz4 => (7, 4),
            _ => (0, 0),
        };
        let [piece, byte] = [PIECE_BYTES, 1].map(|bytes| codec.deflate(&[], &vec![0; bytes]));
        let blocks = piece[before..piece.len() - after].repeat(MAX_INFLATED_BYTES / PIECE_BYTES);
        let full = [&piece[..before], &blocks, &piece[piece.len() - after..]].concat();
        assert_eq!(inflate(codec, &full).map(|records| records.len()), Some(MAX_INFLATED_BYTES), "{codec}");
        let over = [&piece[..before], &blocks, &byte[before..]].concat();
        assert!(codec.inflate(&over) == Err(BatchError::BadCompression(codec)), "{codec}");
    }
}
