//! Fetching by name, from a mock hub on loopback.

mod faults;
mod mock;
mod names;
mod python;
mod settings;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use dist_hf::hub::{Files, Hub};
use mock::{Mock, Request};
use tempfile::TempDir;

const NAME: &str = "owner/model";
const WEIGHTS: &str = "0123456789abcdefghij";
const MODEL: [(&str, &str); 5] = [
    ("config.json", "{}"),
    ("tokenizer.json", "[]"),
    ("model.safetensors", WEIGHTS),
    ("pytorch_model.bin", "a pickle"),
    ("onnx/config.json", "in a subfolder"),
];

/// A mock, an empty cache, and the settings that join them.
struct Setup {
    mock: Mock,
    hub: Hub,
    _cache: TempDir,
}

impl Setup {
    fn new(files: &[(&str, &str)]) -> Self {
        let mock = Mock::start(files);
        let cache = tempfile::tempdir().unwrap();
        let mut hub = Hub::new(cache.path());
        hub.endpoint = mock.url.clone();
        hub.retry_pause = Duration::ZERO;
        Self { mock, hub, _cache: cache }
    }

    fn locate(&self, name: &str) -> PathBuf {
        self.hub.locate(Path::new(name), Files::WithWeights).unwrap()
    }

    fn describe(&self) -> PathBuf {
        self.hub.locate(Path::new(NAME), Files::Description).unwrap()
    }

    #[track_caller]
    fn assert_fails(&self, name: &str, cause: &str) -> String {
        let error = self.hub.locate(Path::new(name), Files::WithWeights).unwrap_err().to_string();
        assert!(error.contains(cause) && !error.contains('\n'), "{error}");
        error
    }

    /// A path in the model's part of the cache.
    fn cached(&self, path: &str) -> PathBuf {
        self.hub.cache.join("models--owner--model").join(path)
    }

    /// Puts a file there as another program would.
    fn plant(&self, path: &str, text: &str) {
        let path = self.cached(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
}

fn gets_weights(request: &Request) -> bool {
    request.method == "GET" && request.path.ends_with("/model.safetensors")
}

fn weights_in(folder: &Path) -> String {
    fs::read_to_string(folder.join("model.safetensors")).unwrap()
}

fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names: Vec<_> =
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}
