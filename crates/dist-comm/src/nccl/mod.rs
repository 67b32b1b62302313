//! The NCCL back end: collectives between NVIDIA GPUs.
//!
//! ```no_run
//! use dist_comm::nccl::DeviceGroup;
//! use dist_comm::nccl::cudarc::driver::CudaContext;
//! use dist_comm::{Backend, Group, ReduceOp};
//!
//! let group = Group::from_env(&Backend::Nccl.into())?;
//! let gpus = DeviceGroup::new(&group)?;
//! let stream = CudaContext::new(gpus.ordinal())?.default_stream();
//! let mut values = stream.clone_htod(&[1.0f32; 4])?;
//! gpus.all_reduce(&mut values, ReduceOp::Sum, &stream)?;
//! assert_eq!(stream.clone_dtoh(&values)?, [group.size() as f32; 4]);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! It builds with no CUDA installed, and loads the driver and `libnccl.so.2` (2.27 or later) when a
//! group is made. The [`Group`](crate::Group) works on slices as on any back end, by copying them
//! to the GPU and back.
//!
//! It has run only with all ranks sharing one GPU, never between GPUs or between hosts.

mod api;
mod communicator;
mod device;
mod gpu;
mod group;
mod lent;
mod messages;
mod settings;
mod staged;
mod through_host;
mod turns;
mod uneven;

/// The crate whose buffers and streams [`DeviceGroup`] takes. It is the version that candle uses.
pub use cudarc;

pub use self::device::DeviceGroup;
pub(crate) use self::group::Nccl;
