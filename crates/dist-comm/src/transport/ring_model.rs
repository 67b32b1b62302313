//! The ring under loom, which tries the interleavings and reorderings of its two sides. A lost
//! wake-up shows as a deadlock, since nothing here times out, and a data race as a causality error.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicU64, fence};
use loom::sync::{Condvar, Mutex};

use super::ring::{Area, LINE, Memory, Moved, Reader, Word, Writer};

const CELLS: usize = 4;
const BULK_LINES: usize = 2;

struct Model {
    words: [AtomicU64; CELLS + 3],
    lines: [UnsafeCell<[u8; LINE]>; CELLS + BULK_LINES],
    /// Drops the stamps' ordering, to show that the model notices.
    relaxed: bool,
}

impl Model {
    fn word(&self, word: Word) -> &AtomicU64 {
        &self.words[match word {
            Word::Stamp(cell) => cell,
            Word::Released => CELLS,
            Word::ReaderAsleep => CELLS + 1,
            Word::WriterAsleep => CELLS + 2,
        }]
    }

    fn byte(&self, area: Area, offset: usize) -> (&UnsafeCell<[u8; LINE]>, usize) {
        match area {
            Area::Cell(cell) => (&self.lines[cell], offset),
            Area::Bulk => (&self.lines[CELLS + offset / LINE], offset % LINE),
        }
    }
}

// SAFETY: loom runs one thread at a time, and reports the accesses that would race.
unsafe impl Sync for Model {}

impl Memory for Arc<Model> {
    const CELLS: usize = CELLS;

    fn bulk_bytes(&self) -> usize {
        BULK_LINES * LINE
    }

    fn load(&self, word: Word, order: Ordering) -> u64 {
        self.word(word).load(order)
    }

    fn store(&self, word: Word, value: u64, order: Ordering) {
        self.word(word).store(value, if self.relaxed { Ordering::Relaxed } else { order });
    }

    fn swap(&self, word: Word, value: u64) -> u64 {
        self.word(word).swap(value, Ordering::Relaxed)
    }

    fn fence(&self) {
        fence(Ordering::SeqCst);
    }

    unsafe fn write(&self, area: Area, offset: usize, bytes: &[u8]) {
        for (index, &value) in bytes.iter().enumerate() {
            let (line, at) = self.byte(area, offset + index);
            // SAFETY: loom has checked the access.
            line.with_mut(|line| unsafe { (*line)[at] = value });
        }
    }

    unsafe fn read(&self, area: Area, bytes: Range<usize>, visit: impl FnOnce(&[u8])) {
        let bytes = bytes.map(|offset| self.byte(area, offset));
        // SAFETY: loom has checked the access.
        visit(
            &bytes.map(|(line, at)| line.with(|line| unsafe { (*line)[at] })).collect::<Vec<_>>(),
        );
    }
}

/// A link's socket: a ring stays until it is heard.
#[derive(Default)]
struct Bell(Mutex<bool>, Condvar);

impl Bell {
    fn ring(&self) {
        *self.0.lock().unwrap() = true;
        self.1.notify_one();
    }

    fn wait(&self) {
        let mut rung = self.0.lock().unwrap();
        while !std::mem::take(&mut *rung) {
            rung = self.1.wait(rung).unwrap();
        }
    }
}

/// Attempts and sleeps as a link's user does, until something moves.
fn persist<S>(
    side: &mut S,
    [own, other]: [&Bell; 2],
    set_asleep: fn(&S, bool),
    mut attempt: impl FnMut(&mut S) -> Moved,
) -> usize {
    let mut moved = attempt(side);
    while moved.bytes == 0 {
        set_asleep(side, true);
        moved = attempt(side);
        if moved.bytes == 0 {
            own.wait();
        }
        set_asleep(side, false);
    }
    if moved.wake {
        other.ring();
    }
    moved.bytes
}

/// Sends messages of one byte of head and these bodies.
fn check(bodies: &'static [usize], relaxed: bool) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = builder.preemption_bound.or(Some(3));
    builder.check(move || {
        let words = std::array::from_fn(|_| AtomicU64::new(0));
        let model =
            Arc::new(Model { words, lines: std::array::from_fn(|_| [0; LINE].into()), relaxed });
        // SAFETY: these are its only writer and reader.
        let (mut writer, mut reader) = unsafe { (Writer::new(model.clone()), Reader::new(model)) };
        let bells = Arc::<[Bell; 2]>::default();
        let stream: Vec<u8> =
            (1..=u8::MAX).cycle().take(bodies.iter().sum::<usize>() + bodies.len()).collect();

        let (sent, their_bells) = (stream.clone(), bells.clone());
        loom::thread::spawn(move || {
            let (mut start, mut done) = (0, 0);
            for body in bodies {
                let end = start + 1 + body;
                while done < end {
                    let (head, body) = sent[done..end].split_at(usize::from(done == start));
                    let bells = [&their_bells[0], &their_bells[1]];
                    done +=
                        persist(&mut writer, bells, Writer::set_asleep, |it| it.write(head, body));
                }
                start = end;
            }
        });
        let mut received = Vec::new();
        while received.len() < stream.len() {
            let read = |reader: &mut Reader<_>| {
                reader.read(usize::MAX, |it| received.extend_from_slice(it))
            };
            persist(&mut reader, [&bells[1], &bells[0]], Reader::set_asleep, read);
        }
        assert_eq!(received, stream);
    });
}

#[test]
fn short_messages_wrap_round_the_cells() {
    check(&[0, 55, 1, 2, 3], false);
}

#[test]
fn long_messages_wrap_round_the_bulk() {
    check(&[56, 2 * LINE + 1], false);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn the_model_notices_a_missing_release() {
    check(&[1], true);
}
