//! The real hub, and a cache that is shared with Python's `huggingface_hub`.

use std::path::Path;
use std::process::Command;

use dist_hf::hub::{Files, Hub};

const NAME: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const FIND_OFFLINE: &str = "
import sys
import huggingface_hub as hub

name = sys.argv[1]
assert not hub.scan_cache_dir().warnings
assert hub.try_to_load_from_cache(name, 'adapter_config.json') is hub._CACHED_NO_EXIST
print(hub.hf_hub_download(name, 'tokenizer.json'), end='')
";

#[test]
#[ignore = "system: needs Python with huggingface_hub in $DISTKIT_PEERS, and downloads a tokenizer"]
fn python_finds_offline_what_was_fetched_by_name() {
    let cache = tempfile::tempdir().unwrap();
    let mut hub = Hub::from_env().unwrap();
    hub.cache = cache.path().to_owned();
    hub.token = None;
    let folder = hub.locate(Path::new(NAME), Files::Description).unwrap();

    let peers = std::env::var_os("DISTKIT_PEERS").expect("DISTKIT_PEERS is not set");
    let output = Command::new(Path::new(&peers).join("hf/bin/python"))
        .args(["-c", FIND_OFFLINE, NAME])
        .env("HF_HUB_CACHE", cache.path())
        .env("HF_HUB_OFFLINE", "1")
        .output()
        .expect("the peers' Python");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(Path::new(str::from_utf8(&output.stdout).unwrap()), folder.join("tokenizer.json"));
}
