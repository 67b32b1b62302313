//! The three trainers. Each turns one kind of model into blocks, and its data and loss into an
//! objective, and leaves the rest to the engine.

mod boundary;
mod data_parallel;
mod gather;
mod holding;
mod layers;
mod lone_collective;
mod mirror;
mod repeats;
mod segment;
mod segment_block;
mod segmented;
mod task;
mod trainer;
mod whole_model;

pub use self::data_parallel::DataParallel;
pub use self::segment::{
    Backward, DeviceBackward, DeviceSegment, GradientSink, Segment, WeightCopy,
};
pub use self::segmented::Segmented;
pub use self::task::Task;
pub use self::trainer::Trainer;
pub use self::whole_model::MicroBatch;

/// The methods that each front passes straight on to its field `engine`, which computes in `$real`.
macro_rules! engine_methods {
    ($real:ty) => {
        /// Collective: compresses gradients with a codec of your own, in place of the configured
        /// one. It fails with ZeRO-2 or ZeRO-3, tensor parallelism or parameter servers.
        #[cfg(feature = "compress")]
        pub fn with_codec(mut self, codec: dist_compress::PayloadCodec<$real>) -> Result<Self> {
            self.engine.set_codec(codec).map(|()| self)
        }

        /// Returns the number of steps so far, the skipped ones and those before a resume included.
        pub fn steps(&self) -> u64 {
            self.engine.steps()
        }

        /// Returns the number of steps that updated the weights, which the learning-rate schedule
        /// counts. Skipped steps are left out.
        pub fn updates(&self) -> u64 {
            self.engine.updates()
        }

        /// Returns the names of the optional parameters that no step has updated yet. Rank 0 warns
        /// of them after 100 updates, or at the end of a shorter run.
        pub fn never_updated(&self) -> Vec<&str> {
            self.engine.never_updated()
        }

        /// Returns the time, traffic and activation memory that this rank's steps have cost. What a
        /// framework's autograd graph holds is not counted among the activations.
        pub fn stats(&self) -> crate::stats::Stats {
            self.engine.stats()
        }

        /// Returns the profiler that times the parts of a step. It starts switched off.
        pub fn profiler(&self) -> &dist_core::Profiler {
            self.engine.profiler()
        }
    };
}
use engine_methods;
