//! The Millrace broker. Imports point down this list, never up: `cli`, `api`, `broker`, `group`, `controller`,
//! `replication`, `quorum`, `log`, `runtime`, `config`.

pub mod api;
pub mod broker;
pub mod cli;
pub mod config;
pub mod controller;
pub mod group;
pub mod log;
pub mod quorum;
pub mod replication;
pub mod runtime;
