//! Text, figures and documents as markup.

use std::fmt::{self, Write};

use crate::report::{Block, Document, figure};

/// Shows as the same words in an element or a quoted attribute, of HTML or of XML.
pub struct Text<'a>(pub &'a str);

impl fmt::Display for Text<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|character| match character {
            '&' | '<' | '>' | '"' | '\'' => write!(f, "&#{};", u32::from(character)),
            // XML has no way to write these, and the overrides would turn the text around them backwards.
            '\0'..' ' | '\u{fffe}' | '\u{ffff}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => {
                f.write_char(' ')
            }
            _ => f.write_char(character),
        })
    }
}

/// The markup of each item, end to end.
pub fn each<T>(items: impl IntoIterator<Item = T>, markup: impl FnMut(T) -> String) -> String {
    items.into_iter().map(markup).collect()
}

/// The class that gives the colour of a chart's line, counted from 0. Dashes tell them apart once colours run out.
pub fn series(index: usize) -> String {
    format!("s{}{}", index % 6, if index / 6 % 2 == 1 { " dashed" } else { "" })
}

pub fn key(index: usize, name: &str) -> String {
    format!(r#"<span class="key {}">{}</span>"#, series(index), Text(name))
}

pub fn time(ms: f64) -> String {
    if ms < 1000.0 { format!("{} ms", figure(ms)) } else { format!("{} s", figure(ms / 1000.0)) }
}

pub fn document(fill: impl FnOnce(&mut Document)) -> String {
    let mut document = Document::default();
    fill(&mut document);
    blocks(&document)
}

pub fn blocks(document: &Document) -> String {
    each(document.blocks(), |block| match block {
        Block::Heading(text) => format!("<h4>{}</h4>", Text(text)),
        Block::Facts(facts) => {
            format!("<dl>{}</dl>", each(facts, |(label, text)| format!("<dt>{label}</dt><dd>{}</dd>", Text(text))))
        }
        Block::Table(rows) => {
            let rows = each(rows.iter().enumerate(), |(index, cells)| {
                let tag = if index == 0 { "th" } else { "td" };
                format!("<tr>{}</tr>", each(cells, |cell| format!("<{tag}>{}</{tag}>", Text(cell))))
            });
            format!(r#"<div class="scroll"><table>{rows}</table></div>"#)
        }
    })
}
