//! flatc's output for `schemas/`. Run `schemas/generate` after changing a schema.
#![allow(unsafe_code, warnings, clippy::all, clippy::undocumented_unsafe_blocks)]

pub(crate) mod access_generated;
pub(crate) mod admin_generated;
pub(crate) mod client_generated;
pub(crate) mod common_generated;
pub(crate) mod controller_generated;
pub(crate) mod group_generated;
pub(crate) mod login_generated;
pub(crate) mod peer_generated;
pub(crate) mod quorum_generated;
pub(crate) mod settings_generated;
pub(crate) mod txn_generated;
