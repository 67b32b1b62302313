//! How `cargo xtask fuzz` reaches this crate's private parsers. No user's build has this module.
#![cfg_attr(not(fuzzing), allow(unreachable_pub))]

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::collective::signature::Signature;
use crate::net::{self, control};
use crate::transport::mailbox::fuzzing as mailbox;
use crate::{Environment, Error, job};

/// The control message in `bytes`, if there is one. It must come back unchanged from another trip.
pub(crate) fn read_as<T: Serialize + DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    _ = control::take::<T>(&mut bytes.to_vec());
    let encoded = control::encode(&control::read::<T>(&mut &*bytes).ok()?).unwrap();
    let message = control::read::<T>(&mut &*encoded).unwrap();
    assert_eq!(control::encode(&message).unwrap(), encoded);
    Some(message)
}

/// Takes what follows the first byte for what a peer sends. That byte picks the kind of traffic.
pub fn wire(bytes: &[u8]) {
    let Some((kind, bytes)) = bytes.split_first() else { return };
    match kind % 5 {
        0 => net::fuzzing::shake_hands(bytes),
        1 => job::read_as_messages(bytes),
        2 => {
            let signature = bytes.first_chunk().map(Signature::from_bytes);
            assert!(signature.is_none_or(|signature| !signature.to_string().is_empty()));
        }
        3 => mailbox::receive(bytes),
        _ => mailbox::hear_replies(bytes),
    }
}

/// Sound inputs of [`wire`].
pub fn wire_seeds() -> Vec<Vec<u8>> {
    let failure =
        Error::Timeout { operation: "sum".into(), ranks: vec![1, 2], limit: <_>::default() };
    let message = control::encode(&Some((0u32, failure))).unwrap();
    let frames = mailbox::every_frame();
    let [plain, encrypted] = net::fuzzing::openings();
    let bodies = [plain, message, vec![1; 24], frames.0, frames.1, encrypted];
    (0..).zip(bodies).map(|(kind, body)| [vec![kind], body].concat()).collect()
}

/// Takes `bytes` for lines of `NAME=value`.
pub fn variables(bytes: &[u8]) {
    let pairs = bytes.split(|&byte| byte == b'\n').filter_map(|line| {
        let (name, value) = line.split_at(line.iter().position(|&byte| byte == b'=')?);
        Some((name, OsStr::from_bytes(&value[1..])))
    });
    let pairs: HashMap<_, _> = pairs.collect();
    match Environment::from_lookup(&|name| pairs.get(name.as_bytes()).map(|&it| it.to_owned())) {
        Ok(place) => {
            let local_size = place.local_size().unwrap_or(place.size());
            assert!(place.rank() < place.size() && (1..=place.size()).contains(&local_size));
            assert!(place.local_rank().is_none_or(|rank| rank < local_size));
        }
        Err(error) => assert!(error.to_string().len() < 1024, "the error repeats a long value"),
    }
}

/// What each launcher sets.
pub fn variables_seeds() -> Vec<Vec<u8>> {
    let launchers = [
        "RANK=1 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 GROUP_RANK=0 MASTER_ADDR=[::1] \
         MASTER_PORT=29500 TORCHELASTIC_USE_AGENT_STORE=True TORCHELASTIC_RUN_ID=a \
         TORCHELASTIC_RESTART_COUNT=1",
        "RANK=0 WORLD_SIZE=2 NODE_RANK=0 MASTER_ADDR=a.b DISTKIT_PORT=7 DISTKIT_LAUNCHER=t \
         DISTKIT_SECRET=s DISTKIT_GENERATION=3",
        "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_RANK=1 \
         OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_NAMESPACE=7",
        "PMI_RANK=1 PMI_SIZE=3 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=1 PMI_JOBID=7 ENVIRONMENT=BATCH",
        "SLURM_PROCID=2 SLURM_NTASKS=7 SLURM_STEP_NUM_TASKS=7 SLURM_NODEID=1 SLURM_LOCALID=0 \
         SLURM_TASKS_PER_NODE=2(x3),1 SLURM_JOB_NODELIST=r[1-2]n[01-03,07],g5 SLURM_JOB_ID=9 \
         SLURM_STEP_ID=0 SLURM_RESTART_COUNT=1",
    ];
    launchers.map(|variables| variables.replace(' ', "\n").into_bytes()).into()
}

#[test]
fn every_start_of_every_seed_is_survived() {
    for (parse, seeds) in [(wire as fn(&[u8]), wire_seeds()), (variables, variables_seeds())] {
        seeds.iter().for_each(|seed| (0..=seed.len()).for_each(|len| parse(&seed[..len])));
    }
}
