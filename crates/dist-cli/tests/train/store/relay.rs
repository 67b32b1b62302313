//! An HTTP server on loopback whose every answer the test chooses: the real store's, or another.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use rustix::net::sockopt::set_socket_linger;

use crate::DEADLINE;

pub(super) struct Request {
    /// The request's line and its headers, without the empty line after them.
    pub(super) head: String,
    body: Vec<u8>,
}

impl Request {
    fn read(stream: &TcpStream) -> io::Result<Self> {
        let mut reader = BufReader::new(stream);
        let lines = reader.by_ref().lines().map_while(Result::ok);
        let lines = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
        let length =
            lines.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        let mut body = vec![0; length.unwrap_or(0)];
        reader.read_exact(&mut body)?;
        Ok(Self { head: lines.join("\r\n"), body })
    }

    /// Whether its head has every one of these words.
    pub(super) fn has(&self, words: &str) -> bool {
        words.split(' ').all(|word| self.head.contains(word))
    }

    /// What the server at `port` answers, or nothing if it is down.
    pub(super) fn forward(&self, port: u16) -> Vec<u8> {
        let head = format!("{}\r\nconnection: close\r\n\r\n", self.head);
        exchange(port, &[head.as_bytes(), &self.body].concat()).unwrap_or_default()
    }

    /// An error that quotes the request, as S3's do for a bad signature.
    pub(super) fn refuse(&self, status: u16, code: &str) -> Vec<u8> {
        answer(
            status,
            &format!("<Error><Code>{code}</Code><Message>{}</Message></Error>", self.head),
        )
    }
}

pub(super) fn answer(status: u16, body: &str) -> Vec<u8> {
    let length = body.len();
    format!("HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n{body}")
        .into()
}

pub(super) fn exchange(port: u16, request: &[u8]) -> io::Result<Vec<u8>> {
    let mut stream = TcpStream::connect(("127.0.0.1", port))?;
    stream.set_read_timeout(Some(DEADLINE))?;
    stream.set_write_timeout(Some(DEADLINE))?;
    stream.write_all(request)?;
    // SeaweedFS sometimes keeps a connection open that it was asked to close.
    let mut answer = Vec::new();
    let mut piece = vec![0; 1 << 16];
    while !is_whole(&answer, request.starts_with(b"HEAD")) {
        match stream.read(&mut piece)? {
            0 => break,
            len => answer.extend(&piece[..len]),
        }
    }
    Ok(answer)
}

fn is_whole(answer: &[u8], is_head_only: bool) -> bool {
    let Some(end) = answer.windows(4).position(|it| it == b"\r\n\r\n") else { return false };
    let head = String::from_utf8_lossy(&answer[..end]);
    match head.lines().find_map(|line| line.strip_prefix("Content-Length: ")) {
        _ if is_head_only || head.starts_with("HTTP/1.1 204") => true,
        Some(length) => answer.len() >= end + 4 + length.parse::<usize>().unwrap(),
        None => answer.ends_with(b"\r\n0\r\n\r\n"),
    }
}

pub(super) struct Relay {
    pub(super) port: u16,
    is_over: Arc<AtomicBool>,
}

impl Relay {
    /// `serve` gives the whole answer to a request. With an empty one the connection is reset.
    pub(super) fn new(serve: impl Fn(&Request) -> Vec<u8> + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let relay = Self { port: listener.local_addr().unwrap().port(), is_over: Arc::default() };
        let is_over = relay.is_over.clone();
        let serve = Arc::new(serve);
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten().take_while(|_| !is_over.load(Relaxed)) {
                let serve = serve.clone();
                std::thread::spawn(move || {
                    stream.set_read_timeout(Some(DEADLINE))?;
                    let request = Request::read(&stream)?;
                    let answer = if request.head.is_empty() { Vec::new() } else { serve(&request) };
                    if answer.is_empty() {
                        set_socket_linger(&stream, Some(Duration::ZERO))?;
                    }
                    stream.write_all(&answer)
                });
            }
        });
        relay
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.is_over.store(true, Relaxed);
        _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}
