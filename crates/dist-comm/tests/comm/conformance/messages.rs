use dist_comm::{Group, Result};

use super::{assert_same, lengths, values};

/// Long enough to wait for its receive, and to overfill a transport's buffers.
const LONG: usize = 400_000;

pub(crate) fn run(group: &Group) -> Result<()> {
    let (rank, size) = (group.rank(), group.size());
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);

    for len in lengths(group).into_iter().chain([LONG]) {
        let mut received = vec![0; len];
        group.send_recv(&values(rank, len), next, &mut received, previous, 1)?;
        assert_same("send_recv", &received, &values(previous, len));
    }

    // Tags are received backwards, and the two messages of each tag in order.
    let message = |rank: usize, tag: u32, turn: usize| {
        values(rank + 10 * tag as usize + 100 * turn, [3, LONG, 2_000][(tag as usize + turn) % 3])
    };
    let order = || (0..3).flat_map(|tag| [(tag, 0), (tag, 1)]);
    let sends: Vec<_> =
        order().map(|(tag, turn)| group.start_send(message(rank, tag, turn), next, tag)).collect();
    for (tag, turn) in order() {
        let expected = message(previous, 2 - tag, turn);
        let mut received = vec![0; expected.len()];
        group.recv(&mut received, previous, 2 - tag)?;
        assert_same("recv in another order of tags", &received, &expected);
    }
    for (sent, (tag, turn)) in sends.into_iter().zip(order()) {
        assert_same("the buffer of a send", &sent.wait()?, &message(rank, tag, turn));
    }

    // A receive that nobody waits for lets a blocking send finish.
    let receive = group.start_recv(vec![0; LONG], previous, 7);
    group.send(&values(rank, LONG), next, 7)?;
    assert_same("start_recv", &receive.wait()?, &values(previous, LONG));

    // A send that nobody waits for goes on while its rank is in a collective.
    let sent = (rank == 0).then(|| group.start_send(values(0, LONG), size - 1, 8));
    if rank == size - 1 {
        let mut received = vec![0; LONG];
        group.recv(&mut received, 0, 8)?;
        assert_same("a send beside a barrier", &received, &values(0, LONG));
    }
    group.barrier()?;
    sent.map_or(Ok(()), |sent| sent.wait().map(drop))
}
