//! Servers that refuse, break, stall, redirect or lie, and locks that are held.

use std::fs::{self, File};
use std::time::Duration;

use crate::mock::{Mock, Reply, commit, etag};
use crate::{MODEL, NAME, Setup, WEIGHTS, gets_weights, names_in, weights_in};

const SHORT: Duration = Duration::from_millis(200);

fn blob() -> String {
    etag("model.safetensors", WEIGHTS)
}

#[test]
fn refusals_name_their_cause_and_not_the_token() {
    let mut setup = Setup::new(&MODEL);
    setup.assert_fails("owner/other", "neither a folder nor a model");
    setup.assert_fails("owner/model@v9", "no revision v9");
    assert!(names_in(&setup.hub.cache).is_empty());
    setup.mock.tamper(|request, reply| {
        if request.path.contains("/resolve/") {
            *reply = Reply::new(401, "");
        }
    });
    setup.assert_fails(NAME, "gated, accept its terms there and set HF_TOKEN");
    for token in ["secret", "secret\nline"] {
        setup.hub.token = Some(token.to_owned());
        assert!(!setup.assert_fails(NAME, "HF_TOKEN or the saved token").contains("secret"));
        assert!(!format!("{:?}", setup.hub).contains("secret"));
    }
    setup.hub.endpoint = "no scheme".to_owned();
    setup.assert_fails(NAME, "HF_ENDPOINT");
}

#[test]
fn the_token_follows_a_redirect_only_within_the_hub() {
    let mut setup = Setup::new(&MODEL);
    setup.hub.token = Some("secret".to_owned());
    let storage = Mock::start(&MODEL);
    let storage_url = storage.url.clone();
    setup.mock.tamper(move |request, reply| {
        if request.path.starts_with("/owner/model/") && request.path.ends_with(".safetensors") {
            *reply = Reply::new(302, "");
            reply.set("location", format!("{storage_url}{}", request.path));
            reply.set("x-linked-etag", blob());
            reply.set("x-linked-size", WEIGHTS.len());
        } else if request.path.contains("/renamed/") {
            *reply = Reply::new(307, "moved");
            reply.set("location", request.path.replace("renamed", "model"));
        }
    });
    assert_eq!(weights_in(&setup.locate("owner/renamed")), WEIGHTS);
    assert!(
        setup.mock.requests().iter().all(|sent| sent.headers["authorization"] == "Bearer secret")
    );
    let [sent] = &storage.requests()[..] else { panic!("the storage gets one request") };
    assert!(!sent.headers.contains_key("authorization"));

    setup.mock.tamper(|_, reply| {
        *reply = Reply::new(307, "");
        reply.set("location", "/again");
    });
    setup.assert_fails(NAME, "redirects more than");
}

#[test]
fn a_broken_download_goes_on_where_it_ended() {
    let setup = Setup::new(&MODEL);
    setup.mock.tamper(|request, reply| reply.cut = gets_weights(request).then_some(3));
    setup.assert_fails(NAME, "broke off after 12 of 20 bytes");
    assert!(!setup.cached("blobs").join(blob()).exists());
    setup.mock.requests();
    assert_eq!(weights_in(&setup.locate(NAME)), WEIGHTS);
    let resumed = setup.mock.requests().into_iter().find(gets_weights).unwrap();
    assert_eq!(resumed.headers["range"], "bytes=12-");
}

#[test]
fn a_bad_partial_file_and_a_server_without_ranges_do_no_harm() {
    for partial in ["bad", "bad and just as long", "bad and longer than the file"] {
        let setup = Setup::new(&MODEL);
        setup.plant(&format!("blobs/{}.incomplete", blob()), partial);
        assert_eq!(weights_in(&setup.locate(NAME)), WEIGHTS);
    }
    let setup = Setup::new(&MODEL);
    setup.plant(&format!("blobs/{}.incomplete", blob()), &WEIGHTS[..5]);
    setup.mock.tamper(|request, reply| {
        if gets_weights(request) {
            *reply = Reply::new(200, WEIGHTS);
        }
    });
    assert_eq!(weights_in(&setup.locate(NAME)), WEIGHTS);
}

#[test]
fn wrong_bytes_never_become_a_file() {
    let cases =
        [(WEIGHTS.to_uppercase(), "SHA-256"), (WEIGHTS.repeat(2), "more than the 20 bytes")];
    for (body, cause) in cases {
        let setup = Setup::new(&MODEL);
        setup.mock.tamper(move |request, reply| {
            if gets_weights(request) {
                reply.body = body.clone().into();
            }
        });
        setup.assert_fails(NAME, cause);
        assert!(!names_in(&setup.cached("blobs")).iter().any(|name| name.contains(&blob())));
    }
}

#[test]
fn half_a_description_does_not_pass_offline() {
    let mut setup = Setup::new(&MODEL);
    setup.mock.tamper(|request, reply| reply.cut = request.path.contains("tokenizer").then_some(0));
    let pinned = format!("{NAME}@{}", commit(0));
    setup.assert_fails(&pinned, "tokenizer.json broke off");
    setup.hub.offline = true;
    setup.assert_fails(&pinned, "no copy of it");
}

#[test]
fn a_servers_words_do_not_become_paths() {
    let setup = Setup::new(&MODEL);
    setup.mock.tamper(|_, reply| reply.body = br#"{"sha": "../x\n", "siblings": []}"#.into());
    setup.assert_fails(NAME, "as the commit of main");
    setup.mock.tamper(|_, reply| reply.body = b"<html>".into());
    setup.assert_fails(NAME, "does not answer like a hub");
    setup.mock.tamper(|_, reply| reply.set("etag", "../x"));
    setup.assert_fails(NAME, "no valid ETag");
    setup.mock.tamper(|_, reply| reply.set("x-repo-commit", commit(7)));
    setup.assert_fails(NAME, "of another commit");
    setup.mock.tamper(|_, reply| reply.set("x-linked-size", u64::MAX));
    setup.assert_fails(NAME, "the limit is 256 MiB");
}

#[test]
fn a_stalled_server_runs_into_a_deadline() {
    let mut setup = Setup::new(&MODEL);
    setup.hub.metadata_timeout = SHORT / 2;
    setup.mock.tamper(|_, reply| {
        reply.cut = Some(1);
        reply.stalls = true;
    });
    setup.assert_fails(NAME, "timeout");

    setup.hub.metadata_timeout = Duration::MAX;
    setup.hub.download_timeout = SHORT;
    setup.mock.tamper(|request, reply| {
        reply.stalls = gets_weights(request) && !request.headers.contains_key("range");
        reply.cut = reply.stalls.then_some(5);
    });
    assert_eq!(weights_in(&setup.locate(NAME)), WEIGHTS);
}

#[test]
fn a_lock_is_waited_for_as_long_as_its_holder_gets_further() {
    let mut setup = Setup::new(&MODEL);
    setup.hub.lock_timeout = SHORT;
    setup.describe();
    let locks = setup.hub.cache.join(".locks/models--owner--model");
    let held = File::create(locks.join(format!("{}.lock", blob()))).unwrap();
    held.lock().unwrap();
    setup.assert_fails(NAME, "another process holds");

    setup.hub.lock_timeout = 4 * SHORT;
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| setup.locate(NAME));
        for length in 1..=WEIGHTS.len() {
            setup.plant("blobs/other.incomplete", &WEIGHTS[..length]);
            std::thread::sleep(SHORT / 3);
        }
        fs::rename(setup.cached("blobs/other.incomplete"), setup.cached("blobs").join(blob()))
            .unwrap();
        drop(held);
        assert_eq!(weights_in(&waiter.join().unwrap()), WEIGHTS);
    });
    assert!(!setup.mock.requests().iter().any(gets_weights));
}
