//! The security settings in a properties file for Kafka's Java client or librdkafka. The rest are passed over.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use millrace_wire::properties::{self, Property};
use millrace_wire::sasl::SecurityProtocol;
use millrace_wire::secret::Secret;

use super::SecurityFlags;

pub(super) fn read(path: &Path) -> Result<(SecurityProtocol, SecurityFlags)> {
    let file = path.display();
    let properties = properties::parse(&crate::read_bytes(path)?).map_err(|error| anyhow!("{file}, {error}"))?;
    let (mut protocol, mut flags) = Default::default();
    for Property { name, value, line } in properties.into_iter().filter(|it| !it.value.is_empty()) {
        take(&name, value, &mut protocol, &mut flags).with_context(|| format!("{file}, line {line}: {name}"))?;
    }
    Ok((protocol, flags))
}

fn take(name: &str, value: String, protocol: &mut SecurityProtocol, flags: &mut SecurityFlags) -> Result<()> {
    match name {
        "security.protocol" => *protocol = value.parse().map_err(anyhow::Error::msg::<&str>)?,
        "ssl.truststore.location" | "ssl.ca.location" => flags.tls_ca = Some(value.into()),
        "ssl.keystore.location" | "ssl.certificate.location" => flags.tls_cert = Some(value.into()),
        "ssl.key.location" => flags.tls_key = Some(value.into()),
        "sasl.mechanism" | "sasl.mechanisms" => {
            flags.sasl_mechanism = Some(value.parse().map_err(anyhow::Error::msg::<&str>)?);
        }
        "sasl.username" => flags.sasl_user = Some(value),
        "sasl.password" => flags.sasl_password = Some(Secret(value)),
        "sasl.jaas.config" => {
            let words = jaas_words(&value).context("a quote is not closed")?;
            let option = |name: &str| {
                words.windows(2).skip(2).step_by(2).find(|pair| pair[0] == name).map(|pair| pair[1].clone())
            };
            flags.sasl_user = Some(option("username").context("it has no username")?);
            flags.sasl_password = Some(Secret(option("password").context("it has no password")?));
        }
        "ssl.truststore.certificates"
        | "ssl.keystore.certificate.chain"
        | "ssl.keystore.key"
        | "ssl.ca.pem"
        | "ssl.certificate.pem"
        | "ssl.key.pem" => bail!("put it in a PEM file, and give that file's location"),
        _ => {}
    }
    Ok(())
}

/// The module, its flag, and then the options' names and values in turn.
fn jaas_words(text: &str) -> Option<Vec<String>> {
    let is_gap = |character: char| character.is_whitespace() || character == '=' || character == ';';
    let (mut words, mut rest) = (Vec::new(), text.chars());
    while let Some(first) = rest.find(|&character| !is_gap(character)) {
        let mut word = String::new();
        if first == '"' || first == '\'' {
            while let Some(character) = Some(rest.next()?).filter(|&character| character != first) {
                word.push(if character == '\\' { rest.next()? } else { character });
            }
        } else {
            word.extend([first].into_iter().chain(rest.by_ref().take_while(|&character| !is_gap(character))));
        }
        words.push(word);
    }
    Some(words)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn login(text: &str) -> Result<(String, String)> {
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, format!("\u{feff}security.protocol=sasl_plaintext\r\nacks=all\r\n{text}"))?;
        let login = SecurityFlags::from_file(file.path()).resolve()?.login.context("there is no login")?;
        Ok((login.user().to_owned(), login.password().0.clone()))
    }

    #[test]
    fn a_login_is_read_in_javas_form_and_in_librdkafkas() {
        let java =
            "sasl.jaas.config=a.Module required \\\r\n  password = \"username=\\\\\"; x\" \\\r\n  username=password;";
        assert_eq!(login(java).unwrap(), ("password".into(), "username=\"; x".into()));
        assert_eq!(login("sasl.username=ann\nsasl.password=a=b").unwrap(), ("ann".into(), "a=b".into()));
    }

    #[test]
    fn a_fault_names_its_line_and_repeats_no_password() {
        for text in ["sasl.jaas.config=M required password=\"hunter2", "sasl.jaas.config=M required password=hunter2;"]
        {
            let error = format!("{:#}", login(text).unwrap_err());
            assert!(error.contains("line 3: sasl.jaas.config") && !error.contains("hunter2"), "{error}");
        }
    }
}
