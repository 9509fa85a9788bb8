//! Headings and tables that print for a terminal or as Markdown.

use std::fmt::Write;

#[derive(Default)]
pub struct Document {
    blocks: Vec<Block>,
}

pub(crate) enum Block {
    Heading(String),
    Facts(Vec<(&'static str, String)>),
    /// The first row is the header. Every column but the first holds figures.
    Table(Vec<Vec<String>>),
}

impl Document {
    pub(crate) fn blocks(&self) -> &[Block] {
        &self.blocks
    }

    pub(crate) fn heading(&mut self, text: String) {
        self.blocks.push(Block::Heading(text));
    }

    pub(crate) fn fact(&mut self, label: &'static str, text: impl Into<String>) {
        match self.blocks.last_mut() {
            Some(Block::Facts(facts)) => facts.push((label, text.into())),
            _ => self.blocks.push(Block::Facts(vec![(label, text.into())])),
        }
    }

    pub(super) fn table(&mut self, header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) {
        let header = header.iter().map(|title| title.to_string()).collect();
        self.blocks.push(Block::Table([header].into_iter().chain(rows).collect()));
    }

    pub fn text(&self) -> String {
        self.render(|block, out| match block {
            Block::Heading(text) => writeln!(out, "{}", plain(text, "\n")),
            Block::Facts(facts) => {
                facts.iter().try_for_each(|(label, text)| writeln!(out, "  {label:<12} {}", plain(text, "\n    ")))
            }
            Block::Table(rows) => {
                let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
                for row in rows {
                    write!(out, "  {:<1$}", row[0], width(0))?;
                    (1..row.len()).try_for_each(|at| write!(out, "  {:>1$}", row[at], width(at).max(7)))?;
                    writeln!(out)?;
                }
                Ok(())
            }
        })
    }

    pub fn markdown(&self) -> String {
        self.render(|block, out| match block {
            Block::Heading(text) => writeln!(out, "### {}", escaped(text)),
            Block::Facts(facts) => {
                facts.iter().try_for_each(|(label, text)| writeln!(out, "- **{label}:** {}", escaped(text)))
            }
            Block::Table(rows) => rows.iter().enumerate().try_for_each(|(index, row)| {
                writeln!(out, "| {} |", row.iter().map(|cell| escaped(cell)).collect::<Vec<_>>().join(" | "))?;
                if index == 0 { writeln!(out, "|---|{}", "--:|".repeat(row.len() - 1)) } else { Ok(()) }
            }),
        })
    }

    fn render(&self, write: impl Fn(&Block, &mut String) -> std::fmt::Result) -> String {
        let mut out = String::new();
        for block in &self.blocks {
            if !out.is_empty() {
                out.push('\n');
            }
            write(block, &mut out).expect("writing to a String cannot fail");
        }
        out
    }
}

/// Without the control characters that could drive a terminal.
fn plain(text: &str, line_break: &str) -> String {
    text.lines().map(|line| line.replace(char::is_control, " ")).collect::<Vec<_>>().join(line_break)
}

fn escaped(text: &str) -> String {
    let mut out = String::new();
    for character in plain(text, " ").chars() {
        if "\\`*_[]<>|&~#$".contains(character) {
            out.push('\\');
        }
        out.push(character);
    }
    out
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_and_the_users_words_stay_text() {
        let mut document = Document::default();
        document.heading("<b>a|b</b>\u{1b}".to_owned());
        document.fact("Name", "[x](y)");
        document.table(&["ms", "p99"], [vec!["end to end".to_owned(), "1.5".to_owned()]]);
        assert_eq!(
            document.text(),
            "<b>a|b</b> \n\n  Name         [x](y)\n\n  ms              p99\n  end to end      1.5\n"
        );
        assert_eq!(
            document.markdown(),
            "### \\<b\\>a\\|b\\</b\\> \n\n- **Name:** \\[x\\](y)\n\n| ms | p99 |\n|---|--:|\n| end to end | 1.5 |\n"
        );
    }
}
