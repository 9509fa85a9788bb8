//! A user and a password, and the client's side of the SASL exchange.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use millrace_wire::login::{AuthenticateRequest, AuthenticateResponse};
use millrace_wire::sasl::{self, Claim, Mechanism, Puzzle, Token};
use millrace_wire::secret::{Secret, same_secret};
use millrace_wire::{ErrorCode, scram};

use crate::{Error, lock};

#[derive(Clone, Debug)]
pub struct Login {
    /// SCRAM-SHA-256 unless it is changed. PLAIN needs TLS.
    pub mechanism: Mechanism,
    user: String,
    password: Secret,
    /// Shared by clones, so that only the first connection waits for the hashing.
    salted: Arc<Mutex<Option<Salted>>>,
}

#[derive(Debug)]
struct Salted {
    recipe: (scram::Mechanism, Vec<u8>, u32),
    password: Secret<Vec<u8>>,
}

impl Login {
    pub fn new(user: impl Into<String>, password: impl Into<String>) -> Self {
        let mechanism = Mechanism::Scram(scram::Mechanism::Sha256);
        Self { mechanism, user: user.into(), password: Secret(password.into()), salted: Arc::default() }
    }

    pub fn with(self, mechanism: Mechanism) -> Self {
        Self { mechanism, ..self }
    }

    pub fn user(&self) -> &str {
        &self.user
    }

    pub fn password(&self) -> &Secret {
        &self.password
    }

    async fn salt_password(&self, mechanism: scram::Mechanism, puzzle: &Puzzle) -> Result<Vec<u8>, Error> {
        let (login, recipe) = (self.clone(), (mechanism, puzzle.salt.clone(), puzzle.iterations));
        let hash = move || {
            let mut salted = lock(&login.salted);
            salted.take_if(|salted| salted.recipe != recipe);
            let make =
                || Salted { password: Secret(mechanism.salt_password(&login.password.0, &recipe.1, recipe.2)), recipe };
            salted.get_or_insert_with(make).password.0.clone()
        };
        tokio::task::spawn_blocking(hash).await.map_err(|_| Error::Connection("the runtime has shut down".into()))
    }
}

/// An exchange that waits for the broker's answer.
pub(crate) enum Attempt {
    Claimed(scram::Mechanism, Claim),
    /// With the answer that shows the broker to have the user's credential.
    Proved(Token),
}

pub(crate) enum Outcome {
    Ask(Attempt, AuthenticateRequest),
    /// With how long the login lasts, unless that is for ever.
    Done(Option<Duration>),
}

impl Attempt {
    pub fn begin(login: &Login) -> Outcome {
        let (token, attempt) = match login.mechanism {
            Mechanism::Plain => (sasl::write_plain(&login.user, &login.password), Self::Proved(Token::default())),
            Mechanism::Scram(mechanism) => {
                let claim = Claim::new(&login.user, sasl::random_nonce());
                (claim.token(), Self::Claimed(mechanism, claim))
            }
        };
        Outcome::Ask(attempt, AuthenticateRequest { mechanism: Some(login.mechanism.to_string()), token })
    }

    pub async fn take(self, login: &Login, response: AuthenticateResponse) -> Result<Outcome, Error> {
        let distrust =
            |cause| ErrorCode::SASL_AUTHENTICATION_FAILED.because(format!("the broker is not trusted: {cause}"));
        match self {
            Self::Claimed(mechanism, claim) => {
                let puzzle = claim.puzzle(&response.token).map_err(|error| distrust(error.to_string()))?;
                let (token, expected) = puzzle.solve(mechanism, &login.salt_password(mechanism, &puzzle).await?);
                Ok(Outcome::Ask(Self::Proved(expected), AuthenticateRequest { mechanism: None, token }))
            }
            Self::Proved(expected) if response.done && same_secret(&expected.0, &response.token.0) => {
                Ok(Outcome::Done(Some(response.session_lifetime_ms).filter(|&ms| ms > 0).map(Duration::from_millis)))
            }
            Self::Proved(_) => Err(distrust("it does not have this user's credential".into()).into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use millrace_wire::scram::Credential;

    use super::*;

    #[tokio::test]
    async fn a_broker_that_accepts_a_proof_it_cannot_check_is_not_trusted() {
        let login = Login::new("ann", "pencil");
        let Outcome::Ask(attempt, first) = Attempt::begin(&login) else { panic!("nothing is asked") };
        let invented = Credential::decoy(scram::Mechanism::Sha256, b"", "ann", 4096);
        let (_, token) = Claim::read(&first.token).unwrap().challenge(invented, "nonce");
        let second = attempt.take(&login, AuthenticateResponse { token, ..Default::default() }).await;
        let Ok(Outcome::Ask(attempt, _)) = second else { panic!("no proof is sent") };
        let welcome = attempt.take(&login, AuthenticateResponse { done: true, ..Default::default() }).await;
        assert_eq!(welcome.err().and_then(|error| error.code()), Some(ErrorCode::SASL_AUTHENTICATION_FAILED));
        assert!(!format!("{login:?} {first:?}").contains("pencil"));
    }
}
