//! The storage engine.

mod epochs;
mod producers;

pub use epochs::Epochs;
pub use producers::{ProducedBatch, ProducerEntry, Producers};
