use dist_comm::{Group, ReduceOp};
use dist_core::Result;

/// Collective: returns whether every rank passed `true` for `finite`, which says that its gradients
/// did not overflow. Give the answer to [`LossScaler::update`](crate::LossScaler::update), and all
/// ranks skip a step together.
///
/// ```
/// let answers = dist_comm::run_ranks(2, &Default::default(), |group| {
///     let mut scaler = dist_amp::LossScaler::default();
///     let mut shard = [if group.rank() == 0 { 1.0 } else { f32::INFINITY }];
///     let finite = dist_amp::all_finite(&group, scaler.unscale(&mut shard))?;
///     scaler.update(finite)
/// })?;
/// assert_eq!(answers, [false, false]);
/// # Ok::<(), dist_core::Error>(())
/// ```
pub fn all_finite(group: &Group, finite: bool) -> Result<bool> {
    let mut is_finite = [u8::from(finite)];
    group.all_reduce(&mut is_finite, ReduceOp::Min)?;
    Ok(is_finite == [1])
}
