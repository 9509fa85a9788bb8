//! The `quorum` layer.
