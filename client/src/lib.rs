//! An async client for Millrace.
