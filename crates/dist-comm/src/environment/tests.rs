use std::net::{Ipv4Addr, TcpListener};
use std::time::{Duration, Instant};

use proptest::prelude::*;

use super::*;

/// Detects from `NAME=value` words; a later word replaces an earlier one.
fn detect(words: &str) -> Result<Environment, VariableError> {
    Environment::from_lookup(&|name| {
        let mut pairs = words.split(' ').filter_map(|word| word.split_once('='));
        pairs.rfind(|(key, _)| *key == name).map(|(_, value)| value.into())
    })
}

fn place(words: &str) -> (Option<Launcher>, usize, usize, [Option<usize>; 3]) {
    let found = detect(words).unwrap();
    let local = [found.local_rank(), found.local_size(), found.node()];
    (found.launcher(), found.rank(), found.size(), local)
}

fn address(words: &str) -> String {
    let meeting = detect(words).unwrap().meet(Instant::now()).unwrap();
    format!("{} {}", meeting.host, meeting.port)
}

const SRUN: &str = "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=7 SLURM_NTASKS=64 SLURM_LOCALID=1 \
    SLURM_NODEID=2 SLURM_STEP_TASKS_PER_NODE=2(x3),1 SLURM_STEP_NODELIST=n[01-03,07] \
    SLURM_JOB_ID=100 SLURM_STEP_ID=3 ENVIRONMENT=BATCH";
const TORCHRUN: &str = "RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 GROUP_RANK=1 \
    MASTER_ADDR=head MASTER_PORT=29500 TORCHELASTIC_RUN_ID=x TORCHELASTIC_USE_AGENT_STORE=True";
const MPIRUN: &str = "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_RANK=0 \
    OMPI_COMM_WORLD_LOCAL_SIZE=1";

#[test]
fn no_launcher_means_a_group_of_one() {
    let alone = (None, 0, 1, [Some(0), Some(1), Some(0)]);
    assert_eq!(place("WORLD_SIZE=8 RANK="), alone);
    assert_eq!(place("SLURM_PROCID=0 SLURM_NTASKS=4 ENVIRONMENT=BATCH"), alone);
}

#[test]
fn the_innermost_launcher_decides() {
    let srun = (Some(Launcher::Srun), 5, 7, [Some(1), Some(2), Some(2)]);
    assert_eq!(place(SRUN), srun);
    assert_eq!(place(&format!("{SRUN} PMI_RANK=5 PMI_SIZE=7")), srun);
    assert_eq!(
        place(&format!("{SRUN} PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2")),
        (Some(Launcher::Mpirun), 1, 2, [Some(1), Some(2), Some(0)])
    );
    assert_eq!(
        place(&format!("{SRUN} {MPIRUN}")),
        (Some(Launcher::Mpirun), 2, 3, [Some(0), Some(1), None])
    );
    assert_eq!(
        place(&format!("{SRUN} {MPIRUN} {TORCHRUN}")),
        (Some(Launcher::Torchrun), 3, 4, [Some(1), Some(2), Some(1)])
    );
    assert_eq!(place("RANK=1 WORLD_SIZE=2"), (Some(Launcher::Other), 1, 2, [None; 3]));
}

#[test]
fn slurm_lists_are_read_without_expanding_them() {
    let counts = [0, 1, 2, 3, 4].map(|node| slurm::tasks_on_node("2(x3),1", node));
    assert_eq!(counts, [Some(2), Some(2), Some(2), Some(1), None]);
    assert_eq!(slurm::tasks_on_node("8(x4000000000),3", 4_000_000_000), Some(3));
    for (list, first) in [
        ("n[01-03,07]", Some("n01")),
        ("gpu5,n[01-03]", Some("gpu5")),
        ("rack[2-9]n[08,10-99999999999].ib,x", Some("rack2n08.ib")),
        ("n[01-03", None),
        ("n[]", None),
        (",", None),
    ] {
        assert_eq!(slurm::first_host(list).as_deref(), first, "{list}");
    }
}

#[test]
fn ranks_on_several_hosts_get_an_address() {
    assert_eq!(address(SRUN), "n01 26103");
    assert_eq!(address(&format!("{SRUN} SLURM_STEP_ID=4")), "n01 26104");
    assert_eq!(address(&format!("{SRUN} MASTER_ADDR=head MASTER_PORT=7")), "head 7");
    assert_eq!(address(TORCHRUN), "head 29501", "torchrun's store holds MASTER_PORT");
    assert_eq!(address(&format!("{TORCHRUN} DISTKIT_PORT=9")), "head 9");
    assert_eq!(address(&format!("{MPIRUN} MASTER_ADDR=[::1]")), "::1 29500");
    let error = detect(MPIRUN).unwrap().meet(Instant::now()).err().unwrap();
    assert!(error.to_string().contains("MASTER_ADDR is not set"), "{error}");
}

#[test]
fn errors_name_the_variable() {
    let long = format!("DISTKIT_SECRET={}", "s".repeat(70_000));
    for (base, change, expected) in [
        ("", "RANK=0", "WORLD_SIZE is not set, but RANK is"),
        (TORCHRUN, "RANK=4", "RANK is \"4\": expected a whole number from 0 to 3"),
        (TORCHRUN, "WORLD_SIZE=99999999999", "WORLD_SIZE is \"99999999999\""),
        (TORCHRUN, "LOCAL_RANK=2", "LOCAL_RANK is \"2\""),
        (TORCHRUN, "MASTER_PORT=65536", "MASTER_PORT is \"65536\""),
        (TORCHRUN, "MASTER_ADDR=head:80", "MASTER_ADDR is \"head:80\""),
        (MPIRUN, "OMPI_COMM_WORLD_SIZE=-1", "OMPI_COMM_WORLD_SIZE is \"-1\""),
        (SRUN, "SLURM_STEP_TASKS_PER_NODE=2(x", "SLURM_STEP_TASKS_PER_NODE is \"2(x\""),
        (SRUN, "SLURM_STEP_NODELIST=n[1", "SLURM_STEP_NODELIST is \"n[1\""),
        (SRUN, &long, "DISTKIT_SECRET has 70000 bytes"),
    ] {
        let error = detect(&format!("{base} {change}")).unwrap_err().to_string();
        assert!(error.contains(expected) && error.len() < 200, "{error}");
    }
}

#[test]
fn debug_output_hides_the_secret() {
    let found = detect(&format!("{TORCHRUN} DISTKIT_SECRET=hunter2")).unwrap();
    assert_eq!(found.meet(Instant::now()).unwrap().secret.as_deref(), Some("hunter2"));
    assert!(!format!("{found:?}").contains("hunter2"));
}

fn local_rank(job: &str, rank: usize) -> Environment {
    let sizes = "OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2";
    detect(&format!("{sizes} OMPI_COMM_WORLD_RANK={rank} PMIX_NAMESPACE={job}")).unwrap()
}

#[test]
fn ranks_on_one_host_get_a_port_and_a_secret_from_rank_zero() {
    let job = meeting::fresh_token().unwrap();
    let deadline = Instant::now() + Duration::from_secs(60);
    let mut secrets = Vec::new();
    for _group in 0..2 {
        let early = local_rank(&job, 1);
        let asking = std::thread::spawn(move || early.meet(deadline).unwrap());
        let first = local_rank(&job, 0).meet(deadline).unwrap();
        let second = asking.join().unwrap();
        assert_eq!((second.port, &second.secret), (first.port, &first.secret));
        TcpListener::bind((Ipv4Addr::LOCALHOST, first.port)).unwrap();

        let again = local_rank(&job, 1).meet(Instant::now()).err().unwrap();
        assert!(again.to_string().contains("waiting for rank 0"), "{again}");
        secrets.push(first.secret.clone().unwrap());
    }
    assert_ne!(secrets[0], secrets[1]);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: prop::test_runner::RngSeed::Fixed(8),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_value_gives_a_consistent_place_or_an_error(
        word in 0..25usize,
        value in r"[0-9x(),\[\]né:-]{0,12}",
    ) {
        for base in [SRUN, TORCHRUN, MPIRUN] {
            let name = base.split(' ').cycle().nth(word).unwrap().split('=').next().unwrap();
            if let Ok(found) = detect(&format!("{base} {name}={value}")) {
                prop_assert!(found.rank() < found.size());
                prop_assert!(found.local_rank() < Some(found.local_size().unwrap_or(found.size())));
            }
        }
    }
}
