//! `distkit train`'s loop as a rank that mostly sleeps, so that a test has time for its faults and
//! takes little of a processor. The test program starts itself for it.
//!
//! It stops once the file `stop` is there. Rank 0 adds a line to `witness` for each of its steps.

use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use dist_comm::{Group, StopSignal};
use dist_core::{Error, Result};
use dist_recipes::{Event, Recipe, Settings};
use serde_json::{Value, json};

use super::cluster::Cluster;
use crate::harness::{distkit, finish};

const SETTINGS: &str = "PACED_SETTINGS";
/// The last rank fails in the step of this number, as a program's own mistake would make it.
/// With `joining`, a rank fails once it has its peers' state, before its first step.
pub(crate) const FAIL_AT: &str = "PACED_FAIL_AT";
const PAUSE: Duration = Duration::from_millis(40);
const MODEL: &str = "data=text layers=2 width=8 heads=2 context=8 batch=6 micro-batch=1 dropout=0.1 \
    threads=1 sample-tokens=0 val-data=held-out";

/// The rank, with settings given as `key=value` words.
pub(crate) fn program(words: &str) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([
        "--exact",
        "--nocapture",
        "--quiet",
        "elastic::paced::it_trains_as_the_command_does",
    ]);
    command.env(SETTINGS, format!("{MODEL} log=log {words}"));
    command
}

/// The hash of `distkit train` in one process with these settings. Its log is `straight`.
pub(crate) fn undisturbed_hash(cluster: &Cluster, words: &str) -> Value {
    let flags = format!("{MODEL} log=straight {words}");
    let flags: String = flags.split_whitespace().map(|word| format!(" --{word}")).collect();
    let mut command = distkit(&format!("train --json{flags}"));
    finish(command.current_dir(cluster.folder.path())).succeeded().json()["weights_hash"].take()
}

fn observe(group: &Group, event: &Event, stop: &StopSignal) -> Result<()> {
    let generation = group.generation().map_or(0, |generation| generation.number);
    match event {
        Event::Step(progress) => {
            if group.rank() == 0 {
                let pid = std::process::id();
                let line = json!([generation, progress.step, group.size(), pid]);
                let file = std::fs::File::options().create(true).append(true).open("witness");
                file.unwrap().write_all(format!("{line}\n").as_bytes()).unwrap();
            }
            let is_due = std::env::var(FAIL_AT) == Ok(progress.step.to_string());
            if is_due && group.rank() + 1 == group.size() {
                return Err(Error::invalid("the program", "it has a mistake"));
            }
            stop.flag().fetch_or(Path::new("stop").exists(), SeqCst);
            std::thread::sleep(PAUSE);
        }
        Event::Regrouped { .. } if std::env::var(FAIL_AT).is_ok_and(|at| at == "joining") => {
            group.abort("it cannot read its data");
        }
        // The first rank 0 to finish waits to be killed, if the test has asked for that.
        Event::Finished(_) if group.rank() == 0 && std::fs::remove_file("hold").is_ok() => {
            println!("holding");
            std::thread::sleep(Duration::from_secs(200));
        }
        Event::Finished(report) if group.rank() == 0 => println!("{}", json!(report)),
        _ => {}
    }
    Ok(())
}

fn train(words: &str) -> Result<()> {
    let mut table = json!({});
    for (key, value) in words.split_whitespace().map(|word| word.split_once('=').unwrap()) {
        table[key] = value.parse().unwrap_or_else(|_| Value::from(value));
    }
    let stop = StopSignal::catch()?;
    let recipe = Recipe::load(Settings::default().with(&table)?.into_config()?)?;
    let report =
        recipe.run_elastic(stop.flag(), &mut |group, event| observe(group, event, &stop))?;
    if report.interrupted {
        println!("{}", json!(report));
    }
    Ok(())
}

#[test]
fn it_trains_as_the_command_does() {
    if let Ok(words) = std::env::var(SETTINGS) {
        let failure = train(&words).inspect_err(|error| eprintln!("error: {error}"));
        std::process::exit(failure.is_err().into());
    }
    let cluster = Cluster::on_loopback("-n 2 --nodes 1 --max-restarts 1");
    let report = cluster.start(0, &program("steps=3")).finish().succeeded().json();
    assert_eq!(report["weights_hash"], undisturbed_hash(&cluster, "steps=3"));
    assert_eq!([&report["restarts"], &report["regroups"]], [0, 0]);
    cluster.assert_same_log();
}
