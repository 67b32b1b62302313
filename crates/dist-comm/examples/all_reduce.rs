//! Sums a value over the ranks of a job, on the back end that the argument names (default: auto).
//!
//! ```sh
//! cargo build -p dist-comm --example all_reduce
//! distkit run -n 4 -- target/debug/examples/all_reduce tcp    # or torchrun, mpirun or srun
//! ```
//!
//! With no launcher, it is a group of one.

use dist_comm::{Backend, Group, ReduceOp, Result};

fn main() -> Result<()> {
    let backend = std::env::args().nth(1).map_or(Ok(Backend::Auto), |name| name.parse())?;
    let group = Group::from_env(&backend.into())?;
    let mut values = [group.rank() as f32, 1.0];
    group.all_reduce(&mut values, ReduceOp::Sum)?;
    println!("{group:?}: the sums are {values:?}");
    Ok(())
}
