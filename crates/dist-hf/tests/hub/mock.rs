//! A hub on loopback, which answers as the real one does unless a test tampers with its replies.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use serde_json::json;
use sha2::{Digest, Sha256};

#[derive(Clone, Debug)]
pub(crate) struct Request {
    pub(crate) method: String,
    pub(crate) path: String,
    pub(crate) headers: BTreeMap<String, String>,
}

#[derive(Default)]
pub(crate) struct Reply {
    pub(crate) status: u16,
    pub(crate) headers: BTreeMap<&'static str, String>,
    pub(crate) body: Vec<u8>,
    /// The body ends after this many bytes, although the headers promise all of it.
    pub(crate) cut: Option<usize>,
    /// The connection then stays open until the client gives up.
    pub(crate) stalls: bool,
}

impl Reply {
    pub(crate) fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self { status, body: body.into(), ..Self::default() }
    }

    pub(crate) fn set(&mut self, name: &'static str, value: impl ToString) {
        self.headers.insert(name, value.to_string());
    }
}

type Tamper = Box<dyn FnMut(&Request, &mut Reply) + Send>;

#[derive(Default)]
struct State {
    /// The last is the head of `main`.
    commits: Vec<(String, BTreeMap<String, String>)>,
    requests: Vec<Request>,
    tamper: Option<Tamper>,
}

/// It serves the one model `owner/model`.
pub(crate) struct Mock {
    pub(crate) url: String,
    state: Arc<Mutex<State>>,
}

impl Mock {
    pub(crate) fn start(files: &[(&str, &str)]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let mock = Self { url, state: Arc::default() };
        mock.push(files);
        let state = mock.state.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let state = state.clone();
                thread::spawn(move || serve(&stream, &state));
            }
        });
        mock
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub(crate) fn push(&self, files: &[(&str, &str)]) {
        let files = files.iter().map(|&(name, text)| (name.to_owned(), text.to_owned()));
        let commits = &mut self.state().commits;
        commits.push((commit(commits.len()), files.collect()));
    }

    pub(crate) fn tamper(&self, tamper: impl FnMut(&Request, &mut Reply) + Send + 'static) {
        self.state().tamper = Some(Box::new(tamper));
    }

    /// The requests since the last call.
    pub(crate) fn requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.state().requests)
    }
}

/// The id of a mock's commit, counted from 0.
pub(crate) fn commit(number: usize) -> String {
    format!("{number:040x}")
}

/// Weights are named by their SHA-256, and other files by a shorter hash.
pub(crate) fn etag(name: &str, text: &str) -> String {
    let bytes = if name.ends_with(".safetensors") { 32 } else { 20 };
    Sha256::digest(text).iter().take(bytes).map(|byte| format!("{byte:02x}")).collect()
}

fn serve(mut stream: &TcpStream, state: &Mutex<State>) -> Option<()> {
    let mut lines = BufReader::new(stream).lines().map_while(Result::ok);
    let first = lines.next()?;
    let mut words = first.split(' ').map(str::to_owned);
    let headers = lines.map_while(|line| {
        line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_owned()))
    });
    let request =
        Request { method: words.next()?, path: words.next()?, headers: headers.collect() };

    let mut state = state.lock().unwrap();
    let mut reply = answer(&state, &request).unwrap_or(Reply::new(404, ""));
    if let Some(tamper) = &mut state.tamper {
        tamper(&request, &mut reply);
    }
    state.requests.push(request.clone());
    drop(state);

    reply.set("content-length", reply.body.len());
    reply.set("connection", "close");
    let mut head = format!("HTTP/1.1 {} Mock\r\n", reply.status);
    head.extend(reply.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")));
    stream.write_all((head + "\r\n").as_bytes()).ok()?;
    if request.method == "GET" {
        reply.body.truncate(reply.cut.unwrap_or(usize::MAX));
        stream.write_all(&reply.body).ok()?;
    }
    if reply.stalls {
        stream.read_to_end(&mut Vec::new()).ok()?;
    }
    Some(())
}

fn answer(state: &State, request: &Request) -> Option<Reply> {
    let find = |revision: &str| match revision {
        "main" => state.commits.last(),
        "refs%2Fpr%2F1" => state.commits.first(),
        _ => state.commits.iter().find(|(id, _)| id == revision),
    };
    if let Some(revision) = request.path.strip_prefix("/api/models/owner/model/revision/") {
        let Some((id, files)) = find(revision) else {
            let mut reply = Reply::new(404, "");
            reply.set("x-error-code", "RevisionNotFound");
            return Some(reply);
        };
        let siblings: Vec<_> = files.keys().map(|name| json!({"rfilename": name})).collect();
        return Some(Reply::new(200, json!({"sha": id, "siblings": siblings}).to_string()));
    }
    let (revision, name) = request.path.strip_prefix("/owner/model/resolve/")?.split_once('/')?;
    let (id, files) = find(revision)?;
    let text = files.get(name)?;
    let mut reply = Reply::new(200, text.as_str());
    if let Some(range) = request.headers.get("range") {
        let start: usize = range.strip_prefix("bytes=")?.strip_suffix('-')?.parse().ok()?;
        reply = Reply::new(206, &text[start..]);
        reply.set("content-range", format!("bytes {start}-{}/{}", text.len() - 1, text.len()));
    }
    reply.set("etag", format!("\"{}\"", etag(name, text)));
    reply.set("x-repo-commit", id);
    Some(reply)
}
