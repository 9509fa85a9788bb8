//! Prometheus's text format.

use std::fmt::{Display, Write};

use bytes::Bytes;

use crate::runtime::Histogram;

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

pub type Labels<'a> = &'a [(&'static str, &'a str)];

/// Each value belongs to the metric that was last begun.
#[derive(Default)]
pub struct Page {
    text: String,
    name: &'static str,
}

impl Page {
    pub fn counter(&mut self, name: &'static str, help: &str) -> &mut Self {
        self.begin(name, "counter", help)
    }

    pub fn gauge(&mut self, name: &'static str, help: &str) -> &mut Self {
        self.begin(name, "gauge", help)
    }

    pub fn histogram(&mut self, name: &'static str, help: &str) -> &mut Self {
        self.begin(name, "histogram", help)
    }

    pub fn value(&mut self, value: impl Display) {
        self.labelled(&[], value);
    }

    pub fn flag(&mut self, holds: bool) {
        self.value(u8::from(holds));
    }

    /// What is not known is left out, since 0 would be a claim.
    pub fn if_known(&mut self, value: Option<impl Display>) {
        value.into_iter().for_each(|value| self.value(value));
    }

    /// One value for each value of `label`.
    pub fn by<N: AsRef<str>, V: Display>(&mut self, label: &'static str, values: impl IntoIterator<Item = (N, V)>) {
        values.into_iter().for_each(|(name, value)| self.labelled(&[(label, name.as_ref())], value));
    }

    pub fn labelled(&mut self, labels: Labels, value: impl Display) {
        self.line("", labels, value);
    }

    pub fn durations(&mut self, labels: Labels, durations: &Histogram) {
        let finite = durations.cumulative().map(|(bound, count)| (bound.as_secs_f64().to_string(), count));
        for (bound, count) in finite.chain([("+Inf".to_owned(), durations.count())]) {
            self.line("_bucket", &[labels, &[("le", bound.as_str())]].concat(), count);
        }
        self.line("_sum", labels, durations.total.as_secs_f64());
        self.line("_count", labels, durations.count());
    }

    pub fn finish(self) -> Bytes {
        self.text.into()
    }

    fn begin(&mut self, name: &'static str, kind: &str, help: &str) -> &mut Self {
        self.name = name;
        _ = writeln!(self.text, "# HELP {name} {help}\n# TYPE {name} {kind}");
        self
    }

    fn line(&mut self, suffix: &str, labels: Labels, value: impl Display) {
        self.text.extend([self.name, suffix]);
        for (place, (label, text)) in labels.iter().enumerate() {
            let text = text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
            _ = write!(self.text, "{}{label}=\"{text}\"", if place == 0 { '{' } else { ',' });
        }
        _ = writeln!(self.text, "{} {value}", if labels.is_empty() { "" } else { "}" });
    }
}
