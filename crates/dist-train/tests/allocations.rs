//! A steady step allocates nothing of a tensor's size. The allocator is the whole process's, so
//! this test has a binary to itself.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use dist_comm::{Backend, run_ranks};
use dist_core::{BufferPool, Result, Tensor};
use dist_nn::{CrossEntropy, Gpt};
use dist_train::{Config, Dataset, Mesh, Trainer};

/// Half of `gpt-tiny`'s smallest matrix, and an eighth of its smallest activation.
const TENSOR_SIZED: usize = 16 << 10;

static LARGE: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: every request goes to the system allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LARGE.fetch_add(usize::from(layout.size() >= TENSOR_SIZED), SeqCst);
        // SAFETY: the caller's guarantees are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

struct Zeros;

impl Dataset for Zeros {
    fn inputs(&self, samples: &[usize], pool: &BufferPool) -> Result<Vec<Tensor>> {
        Ok(vec![Tensor::zeros::<u32>(pool, &[samples.len(), 64])?])
    }

    fn targets(&self, samples: &[usize], pool: &BufferPool) -> Result<Vec<Tensor>> {
        self.inputs(samples, pool)
    }
}

#[test]
fn a_steady_step_of_gpt_tiny_allocates_no_tensor() {
    let counts = run_ranks(2, &Backend::Shm.into(), |group| -> Result<_> {
        let mut config = Config::default();
        config.threads = 1;
        let mut trainer = Trainer::<f32>::new(Mesh::new(&group, &config)?, Gpt::tiny().layers()?)?;
        let mut large_after_a_step = || -> Result<usize> {
            trainer.step(&Zeros, &[0; 32], &CrossEntropy)?;
            group.barrier()?;
            Ok(LARGE.load(SeqCst))
        };
        Ok([large_after_a_step()?, large_after_a_step()?, large_after_a_step()?])
    });
    let [first, _, third] = counts.unwrap()[0];
    assert!(first > 0, "the first step fills the pool");
    assert_eq!(third, first);
}
