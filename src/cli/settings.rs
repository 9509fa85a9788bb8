//! `settings` and `alter`, which `topic`, `broker` and `cluster` each have.

use anyhow::Result;
use millrace_client::{Admin, Owner};
use millrace_wire::admin::{EditOperation, SettingEdit};
use millrace_wire::settings::SettingInForce;
use serde_json::{Value, json};

use super::client::{Format, Output, parse_pair, write_json};
use super::table::{or_dash, write_table};

#[derive(clap::Args)]
#[group(id = "edits", required = true, multiple = true)]
pub struct Edits {
    /// Give a setting a value
    #[arg(short, long = "config", value_name = "KEY=VALUE", value_parser = parse_pair)]
    config: Vec<(String, String)>,

    /// Go back to the value that a setting overrode
    #[arg(long, value_name = "KEY")]
    unset: Vec<String>,
}

impl Edits {
    pub async fn apply(self, admin: &Admin, owner: Owner<'_>) -> Result<()> {
        let set = self.config.into_iter().map(|(name, value)| edit(name, Some(value)));
        let edits = set.chain(self.unset.into_iter().map(|name| edit(name, None))).collect();
        Ok(admin.alter_settings(owner, edits).await?)
    }
}

/// No value unsets it.
pub fn edit(name: impl Into<String>, value: Option<String>) -> SettingEdit {
    let operation = if value.is_some() { EditOperation::SET } else { EditOperation::DELETE };
    SettingEdit { name: name.into(), operation, value: value.unwrap_or_default() }
}

pub async fn show(admin: &Admin, owner: Owner<'_>, format: Format, output: &mut Output) -> Result<()> {
    let settings = admin.settings(owner).await?.into_iter();
    match format {
        Format::Text => {
            let row = |SettingInForce { name, value, source, .. }| [name, source, or_dash(value)];
            write_table(output, ["setting", "source", "value"], settings.map(row))?;
        }
        Format::Json => {
            let entry = |SettingInForce { name, value, source, read_only }| {
                (name, json!({ "value": value, "source": source, "read_only": read_only }))
            };
            write_json(output, &Value::Object(settings.map(entry).collect()))?;
        }
    }
    Ok(())
}
