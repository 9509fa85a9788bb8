//! Aligned memory for writes. It is reused, because faulting in fresh pages costs more than the copy does.

use std::cell::RefCell;
use std::rc::Rc;

use super::BLOCK_BYTES;

const PIECE_BYTES: usize = 128 << 10;
const POOLED_PIECES: usize = 512;

thread_local! {
    static POOL: RefCell<Vec<Aligned>> = const { RefCell::new(Vec::new()) };
}

/// A vector whose contents begin on a block boundary.
pub(super) struct Aligned {
    pub memory: Vec<u8>,
    pub start: usize,
}

impl Aligned {
    /// It must not grow past `bytes`, which would move it.
    pub fn with_capacity(bytes: usize) -> Self {
        let mut memory = Vec::<u8>::with_capacity(bytes + BLOCK_BYTES as usize);
        let start = memory.as_ptr().addr().wrapping_neg() % BLOCK_BYTES as usize;
        memory.resize(start, 0);
        Self { memory, start }
    }
}

/// The bytes of one write. Clones share them, so it must be complete before it is cloned.
#[derive(Clone, Default)]
pub struct Buffer {
    pieces: Rc<Pieces>,
    length: usize,
}

#[derive(Default)]
struct Pieces(Vec<Aligned>);

impl Buffer {
    pub fn length(&self) -> usize {
        self.length
    }

    pub fn extend(&mut self, mut bytes: &[u8]) {
        let Pieces(pieces) = Rc::get_mut(&mut self.pieces).expect("a buffer that is shared is complete");
        while !bytes.is_empty() {
            let used = self.length % PIECE_BYTES;
            if used == 0 {
                pieces.push(POOL.with_borrow_mut(Vec::pop).unwrap_or_else(|| Aligned::with_capacity(PIECE_BYTES)));
            }
            let (fitting, rest) = bytes.split_at(bytes.len().min(PIECE_BYTES - used));
            pieces[self.length / PIECE_BYTES].memory.extend_from_slice(fitting);
            self.length += fitting.len();
            bytes = rest;
        }
    }

    /// Adds zeros up to the next block boundary.
    pub fn pad(&mut self) {
        static ZEROS: [u8; BLOCK_BYTES as usize] = [0; _];
        self.extend(&ZEROS[..self.length.wrapping_neg() % ZEROS.len()]);
    }

    pub fn slices(&self) -> impl Iterator<Item = &[u8]> {
        self.pieces.0.iter().map(|piece| &piece.memory[piece.start..])
    }
}

impl From<&[u8]> for Buffer {
    fn from(bytes: &[u8]) -> Self {
        let mut buffer = Self::default();
        buffer.extend(bytes);
        buffer
    }
}

impl Drop for Pieces {
    fn drop(&mut self) {
        // The pool is gone when the thread is ending.
        let _ = POOL.try_with(|pool| {
            let mut pool = pool.borrow_mut();
            for mut piece in self.0.drain(..).take(POOLED_PIECES - pool.len()) {
                piece.memory.truncate(piece.start);
                pool.push(piece);
            }
        });
    }
}
