use std::sync::atomic::{AtomicUsize, Ordering};

use dist_core::{BufferPool, Error, ThreadPool};

#[test]
fn buffers_are_aligned_and_return_on_drop() {
    let pool = BufferPool::new(1 << 20);
    let address = pool.take::<f32>(1000).unwrap().as_ptr().addr();
    let again = pool.zeros::<u64>(500).unwrap();
    assert_eq!((address % 64, again.as_ptr().addr()), (0, address));
    assert_eq!(*again, [0; 500]);
    let stats = pool.stats();
    assert_eq!(
        (stats.allocations, stats.reuses, stats.idle_bytes, stats.lent_bytes),
        (1, 1, 0, 4096)
    );
}

#[test]
fn the_pool_keeps_no_more_than_its_cap_and_clears() {
    let pool = BufferPool::new(10_000);
    drop((0..5).map(|_| pool.take::<u8>(4096).unwrap()).collect::<Vec<_>>());
    assert_eq!((pool.stats().idle_bytes, pool.stats().peak_lent_bytes), (8192, 5 * 4096));
    pool.clear();
    assert_eq!(pool.stats().idle_bytes, 0);
    let mut survivor = pool.take::<u8>(4096).unwrap();
    assert_eq!(pool.stats().allocations, 6);
    drop(pool);
    survivor.fill(1);
}

#[test]
fn sizes_that_vary_do_not_each_leave_their_buffers() {
    let pool = BufferPool::default();
    let longest = 4000;
    for round in 0..300 {
        let tokens = 50 + dist_core::RandomKey::new(1).below(round, longest - 50) as usize;
        let widths = [576, 960, 1536].into_iter().cycle().take(30);
        drop(Vec::from_iter(widths.map(|width| pool.take::<u8>(tokens * width).unwrap())));
    }
    let needed = 10 * (576 + 960 + 1536) * longest as usize;
    assert!(pool.stats().idle_bytes < 2 * needed, "{:?} for {needed}", pool.stats());
}

#[test]
fn threads_never_share_a_buffer() {
    let pool = BufferPool::default();
    std::thread::scope(|scope| {
        for thread in 0..4u32 {
            let pool = &pool;
            scope.spawn(move || {
                for _ in 0..200 {
                    let mut buffer = pool.take::<u32>(256).unwrap();
                    buffer.fill(thread);
                    std::thread::yield_now();
                    assert_eq!(*buffer, [thread; 256]);
                }
            });
        }
    });
    let stats = pool.stats();
    assert!(stats.allocations <= 4 && stats.allocations + stats.reuses == 800, "{stats:?}");
}

#[test]
fn an_impossible_buffer_is_an_error() {
    for len in [usize::MAX, 1 << 55] {
        assert!(matches!(BufferPool::default().take::<f64>(len), Err(Error::OutOfMemory { .. })));
    }
}

#[test]
fn a_thread_pool_runs_closures_on_its_own_threads() {
    let pool = ThreadPool::new(3).unwrap();
    assert_eq!(pool.run(rayon::current_num_threads), 3);
    let total = AtomicUsize::new(0);
    pool.for_each(1..=100, |item| _ = total.fetch_add(item, Ordering::Relaxed));
    assert_eq!(total.into_inner(), 5050);
    assert_eq!((pool.stats().calls, pool.stats().tasks), (2, 101));
    let failed = pool.try_for_each(0..9, |item| Error::expect_equal("item", item == 4, false));
    assert_eq!(failed.unwrap_err().to_string(), "item: expected true, got false");
    assert_eq!(ThreadPool::new(0).unwrap_err().to_string(), "threads: expected 1 to 1024, got 0");
}
