//! One line for each event, whatever text it holds.

use std::fmt::{self, Write};

use serde_json::Value;
use tracing::field::Field;
use tracing::{Event, Level};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};

/// Clients choose names of up to 32 KiB.
const MAX_MESSAGE_BYTES: usize = 8 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

impl Format {
    pub(super) fn event(self, event: &Event<'_>) -> String {
        let mut message = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            _ = match field.name() {
                "message" => write!(message, "{value:?}"),
                name => write!(message, " {name}={value:?}"),
            };
        });
        self.line(*event.metadata().level(), &message)
    }

    pub(super) fn line(self, level: Level, message: &str) -> String {
        let (shown, cut) = message.split_at(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        let mut message = escape(shown);
        if !cut.is_empty() {
            _ = write!(message, "... and {} more bytes", cut.len());
        }
        let mut time = String::new();
        _ = SystemTime.format_time(&mut Writer::new(&mut time));
        match self {
            Self::Text => format!("{time} {level:>5} {message}\n"),
            Self::Json => {
                let (thread, message) = (Value::from(std::thread::current().name()), Value::from(message));
                format!("{{\"time\":\"{time}\",\"level\":\"{level}\",\"thread\":{thread},\"message\":{message}}}\n")
            }
        }
    }
}

fn escape(text: &str) -> String {
    // A failover's commands wait for its thousands of lines, which are all of this kind.
    if text.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
        return text.to_owned();
    }
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        // Some readers end a line at the last two.
        if character.is_control() || matches!(character, '\u{2028}' | '\u{2029}') {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_text_can_begin_a_line_or_a_field_of_its_own() {
        let (text, shown) =
            ("a\r\n\u{1b}[2J\u{85}\u{2028}é\",\"level\":\"", r#"a\r\n\u{1b}[2J\u{85}\u{2028}é","level":""#);
        assert!(Format::Text.line(Level::WARN, text).ends_with(&format!("Z  WARN {shown}\n")));
        let json: Value = serde_json::from_str(&Format::Json.line(Level::WARN, text)).unwrap();
        assert_eq!((json["level"].as_str(), json["message"].as_str()), (Some("WARN"), Some(shown)));
    }

    #[test]
    fn a_long_message_is_cut_between_characters() {
        let line = Format::Text.line(Level::INFO, &"€".repeat(3000));
        assert!(line.ends_with("€... and 810 more bytes\n"), "{line}");
    }
}
