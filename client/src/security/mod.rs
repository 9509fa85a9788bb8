//! How a client secures its connections: TLS, a SASL login, both or neither.

mod login;
mod tls;

pub use login::Login;
pub(crate) use login::{Attempt, Outcome};
pub use tls::Tls;

use millrace_wire::sasl::{Mechanism, SecurityProtocol};

use crate::Error;

/// It must match the listener. The default is plain text with no login.
#[derive(Clone, Debug, Default)]
pub struct Security {
    pub tls: Option<Tls>,
    pub login: Option<Login>,
}

impl Security {
    pub fn protocol(&self) -> SecurityProtocol {
        SecurityProtocol { tls: self.tls.is_some(), sasl: self.login.is_some() }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        match self {
            Self { tls: None, login: Some(login) } if login.mechanism == Mechanism::Plain => {
                Err(Error::Invalid("PLAIN would show the password to the network: use TLS, or SCRAM".into()))
            }
            _ => Ok(()),
        }
    }
}
