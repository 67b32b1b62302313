//! What a name leads to, and when the hub is asked.

use std::fs;
use std::path::Path;

use crate::mock::{Reply, commit, etag};
use crate::{MODEL, NAME, Setup, WEIGHTS, gets_weights, names_in, weights_in};

const INDEX: &str = "model.safetensors.index.json";

#[test]
fn paths_never_reach_the_network() {
    let setup = Setup::new(&MODEL);
    assert_eq!(setup.locate("src/hub"), Path::new("src/hub"));
    for path in ["./x", "/x", "../x", "a/b/c", "src/x", "a/b/", "a/..", "a--b/c", "a/b\nc", ""] {
        setup.assert_fails(path, "there is no such folder");
    }
    setup.assert_fails("model", "owner/model");
    for name in ["owner/model@", "owner/model@../../x"] {
        setup.assert_fails(name, "no branch, tag or commit");
    }
    assert!(setup.mock.requests().is_empty());
}

#[test]
fn only_what_is_asked_for_is_fetched_and_only_once() {
    let setup = Setup::new(&MODEL);
    let folder = setup.describe();
    assert_eq!(folder, setup.cached("snapshots").join(commit(0)));
    assert_eq!(names_in(&folder), ["config.json", "tokenizer.json"]);
    assert_eq!(setup.locate(NAME), folder);
    assert_eq!(names_in(&folder), ["config.json", "model.safetensors", "tokenizer.json"]);
    let blob = Path::new("../../blobs").join(etag("model.safetensors", WEIGHTS));
    assert_eq!(fs::read_link(folder.join("model.safetensors")).unwrap(), blob);
    assert_eq!(fs::read_to_string(setup.cached("refs/main")).unwrap(), commit(0));

    setup.mock.requests();
    assert_eq!(setup.locate(NAME), folder);
    assert_eq!(setup.locate(&format!("{NAME}@{}", commit(0))), folder);
    assert!(setup.mock.requests().is_empty());

    fs::remove_file(folder.join(blob)).unwrap();
    assert_eq!(weights_in(&setup.locate(NAME)), WEIGHTS);
}

#[test]
fn the_template_for_tools_is_fetched_from_its_subfolder() {
    let file = "additional_chat_templates/tool_use.jinja";
    let setup = Setup::new(&[MODEL[0], (file, "with tools")]);
    assert_eq!(fs::read_to_string(setup.describe().join(file)).unwrap(), "with tools");
}

#[test]
fn a_name_keeps_its_commit_until_main_is_asked_for() {
    let setup = Setup::new(&MODEL);
    let old = setup.describe();
    setup.mock.push(&[("config.json", "{}"), ("model.safetensors", "newer")]);
    assert_eq!(weights_in(&setup.locate(NAME)), WEIGHTS);

    setup.mock.tamper(|request, reply| reply.cut = gets_weights(request).then_some(0));
    setup.assert_fails("owner/model@main", "broke off");
    assert_eq!(setup.locate(NAME), old);

    setup.mock.tamper(|_, _| {});
    assert_eq!(weights_in(&setup.locate("owner/model@main")), "newer");
    assert_eq!(weights_in(&setup.locate(NAME)), "newer");
    assert_eq!(setup.locate("owner/model@refs/pr/1"), old);
    let configs =
        setup.mock.requests().into_iter().filter(|sent| sent.path.ends_with("config.json"));
    assert_eq!(configs.filter(|sent| sent.method == "GET").count(), 1);
}

#[test]
fn shards_and_adapters_are_weights_and_pickles_are_not() {
    let index = r#"{"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}"#;
    let sharded = [
        ("config.json", "{}"),
        (INDEX, index),
        ("1.safetensors", "one"),
        ("consolidated.safetensors", "both"),
        ("2.safetensors", "two"),
    ];
    let names = names_in(&Setup::new(&sharded).locate(NAME));
    assert_eq!(names, ["1.safetensors", "2.safetensors", "config.json", INDEX]);
    Setup::new(&sharded[..4]).assert_fails(NAME, "no 2.safetensors, which its index lists");

    let adapter = [("adapter_config.json", "{}"), ("adapter_model.safetensors", "low rank")];
    assert_eq!(names_in(&Setup::new(&adapter).locate(NAME)), adapter.map(|(name, _)| name));
    Setup::new(&[MODEL[0], MODEL[3]]).assert_fails(NAME, "no weights in the safetensors format");
    Setup::new(&[]).assert_fails(NAME, "no config.json");
}

#[test]
fn an_index_cannot_name_other_files() {
    for shard in ["../x.safetensors", "/x.safetensors", "pytorch_model.bin"] {
        let index = format!(r#"{{"weight_map": {{"a": "{shard}"}}}}"#);
        let setup = Setup::new(&[MODEL[0], (INDEX, &index), (shard, "x")]);
        setup.assert_fails(NAME, "no safetensors file beside it");
    }
    Setup::new(&[MODEL[0], (INDEX, "{")]).assert_fails(NAME, INDEX);
}

/// The cache of a program that fetched what it needed and recorded nothing else.
fn sparse_cache() -> Setup {
    let setup = Setup::new(&MODEL);
    setup.plant("refs/main", &commit(0));
    for (name, text) in &MODEL[..3] {
        setup.plant(&format!("snapshots/{}/{name}", commit(0)), text);
    }
    setup
}

#[test]
fn another_programs_cache_serves_without_the_hub() {
    let mut setup = sparse_cache();
    setup.hub.offline = true;
    let folder = setup.locate(NAME);
    setup.assert_fails("owner/other", "HF_HUB_OFFLINE is set");
    assert!(setup.mock.requests().is_empty());

    setup.hub.offline = false;
    setup.mock.tamper(|_, reply| *reply = Reply::new(503, ""));
    assert_eq!(setup.locate(NAME), folder);
    setup.assert_fails("owner/model@main", "HTTP 503");
    fs::remove_file(folder.join("model.safetensors")).unwrap();
    setup.assert_fails(NAME, "a copy with no weights");
}

#[test]
fn another_programs_cache_costs_at_most_one_request() {
    let setup = sparse_cache();
    setup.locate(NAME);
    setup.locate(NAME);
    assert_eq!(setup.mock.requests().len(), 1);

    let setup = sparse_cache();
    let files = r#"{"config.json": {}, "tokenizer.json": {}, "model.safetensors": {}}"#;
    let tree = format!(r#"{{"format_version": 1, "files": {files}}}"#);
    setup.plant(&format!("trees/{}.json", commit(0)), &tree);
    setup.locate(NAME);
    assert!(setup.mock.requests().is_empty());
}

#[test]
fn callers_that_start_together_share_one_commit_and_one_download() {
    let setup = Setup::new(&MODEL);
    setup.mock.push(&MODEL);
    // Only the first to ask sees the older commit.
    let mut is_first = true;
    setup.mock.tamper(move |_, reply| {
        if std::mem::take(&mut is_first) {
            reply.body =
                String::from_utf8_lossy(&reply.body).replace(&commit(1), &commit(0)).into();
        }
    });
    let folders = std::thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(|| setup.locate(NAME))).map(|thread| thread.join().unwrap())
    });
    assert!(folders.iter().all(|folder| *folder == folders[0]));
    assert_eq!(setup.mock.requests().into_iter().filter(gets_weights).count(), 1);
}
