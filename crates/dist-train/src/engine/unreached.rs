//! Parameters that get no gradient: an error if they are trained, and a warning if they are
//! optional.

use dist_core::{Result, Role};

use super::Engine;
use crate::device::Transport;
use crate::layout::parameter_error;
use crate::warning::{list, warn};

/// The updates after which an optional parameter that has had none is reported.
pub(super) const PATIENCE: u64 = 100;

impl<D: Transport> Engine<D> {
    /// `reached` has, for each parameter, how many micro-batches gave it a gradient.
    pub(super) fn require_reached(&self, reached: &[i64]) -> Result<()> {
        let parameters = self.layout.parameters.iter().zip(reached);
        let trained = parameters.filter(|(it, _)| it.settings.role == Role::Trained);
        let missed = trained.clone().filter(|(_, reached)| **reached == 0).map(|(it, _)| it.name());
        let missed = Vec::from_iter(missed);
        let [first, others @ ..] = &missed[..] else { return Ok(()) };
        let others =
            if others.is_empty() { String::new() } else { format!(", nor did {}", list(others)) };
        let reason = format_args!(
            "it got no gradient on any rank{others}, which makes {} of the {} that are trained. If \
             the model uses such a parameter, an operation with no backward pass or a detach cuts \
             its gradient. If it does not, declare it frozen or optional",
            missed.len(),
            trained.count(),
        );
        Err(parameter_error(first, reason))
    }

    /// Returns the names of the optional parameters that no step has updated yet, counting the
    /// steps before a resume too.
    pub fn never_updated(&self) -> Vec<&str> {
        let parameters = self.layout.parameters.iter().zip(self.optimizer.counts());
        let idle =
            parameters.filter(|(it, count)| it.settings.role == Role::Optional && **count == 0);
        idle.map(|(it, _)| it.name()).collect()
    }

    pub(super) fn warn_of_never_updated(&self) {
        let names = self.never_updated();
        if !names.is_empty() && self.mesh.world.rank() == 0 {
            warn(format_args!(
                "{} of the optional parameters got no gradient in {} updates: {}. If the model uses \
                 them, their gradient is cut",
                names.len(),
                self.progress.updates,
                list(&names),
            ));
        }
    }
}

/// A run that is too short for the usual warning gets it at its end.
impl<D: Transport> Drop for Engine<D> {
    fn drop(&mut self) {
        if (1..PATIENCE).contains(&self.progress.updates) {
            self.warn_of_never_updated();
        }
    }
}
