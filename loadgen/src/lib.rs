//! Millrace's load generator, fault injector and audit, and the launcher of local clusters.

pub mod cluster;
mod interrupt;

pub use interrupt::Interrupt;

fn split_setting(text: &str) -> anyhow::Result<(&str, &str)> {
    match text.split_once('=') {
        Some((key, value)) if !key.trim().is_empty() => Ok((key.trim(), value.trim())),
        _ => anyhow::bail!("the setting {text:?} is not key=value"),
    }
}
