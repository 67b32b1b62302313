//! Whatever happens to the store or to a job in the middle of a save, the last checkpoint is whole.

use std::collections::HashMap;
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use rustix::process::Signal;

use super::User;
use super::relay::{Relay, answer};
use super::seaweed::Seaweed;
use crate::{Ended, Running, signal, wait_until};

const RUN: &str = "s3://bucket/run";
/// One rank's shard is 19 MB, and so is uploaded in two parts.
const LARGE: &str = "train --json --data text.txt --layers 2 --width 256 --context 4 --batch 2 \
                     --micro-batch 1 --val-data short.txt";

fn start_large(user: &User, words: &str) -> Running {
    std::fs::write(user.place.path("short.txt"), "Little to validate on.").unwrap();
    user.start(&format!("{LARGE} {words}"))
}

fn train_large(user: &User, words: &str) -> Ended {
    start_large(user, words).wait()
}

#[track_caller]
fn assert_same_weights(ended: &Ended, straight: &Ended) {
    assert_eq!(ended.report()["weights_hash"], straight.report()["weights_hash"]);
}

#[test]
#[ignore = "system: needs SeaweedFS"]
fn a_store_killed_in_a_save_fails_the_run_with_the_cause_or_is_waited_for() {
    let server = Arc::new(Mutex::new(Seaweed::new()));
    let port = server.lock().unwrap().port;
    // The server dies once it has taken a part of a shard, and before the upload is complete.
    let is_armed = Arc::new(AtomicBool::new(false));
    let relay = Relay::new({
        // The relay's threads may outlast the test, and must not keep the server running.
        let server = Arc::downgrade(&server);
        let is_armed = is_armed.clone();
        move |request| {
            let answer = request.forward(port);
            if request.has("step-00000002 partNumber=2") && is_armed.swap(false, Relaxed) {
                server.upgrade().unwrap().lock().unwrap().kill();
            }
            answer
        }
    });
    let patient = User::at(relay.port);
    let hasty = User::at(relay.port).with("DISTKIT_STORE_TIMEOUT", "4");
    train_large(&patient, &format!("--ckpt {RUN} --steps 1")).report();

    is_armed.store(true, Relaxed);
    let failed = train_large(&hasty, &format!("--ckpt {RUN} --steps 2 --ckpt-keep 1"));
    failed.assert_failed("s3://bucket/run/step-00000002/shard-00000-");
    failed.assert_failed("Connection reset");
    server.lock().unwrap().start();
    assert_eq!(patient.sound_steps(RUN), [0, 1]);

    is_armed.store(true, Relaxed);
    let running = start_large(&patient, &format!("--ckpt {RUN} --steps 2"));
    wait_until("the store is killed", || !is_armed.load(Relaxed));
    wait_until("it is down", || TcpStream::connect(("127.0.0.1", port)).is_err());
    server.lock().unwrap().start();
    running.wait().report();
    assert_eq!(patient.sound_steps(RUN), [1, 2]);

    let resumed =
        train_large(&patient, &format!("--ckpt {RUN} --steps 3 --ranks 2 --zero 1 --log log"));
    assert_eq!(patient.place.log("step"), [3.0]);
    assert_same_weights(&resumed, &train_large(&patient, "--steps 3"));
}

#[test]
#[ignore = "system: needs SeaweedFS"]
fn a_refusal_at_any_point_of_a_save_is_named_and_loses_nothing() {
    let server = Seaweed::new();
    let port = server.port;
    let user = User::at(port);
    train_large(&user, &format!("--ckpt {RUN} --steps 1 --ckpt-keep 1")).report();
    let aborts = Arc::new(AtomicUsize::new(0));
    for (refused, layout) in [
        ("PUT partNumber=1", ""),
        ("POST uploadId=", ""),
        ("PUT /shard-00001", "--ranks 2"),
        ("PUT x-amz-copy-source", ""),
    ] {
        let aborts = aborts.clone();
        let relay = Relay::new(move |request| {
            aborts.fetch_add(request.has("DELETE uploadId=").into(), Relaxed);
            if request.has(refused) {
                request.refuse(403, "QuotaExceeded")
            } else {
                request.forward(port)
            }
        });
        let words = format!("--ckpt {RUN} --steps 2 --ckpt-keep 1 {layout}");
        train_large(&User::at(relay.port), &words).assert_failed("403 Forbidden (QuotaExceeded)");
        assert_eq!(user.sound_steps(RUN), [1], "{refused}");
    }
    assert_eq!(aborts.load(Relaxed), 2);
    let resumed = train_large(&user, &format!("--ckpt {RUN} --steps 2 --ranks 2 --stages 2"));
    assert_same_weights(&resumed, &train_large(&user, "--steps 2"));
    assert_eq!(server.list("run/step-00000002").len(), 3);
}

#[test]
#[ignore = "system: needs SeaweedFS"]
fn a_run_does_not_notice_a_store_that_is_busy_or_loses_its_answers() {
    let server = Seaweed::new();
    let port = server.port;
    // Each write is first turned away, then carried out with its answer lost, and then answered.
    let tries = Mutex::new(HashMap::<String, usize>::new());
    let relay = Relay::new(move |request| {
        let line = request.head.lines().next().unwrap();
        let count =
            *tries.lock().unwrap().entry(line.into()).and_modify(|it| *it += 1).or_default();
        match count {
            0 => answer(503, ""),
            1 if request.has("PUT") || request.has("DELETE") => {
                request.forward(port);
                Vec::new()
            }
            _ => request.forward(port),
        }
    });
    let user = User::at(relay.port);
    let ended = user.train(&format!("--ckpt {RUN} --steps 3 --ckpt-every 1 --ranks 2")).wait();
    assert_same_weights(&ended, &user.train("--steps 3").wait());
    assert!(!ended.stderr.contains("warning"), "{}", ended.stderr);
    assert_eq!(user.sound_steps(RUN), [2, 3]);
}

#[test]
#[ignore = "system: needs SeaweedFS"]
fn one_job_writes_at_a_time_and_one_that_wakes_commits_nothing() {
    let server = Seaweed::new();
    let port = server.port;
    let [is_committing, may_commit] = [(); 2].map(|()| Arc::new(AtomicBool::new(false)));
    let relay = Relay::new({
        let is_committing = is_committing.clone();
        let may_commit = may_commit.clone();
        move |request| {
            if request.has("step-00000002 x-amz-copy-source") {
                is_committing.store(true, Relaxed);
                wait_until("the commit may go on", || may_commit.load(Relaxed));
            }
            request.forward(port)
        }
    });
    let first_user = User::at(relay.port).with("DISTKIT_STORE_TIMEOUT", "300");
    let first = first_user.train(&format!("--ckpt {RUN} --steps 2"));
    wait_until("it commits its last step", || is_committing.load(Relaxed));
    let user = User::at(port);
    let second = format!("--ckpt {RUN} --steps 2 --lr 0.01");
    user.train(&second).wait().assert_failed("another job is saving there");

    // The first job has passed its last check, and its commit is on the way to the store.
    signal(first.child.id(), Signal::STOP);
    user.train(&second).wait().report();
    let manifest = server.read("run/step-00000002/manifest.dkpt");
    may_commit.store(true, Relaxed);
    signal(first.child.id(), Signal::CONT);
    first.wait().assert_failed("cannot replace s3://bucket/run/step-00000002/manifest.dkpt");
    assert!(server.read("run/step-00000002/manifest.dkpt") == manifest);
    assert_eq!(user.sound_steps(RUN), [0, 2]);

    let careless = Relay::new(move |request| {
        let answer = request.forward(port);
        let success = b"HTTP/1.1 200 OK\r\netag: 1\r\nconnection: close\r\n\r\n";
        if request.has("PUT if-none-match") { success.into() } else { answer }
    });
    User::at(careless.port).train(&second).wait().assert_failed("cannot keep a second job out");
}
