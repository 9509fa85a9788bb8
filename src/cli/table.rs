//! Columns of text for people. Scripts have `--format json`.

use std::fmt::Display;
use std::io::{self, Write};

use millrace_client::BrokerId;

use super::client::Output;

pub fn write_table<const N: usize>(
    output: &mut Output,
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<()> {
    let rows = rows.into_iter().map(|row| row.map(|cell| printable(&cell)));
    let rows: Vec<_> = [headings.map(String::from)].into_iter().chain(rows).collect();
    let widest = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(|column| widest(column).min(60));
    rows.iter().try_for_each(|row| {
        let cells: Vec<_> = row.iter().zip(widths).map(|(cell, width)| format!("{cell:<width$}")).collect();
        writeln!(output, "{}", cells.join("  ").trim_end())
    })
}

/// Text from the cluster must not be able to drive a terminal.
pub fn printable(text: &str) -> String {
    text.chars().map(|it| if it.is_control() { it.escape_default().to_string() } else { it.to_string() }).collect()
}

pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

pub fn ids(brokers: &[BrokerId]) -> String {
    or_dash((!brokers.is_empty()).then(|| brokers.iter().map(BrokerId::to_string).collect::<Vec<_>>().join(",")))
}

pub fn id_or_none(broker: BrokerId) -> String {
    if broker == BrokerId::NONE { "none".into() } else { broker.to_string() }
}

/// The first few, and how many there are besides.
pub fn some_of(items: &[impl Display], shown: usize, separator: &str) -> String {
    let rest = (items.len() > shown).then(|| format!("and {} more", items.len() - shown));
    items.iter().take(shown).map(ToString::to_string).chain(rest).collect::<Vec<_>>().join(separator)
}
