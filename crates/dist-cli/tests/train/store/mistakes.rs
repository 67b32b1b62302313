//! What is wrong with a URL, a variable or a store is said in one line, with no secret in it.

use std::sync::{Arc, Mutex};

use super::relay::{Relay, answer};
use super::{KEY_ID, SECRET_KEY, User};
use crate::TRAIN;

const TOKEN: &str = "token-of-the-test";
/// Nothing listens there.
const CLOSED_PORT: u16 = 1;

#[track_caller]
fn assert_refused(user: &User, words: &str, expected: &str) {
    let ended = user.start(words).wait();
    let line = ended.stderr.trim_end();
    assert!(matches!(ended.code, Some(1 | 2)), "{words}: {line}");
    assert!(line.contains(expected) && !line.contains('\n'), "{words}: {line}");
    assert!([KEY_ID, SECRET_KEY, TOKEN].iter().all(|it| !line.contains(it)), "{words}: {line}");
    let names = user.place.path(".").read_dir().unwrap().map(|it| it.unwrap().file_name());
    assert!(names.into_iter().all(|name| name == "text.txt" || name == ".cache"), "{words}");
}

#[test]
fn what_cannot_be_on_a_store_is_refused_and_makes_no_folder() {
    let user = User::at(CLOSED_PORT);
    let url = format!("s3://{KEY_ID}:{SECRET_KEY}@bucket/path");
    let options = ["log", "trace", "tensorboard", "val-data", "chat-template", "config"];
    let commands = [
        "train --data",
        "train --data text.txt --init",
        "data",
        "data text.txt --init",
        "data text.txt --chat-template",
        "schedule --stages 2 --micro-batches 2 --svg",
        "schedule --file",
    ];
    for command in
        options.map(|it| format!("{TRAIN} --{it}")).into_iter().chain(commands.map(String::from))
    {
        assert_refused(&user, &format!("{command} {url}"), "must be a path on this host");
    }
    let others = ["ckpt inspect", "ckpt verify", "sample"].map(String::from);
    for command in ["ckpt", "export"].map(|it| format!("{TRAIN} --{it}")).into_iter().chain(others)
    {
        assert_refused(&user, &format!("{command} {url}"), "cannot hold credentials");
        for other in ["s3:/bucket/path", "gs://bucket/path"] {
            assert_refused(&user, &format!("{command} {other}"), "the form s3://BUCKET/PATH");
        }
    }
}

#[test]
fn a_bad_variable_is_named() {
    for (name, value, expected) in [
        ("AWS_SECRET_ACCESS_KEY", "", "set both"),
        ("AWS_SESSION_TOKEN", &format!("{TOKEN}\r"), "AWS_SESSION_TOKEN: it has a blank"),
        ("AWS_ENDPOINT_URL", "127.0.0.1:1", "AWS_ENDPOINT_URL: it must be a URL"),
        ("AWS_ENDPOINT_URL_S3", &format!("http://a:{SECRET_KEY}@127.0.0.1:1"), "cannot hold"),
        ("DISTKIT_STORE_TIMEOUT", "NaN", "from 1 to 600"),
    ] {
        assert_refused(
            &User::at(CLOSED_PORT).with(name, value),
            "ckpt inspect s3://bucket/run",
            expected,
        );
    }
}

#[test]
fn a_store_that_is_down_silent_or_refusing_ends_the_run_at_its_start() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let refusing = Relay::new(|request| match request.has("HEAD") {
        true => answer(404, ""),
        false => request.refuse(403, "SignatureDoesNotMatch"),
    });
    for (port, expected) in [
        (CLOSED_PORT, "s3://bucket/run: the store at http://127.0.0.1:1: Connection refused"),
        (silent.local_addr().unwrap().port(), "timed out"),
        (refusing.port, "answered 403 Forbidden (SignatureDoesNotMatch)"),
    ] {
        let user =
            User::at(port).with("DISTKIT_STORE_TIMEOUT", "2").with("AWS_SESSION_TOKEN", TOKEN);
        assert_refused(&user, &format!("{TRAIN} --ckpt s3://bucket/run"), expected);
    }
}

#[test]
fn without_keys_the_hosts_role_signs_or_the_error_says_what_to_set() {
    let keyless =
        |port| User::at(port).with("AWS_ACCESS_KEY_ID", "").with("AWS_SECRET_ACCESS_KEY", "");
    let inspect = "ckpt inspect s3://bucket/run";
    assert_refused(&keyless(CLOSED_PORT), inspect, "set AWS_ACCESS_KEY_ID");
    assert_refused(
        &keyless(CLOSED_PORT).with("AWS_PROFILE", "work"),
        inspect,
        "profiles are not read",
    );

    let heads = Arc::new(Mutex::new(Vec::new()));
    let seen = heads.clone();
    let cloud = Relay::new(move |request| {
        seen.lock().unwrap().push(request.head.clone());
        let credentials = serde_json::json!({
            "AccessKeyId": KEY_ID, "SecretAccessKey": SECRET_KEY, "Token": TOKEN,
            "Expiration": "2999-01-01T00:00:00Z",
        });
        if request.has("/security-credentials/role") {
            answer(200, &credentials.to_string())
        } else if request.has("/latest/") {
            answer(200, "role")
        } else {
            answer(403, "")
        }
    });
    let disabled = keyless(cloud.port).with("AWS_EC2_METADATA_DISABLED", "true");
    assert_refused(&disabled, inspect, "set AWS_ACCESS_KEY_ID");
    assert!(heads.lock().unwrap().is_empty());
    let user = keyless(CLOSED_PORT);
    let url = format!("http://127.0.0.1:{}", cloud.port);
    let user = user.with("AWS_ENDPOINT_URL", &url).with("AWS_EC2_METADATA_SERVICE_ENDPOINT", &url);
    assert_refused(&user, inspect, "answered 403");
    let last = heads.lock().unwrap().pop().unwrap();
    assert!(
        last.contains("/bucket/run") && last.contains(KEY_ID) && last.contains(TOKEN),
        "{last}"
    );
}
