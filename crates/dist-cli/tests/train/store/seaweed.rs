//! A real S3 server, on loopback alone.

use std::fs::File;
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};

use dist_core::RandomKey;

use super::relay::exchange;
use super::{KEY_ID, SECRET_KEY};
use crate::wait_until;

/// Each has a port for HTTP and the next one for gRPC.
const SERVICES: [&str; 4] = ["s3", "filer", "master", "volume"];

/// SeaweedFS, with the bucket `bucket`.
pub(super) struct Seaweed {
    folder: tempfile::TempDir,
    /// That of S3, and the first of eight.
    pub(super) port: u16,
    process: Option<Child>,
}

impl Seaweed {
    pub(super) fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        // Below the ports that the system hands out, which it might do while the server is down.
        let key = RandomKey::new(0).named(&folder.path().display().to_string());
        let is_free = |port| TcpListener::bind(("127.0.0.1", port)).is_ok();
        let mut firsts = (0..100).map(|attempt| 10_000 + 8 * key.below(attempt, 2000) as u16);
        let port = firsts.find(|&first| (first..first + 8).all(is_free)).unwrap();
        let identities = serde_json::json!({"identities": [{
            "name": "test",
            "credentials": [{"accessKey": KEY_ID, "secretKey": SECRET_KEY}],
            "actions": ["Read", "Write", "List"],
        }]});
        std::fs::write(folder.path().join("s3.json"), identities.to_string()).unwrap();
        let mut server = Self { folder, port, process: None };
        server.start();
        assert!(server.ask_filer("POST", "").starts_with(b"HTTP/1.0 201"));
        server
    }

    /// With the objects that it had when it was killed.
    pub(super) fn start(&mut self) {
        let mut command = Command::new("weed");
        command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        command.env("HOME", self.folder.path()).current_dir(&self.folder);
        let words = "server -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false \
                     -master.peers=none -master.volumeSizeLimitMB=256 -volume.max=100 -s3 \
                     -s3.config=s3.json -s3.iam=false -s3.port.iceberg=0 \
                     -s3.localSocket=s3.sock -filer.localSocket=filer.sock";
        command.args(words.split_whitespace());
        for (service, port) in self.ports() {
            command.arg(format!("-{service}.port={port}"));
            command.arg(format!("-{service}.port.grpc={}", port + 1));
        }
        let log = self.folder.path().join("log");
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(File::create(&log).unwrap());
        let process =
            self.process.insert(command.spawn().expect("SeaweedFS's `weed` is on the PATH"));
        wait_until("SeaweedFS answers", || {
            assert!(
                process.try_wait().unwrap().is_none(),
                "{}",
                std::fs::read_to_string(&log).unwrap()
            );
            std::thread::sleep(std::time::Duration::from_millis(50));
            TcpStream::connect(("127.0.0.1", self.port)).is_ok()
        });
    }

    pub(super) fn kill(&mut self) {
        if let Some(mut process) = self.process.take() {
            _ = process.kill();
            _ = process.wait();
            for (service, port) in self.ports() {
                _ = std::fs::remove_file(format!(
                    "/tmp/seaweedfs-{service}-grpc-{}.sock",
                    port + 1
                ));
            }
        }
    }

    fn ports(&self) -> impl Iterator<Item = (&'static str, u16)> + use<> {
        SERVICES.into_iter().zip((self.port..).step_by(2))
    }

    fn ask_filer(&self, method: &str, key: &str) -> Vec<u8> {
        let head = "HTTP/1.0\r\nAccept: application/json\r\nContent-Length: 0\r\n\r\n";
        exchange(self.port + 2, format!("{method} /buckets/bucket/{key} {head}").as_bytes())
            .unwrap()
    }

    /// An object's bytes, fetched without the client under test.
    pub(super) fn read(&self, key: &str) -> Vec<u8> {
        let answer = self.ask_filer("GET", key);
        assert!(answer.starts_with(b"HTTP/1.0 200"), "{key}: {}", String::from_utf8_lossy(&answer));
        answer[answer.windows(4).position(|it| it == b"\r\n\r\n").unwrap() + 4..].to_vec()
    }

    /// The names under a prefix, in order.
    pub(super) fn list(&self, folder: &str) -> Vec<String> {
        let listing: serde_json::Value =
            serde_json::from_slice(&self.read(&format!("{folder}/"))).unwrap();
        let paths = listing["Entries"]
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it["FullPath"].as_str().unwrap());
        paths.map(|path| path.rsplit('/').next().unwrap().to_owned()).collect()
    }
}

impl Drop for Seaweed {
    fn drop(&mut self) {
        self.kill();
    }
}
