//! TLS beneath a `Stream`, which its readers and writers do not notice.
//!
//! Encrypted bytes arrive through one buffer for each thread, so between reads a connection holds only the record that
//! is incomplete and what its reader has not yet asked for. A write encrypts no more until the socket has taken the last.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{self, BufRead, ErrorKind, IoSlice, Write};
use std::sync::{Mutex, MutexGuard};
use std::{fmt, mem};

use rustix::io::Errno;
use rustls::Connection;

use super::Workers;
use super::net::Stream;

/// The most that is taken from a socket at once.
const RECEIVED_BYTES: usize = 256 << 10;
/// Read beyond what is asked for, so that records' headers and tags cost no further system call.
const SLACK_BYTES: usize = 4 << 10;
/// The most that is encrypted for one write.
const SEALED_BYTES: usize = 128 << 10;
/// The most that is read from a file at once.
pub(super) const COPIED_BYTES: usize = 256 << 10;
const RECORD_HEADER_BYTES: usize = 5;
/// With the most that encryption may add to one.
const MAX_RECORD_BYTES: usize = (16 << 10) + 2048;
/// Of one side's handshake. rustls limits each message, but not how many there are.
const MAX_HANDSHAKE_BYTES: u64 = 48 << 10;

thread_local!(static RECEIVED: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });

/// The lock only lets a stream move between executors. Its tasks are all on one, so it is never contended.
pub(super) struct Session(Mutex<State>);

struct State {
    tls: Connection,
    /// Decrypted, and not yet asked for.
    opened: VecDeque<u8>,
    has_ended: bool,
}

/// Writes to the socket without waiting.
struct Socket<'a>(&'a Stream);

impl Write for Socket<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        Ok(self.0.try_send(slices)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn write_some(tls: &mut Connection, stream: &Stream) -> Result<usize, Errno> {
    tls.write_tls(&mut Socket(stream)).map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))
}

fn invalid(cause: impl fmt::Display) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("TLS failed: {cause}"))
}

impl Stream {
    /// Makes the handshake, whose arithmetic `workers` do. It has no deadline of its own. A refusal is `InvalidData`.
    pub async fn start_tls(&self, tls: impl Into<Connection>, workers: &Workers) -> io::Result<()> {
        let (mut tls, start) = (Box::new(tls.into()), self.received_bytes());
        loop {
            while tls.wants_write() {
                self.write_with(|stream| write_some(&mut tls, stream)).await?;
            }
            if !tls.is_handshaking() {
                break;
            }
            let record = self.handshake_record(start).await?;
            let process = move || {
                let (mut rest, mut outcome) = (&record[..], Ok(()));
                while outcome.is_ok() && !rest.is_empty() {
                    outcome = feed(&mut tls, &mut rest);
                }
                (tls, outcome)
            };
            let outcome;
            (tls, outcome) = workers.run(process).await?;
            // The alert tells the other side why.
            outcome.inspect_err(|_| _ = write_some(&mut tls, self))?;
        }
        tls.set_buffer_limit(Some(SEALED_BYTES));
        self.set_tls(Session(Mutex::new(State { tls: *tls, opened: VecDeque::new(), has_ended: false })));
        Ok(())
    }

    /// Exactly one, so that whatever follows the handshake stays in the socket. That began at the count `start`.
    async fn handshake_record(&self, start: u64) -> io::Result<Vec<u8>> {
        let header = self.read_array::<RECORD_HEADER_BYTES>().await?;
        let length = RECORD_HEADER_BYTES + usize::from(u16::from_be_bytes([header[3], header[4]]));
        if !(0x14..=0x17).contains(&header[0]) || header[1] != 3 || length > MAX_RECORD_BYTES {
            // The alert `unexpected_message`, by which our own client knows what is wrong.
            _ = self.try_send(&[IoSlice::new(&[0x15, 3, 3, 0, 2, 2, 10])]);
            return Err(invalid("the other side sent plain text: turn TLS on there"));
        } else if self.received_bytes() - start + length as u64 > MAX_HANDSHAKE_BYTES {
            return Err(invalid(format_args!("the handshake has more than {MAX_HANDSHAKE_BYTES} bytes")));
        }
        let mut record = Vec::with_capacity(length);
        record.extend(header);
        while let missing @ 1.. = length - record.len() {
            if self.receive(&mut record, missing).await? == 0 {
                return Err(ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(record)
    }

    pub fn is_encrypted(&self) -> bool {
        self.tls().is_some()
    }

    /// The other side's, in DER, if it showed one. It has been verified.
    pub fn certificate(&self) -> Option<Vec<u8>> {
        Some(self.tls()?.state().tls.peer_certificates()?.first()?.to_vec())
    }

    /// Known only to the two ends of this TLS connection (RFC 9266).
    pub fn channel_binding(&self) -> Option<[u8; 32]> {
        self.tls()?.state().tls.export_keying_material([0; 32], b"EXPORTER-Channel-Binding", None).ok()
    }

    /// What TLS holds besides, while it sends so many bytes.
    pub fn tls_bytes(in_memory: usize, in_files: usize) -> usize {
        SEALED_BYTES.min(in_memory + in_files) + COPIED_BYTES.min(in_files)
    }
}

/// Takes a part off the front of `received`.
fn feed(tls: &mut Connection, received: &mut &[u8]) -> io::Result<()> {
    // It takes nothing after the other side's farewell.
    if tls.read_tls(received).map_err(invalid)? == 0 {
        *received = &[];
    }
    tls.process_new_packets().map(drop).map_err(invalid)
}

impl Session {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("a panic ends the process")
    }

    pub fn opened_bytes(&self) -> usize {
        self.state().opened.len()
    }

    /// With the record that may be incomplete.
    pub fn most_held_bytes(&self) -> usize {
        self.opened_bytes() + MAX_RECORD_BYTES
    }

    /// Whatever the socket holds.
    pub fn is_readable(&self) -> bool {
        let state = self.state();
        state.has_ended || !state.opened.is_empty()
    }

    /// As `Stream::try_receive`.
    pub fn try_receive(&self, stream: &Stream, buffer: &mut Vec<u8>, most: usize) -> io::Result<usize> {
        let (state, start) = (&mut *self.state(), buffer.len());
        if !state.opened.is_empty() {
            let (front, _) = state.opened.as_slices();
            let count = most.min(front.len());
            buffer.extend_from_slice(&front[..count]);
            state.opened.drain(..count);
            if state.opened.is_empty() {
                drop(mem::take(&mut state.opened));
            }
            // Reading on could only add to what is held.
            if count == most || !state.opened.is_empty() {
                return Ok(count);
            }
        }
        if !state.has_ended {
            let outcome = RECEIVED.with_borrow_mut(|received| {
                received.clear();
                received.reserve(RECEIVED_BYTES);
                let wanted = RECEIVED_BYTES.min(start + most - buffer.len() + SLACK_BYTES);
                state.has_ended = stream.try_receive(received, wanted)? == 0;
                state.open(received, buffer, start + most)
            });
            if outcome.as_ref().is_err_and(|error| error.kind() != ErrorKind::WouldBlock) {
                return outcome.map(|()| 0);
            }
        }
        match buffer.len() - start {
            0 if !state.has_ended => Err(ErrorKind::WouldBlock.into()),
            count => Ok(count),
        }
    }

    /// As `Stream::send`.
    pub async fn send(&self, stream: &Stream, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        let taken = self.state().tls.writer().write_vectored(slices)?;
        if taken == 0 {
            return Err(ErrorKind::WriteZero.into());
        }
        while self.state().tls.wants_write() {
            stream.write_with(|stream| write_some(&mut self.state().tls, stream)).await?;
        }
        Ok(taken)
    }
}

impl State {
    /// Decrypts all of `received`, into `buffer` until that has `length` bytes.
    fn open(&mut self, mut received: &[u8], buffer: &mut Vec<u8>, length: usize) -> io::Result<()> {
        while !received.is_empty() {
            feed(&mut self.tls, &mut received)?;
            let mut reader = self.tls.reader();
            while let Ok(record) = reader.fill_buf() {
                let (count, (wanted, rest)) = (record.len(), record.split_at(record.len().min(length - buffer.len())));
                if count == 0 {
                    self.has_ended = true;
                    break;
                }
                buffer.extend_from_slice(wanted);
                self.opened.extend(rest);
                reader.consume(count);
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("TLS")
    }
}
