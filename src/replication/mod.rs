//! The `replication` layer.
