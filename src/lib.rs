//! The Millrace broker. Imports point down this list, never up: `cli`, `api`, `broker`, `txn`, `group`,
//! `coordination`, `controller`, `replication`, `quorum`, `log`, `runtime`, `config`.

pub mod api;
pub mod broker;
pub mod cli;
pub mod config;
pub mod controller;
pub mod coordination;
pub mod group;
pub mod log;
pub mod quorum;
pub mod replication;
pub mod runtime;
pub mod txn;
