//! How `cargo xtask fuzz` reaches the launchers' messages. No user's build has this module.
#![cfg_attr(not(fuzzing), allow(unreachable_pub))]

use super::link::Opening;
use super::protocol::{End, Join, Message, Record, State};
use super::{Blame, LaunchError, Order, Report, control, read_as};

/// Takes `bytes` for what another launcher sends, and for what a launcher and its ranks say.
pub fn message(bytes: &[u8]) {
    read_as::<Opening>(bytes);
    read_as::<Message>(bytes);
    read_as::<Order>(bytes);
    read_as::<Report>(bytes);
}

/// Sound inputs of [`message`].
pub fn message_seeds() -> Vec<Vec<u8>> {
    let messages = [
        Message::Join(Box::new(Join {
            id: 7,
            node_rank: 1,
            ranks: 2,
            min_hosts: 2,
            max_hosts: 3,
            encryption: true,
            port: 29500,
            state: State::Waiting { is_done: false },
            record: Record { job: Some(9), ..Record::default() },
        })),
        Message::Ended { rank: 1, end: End::Killed(9) },
        Message::Blames(vec![Blame { rank: 0, culprit: 1 }]),
        Message::Finish(Err(LaunchError::Invalid("no ranks".into()))),
    ];
    messages.iter().map(|message| control::encode(message).unwrap()).collect()
}

#[test]
fn every_start_of_every_seed_is_survived() {
    for seed in message_seeds() {
        (0..=seed.len()).for_each(|len| message(&seed[..len]));
    }
}
