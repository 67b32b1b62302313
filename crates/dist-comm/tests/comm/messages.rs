//! Messages that are long, many, out of order or facing each other.

use std::time::Instant;

use dist_comm::{Backend, Error, Result, run_ranks};

use crate::{BACKENDS, options, promptly};

fn message(rank: usize, tag: usize, len: usize) -> Vec<u64> {
    (0..len).map(|index| (index * 7 + tag * 1_000_003 + rank) as u64).collect()
}

#[test]
fn both_ranks_send_64_mib_before_they_receive() {
    let len = (64 << 20) / size_of::<u64>();
    let messages = [message(0, 0, len), message(1, 0, len)];
    for backend in BACKENDS {
        run_ranks(2, &options(backend), |group| -> Result<()> {
            let (mine, other) = (&messages[group.rank()], 1 - group.rank());
            let sent = group.start_send(mine.clone(), other, 0);
            let mut received = vec![0; len];
            group.recv(&mut received, other, 0)?;
            assert!(received == messages[other]);
            let mut received = sent.wait()?;
            group.send_recv(mine, other, &mut received, other, 0)?;
            assert!(received == messages[other]);
            Ok(())
        })
        .unwrap();
    }
}

#[test]
fn more_short_messages_than_a_receiver_holds_arrive_in_any_tag_order() {
    let (count, len) = (400, 4_000);
    for backend in BACKENDS {
        run_ranks(2, &options(backend), |group| -> Result<()> {
            let (rank, other) = (group.rank(), 1 - group.rank());
            let send = |tag| group.start_send(message(rank, tag, len), other, tag as u32);
            let sends: Vec<_> = (0..count).map(send).collect();
            let mut received = vec![0; len];
            for tag in (0..count).rev() {
                group.recv(&mut received, other, tag as u32)?;
                assert!(received == message(other, tag, len), "tag {tag}");
            }
            sends.into_iter().try_for_each(|sent| sent.wait().map(drop))
        })
        .unwrap();
    }
}

#[test]
fn short_blocking_sends_may_face_each_other_for_ever() {
    let len = (256 << 10) / size_of::<u64>();
    for backend in BACKENDS {
        run_ranks(2, &options(backend), |group| -> Result<()> {
            let (rank, other, mut received) = (group.rank(), 1 - group.rank(), vec![0; len]);
            for turn in 0..50 {
                group.send(&message(rank, turn, len), other, 0)?;
                group.recv(&mut received, other, 0)?;
                assert!(received == message(other, turn, len));
            }
            Ok(())
        })
        .unwrap();
    }
}

#[test]
fn long_blocking_sends_that_face_each_other_are_a_named_deadlock() {
    for backend in BACKENDS {
        promptly(|| {
            let times = run_ranks(2, &options(backend), |group| {
                let start = Instant::now();
                let result = group.send(&vec![0u8; (256 << 10) + 1], 1 - group.rank(), 0);
                assert_eq!(result, Err(Error::Deadlock { ranks: [0, 1] }));
                Result::<_>::Ok(start.elapsed())
            });
            times.unwrap().into_iter().max().unwrap()
        });
    }
}

#[test]
fn sends_are_delivered_although_their_rank_has_finished() {
    for backend in [Backend::Shm, Backend::Tcp] {
        run_ranks(2, &options(backend), |group| -> Result<()> {
            let len = |tag| if tag == 12 { 200_000 } else { 30_000 };
            if group.rank() == 0 {
                (0..13).for_each(|tag| {
                    drop(group.start_send(message(0, tag, len(tag)), 1, tag as u32))
                });
                return Ok(());
            }
            std::thread::sleep(std::time::Duration::from_millis(100));
            (0..13).try_for_each(|tag| {
                let received = group.start_recv(vec![0; len(tag)], 0, tag as u32).wait()?;
                assert!(received == message(0, tag, len(tag)), "tag {tag}");
                Ok(())
            })
        })
        .unwrap();
    }
}

#[test]
fn threads_of_one_rank_exchange_messages_at_once() {
    for backend in BACKENDS {
        run_ranks(3, &options(backend), |group| -> Result<()> {
            let (rank, group) = (group.rank(), &group);
            let (next, previous) = ((rank + 1) % 3, (rank + 2) % 3);
            let shift = move |tag: usize| -> Result<()> {
                for len in [1, 50_000, 300].repeat(8) {
                    let mut received = vec![0; len];
                    group.send_recv(
                        &message(rank, tag, len),
                        next,
                        &mut received,
                        previous,
                        tag as u32,
                    )?;
                    assert!(received == message(previous, tag, len));
                }
                Ok(())
            };
            std::thread::scope(|scope| {
                let threads = [0, 1, 2].map(|tag| scope.spawn(move || shift(tag)));
                threads.into_iter().try_for_each(|thread| thread.join().unwrap())
            })
        })
        .unwrap();
    }
}
