//! One broker: its start-up, its control plane, its shards, and the operations that every protocol shares.

pub mod access;
pub mod apply;
pub mod caller;
mod calls;
pub mod control;
pub mod coordinators;
pub mod data_dir;
pub mod link;
pub mod metadata;
pub mod metrics;
pub mod ops;
pub mod peers;
pub mod recovery;
pub mod security;
pub mod shard;
mod startup;

pub use startup::run;
