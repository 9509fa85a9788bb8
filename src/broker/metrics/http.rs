//! Just enough HTTP/1.1: one GET or HEAD for each connection.

use std::cell::Cell;
use std::cmp::Reverse;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;

use crate::runtime::framed::Source;
use crate::runtime::net::{Listener, Stream};
use crate::runtime::{self, Task};

const MAX_CONNECTIONS: usize = 32;
const MAX_HEAD_BYTES: usize = 16 << 10;
const MAX_HEADERS: usize = 100;
/// For the request and its response together.
const PATIENCE: Duration = Duration::from_secs(10);

pub const OK: &str = "200 OK";

pub struct Response {
    pub status: &'static str,
    pub content_type: &'static str,
    pub body: Bytes,
}

impl Response {
    pub fn text(status: &'static str, line: &str) -> Self {
        Self { status, content_type: "text/plain; charset=utf-8", body: format!("{line}\n").into() }
    }
}

/// In the order in which connections give up their places.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Closed,
    Reading,
    Writing,
    Answering,
}

/// A new connection takes the place of an old one, so that idle ones cannot lock a probe out.
pub async fn serve<F: Future<Output = Response>>(listener: Listener, answer: impl Fn(String) -> F + Clone + 'static) {
    let mut connections: Vec<(Rc<Cell<Stage>>, Task<()>)> = Vec::new();
    loop {
        let stream = listener.accept().await;
        if connections.len() == MAX_CONNECTIONS {
            let place = displaced(connections.iter().map(|(stage, _)| stage.get()));
            drop(place.map(|place| connections.remove(place)));
        }
        let (stage, answer) = (Rc::new(Cell::new(Stage::Reading)), answer.clone());
        let shown = stage.clone();
        let task = Task::spawn(async move {
            // A client that fails here fails only itself.
            _ = runtime::timeout(PATIENCE, exchange(stream, answer, &stage)).await;
            stage.set(Stage::Closed);
        });
        connections.push((shown, task));
        // A request that has already come is read before others can take its place.
        runtime::yield_now().await;
    }
}

/// Given their stages from the oldest on. Of those that wait for an answer it is the newest, or in a crowd none would
/// wait for long enough.
fn displaced(stages: impl Iterator<Item = Stage>) -> Option<usize> {
    let worth = |&(place, stage): &(usize, Stage)| (stage, Reverse(if stage == Stage::Answering { place } else { 0 }));
    stages.enumerate().min_by_key(worth).map(|(place, _)| place)
}

async fn exchange<F>(stream: Stream, answer: impl Fn(String) -> F, stage: &Cell<Stage>) -> io::Result<()>
where
    F: Future<Output = Response>,
{
    let (mut source, mut head) = (Source::new(stream.clone(), MAX_HEAD_BYTES), Vec::new());
    let request = loop {
        let length = head.len() + source.staged_bytes().max(1);
        source.fill(&mut head, length.min(MAX_HEAD_BYTES)).await?;
        if let Some(request) = parse(&head) {
            break request;
        }
    };
    stage.set(Stage::Answering);
    let (Response { status, content_type, body }, wants_body) = match request {
        Ok(Request { path, wants_body }) => (answer(path).await, wants_body),
        Err(refusal) => (refusal, true),
    };
    stage.set(Stage::Writing);
    let length = body.len();
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: {content_type}\r\nContent-Length: {length}\r\nAllow: GET, HEAD\r\n\
         Connection: close\r\n\r\n"
    );
    stream.write_all(head.as_bytes()).await?;
    stream.write_all(if wants_body { &body } else { &[] }).await
}

struct Request {
    path: String,
    wants_body: bool,
}

/// None until there is enough to decide on.
fn parse(head: &[u8]) -> Option<Result<Request, Response>> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    let (status, cause) = match (request.parse(head), request.method, request.path) {
        (Ok(httparse::Status::Complete(_)), Some(method @ ("GET" | "HEAD")), Some(target)) => {
            let path = target.split_once('?').map_or(target, |(path, _)| path).to_owned();
            return Some(Ok(Request { path, wants_body: method == "GET" }));
        }
        (Ok(httparse::Status::Complete(_)), ..) => ("405 Method Not Allowed", "use GET or HEAD".to_owned()),
        (Ok(httparse::Status::Partial), ..) if head.len() < MAX_HEAD_BYTES => return None,
        (Ok(httparse::Status::Partial) | Err(httparse::Error::TooManyHeaders), ..) => (
            "431 Request Header Fields Too Large",
            format!("a request may have {MAX_HEADERS} headers and {MAX_HEAD_BYTES} bytes"),
        ),
        (Err(error), ..) => ("400 Bad Request", format!("this port speaks plain HTTP/1.1: {error}")),
    };
    Some(Err(Response::text(status, &cause)))
}

#[cfg(test)]
mod tests {
    use super::Stage::*;
    use super::*;

    #[test]
    fn the_oldest_idle_connection_gives_way_or_else_the_newest_that_waits() {
        assert_eq!(displaced([Answering, Writing, Reading, Reading].into_iter()), Some(2));
        assert_eq!(displaced([Answering; 3].into_iter()), Some(2));
    }
}
