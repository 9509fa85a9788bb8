//! A blocking connection to a broker, with or without TLS, and the client's half of SASL for either protocol.

use std::io::{self, Read, Write};
use std::net::TcpStream;

use anyhow::{Result, ensure};
use millrace_client::{Login, Mechanism, Tls};
use millrace_wire::Endpoint;
use millrace_wire::sasl::{self, Claim, Token};
use rustls::{ClientConnection, Stream};

use super::PATIENCE;

pub struct Socket {
    tcp: TcpStream,
    tls: Option<ClientConnection>,
}

impl Socket {
    /// The handshake is made by the first read or write.
    pub fn dial(endpoint: &Endpoint, tls: Option<&Tls>) -> Result<Self> {
        let socket = Self::plain(TcpStream::connect(endpoint.to_string())?)?;
        let name = endpoint.host.clone().try_into()?;
        Ok(Self { tls: tls.map(|tls| ClientConnection::new(tls.0.clone(), name)).transpose()?, ..socket })
    }

    pub fn plain(tcp: TcpStream) -> Result<Self> {
        tcp.set_nodelay(true)?;
        tcp.set_read_timeout(Some(PATIENCE))?;
        tcp.set_write_timeout(Some(PATIENCE))?;
        Ok(Self { tcp, tls: None })
    }
}

impl Read for Socket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(tls) = &mut self.tls else { return self.tcp.read(buffer) };
        match Stream::new(tls, &mut self.tcp).read(buffer) {
            // A broker hangs up without TLS's farewell.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(0),
            read => read,
        }
    }
}

impl Write for Socket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Some(tls) = &mut self.tls else { return self.tcp.write(bytes) };
        Stream::new(tls, &mut self.tcp).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// `ask` carries each message to the broker, and brings its answer.
pub fn log_in(login: &Login, mut ask: impl FnMut(Token) -> Result<Token>) -> Result<()> {
    let Mechanism::Scram(mechanism) = login.mechanism else {
        return ask(sasl::write_plain(login.user(), login.password())).map(drop);
    };
    let claim = Claim::new(login.user(), sasl::random_nonce());
    let puzzle = claim.puzzle(&ask(claim.token())?)?;
    let salted_password = mechanism.salt_password(&login.password().0, &puzzle.salt, puzzle.iterations);
    let (proof, expected) = puzzle.solve(mechanism, &salted_password);
    ensure!(ask(proof)? == expected, "the broker's signature is wrong");
    Ok(())
}
