//! The gradient check: does the loss change as its gradient says?
//!
//! candle's graph cannot show where a gradient is cut, because an operation with no backward pass
//! gives a result that looks like any constant. So the check moves the weights a little, runs the
//! forward pass again, and compares. It then puts every weight back, bit for bit.
//!
//! | word | meaning |
//! |---|---|
//! | leaf | a tensor whose gradient is checked: a trained weight, or a segment's input |
//! | point | values for all the leaves, near their own, at which the gradient is taken |
//! | trial | one forward pass, at a point or a small step from it |

mod graph;
mod report;
mod trials;

use std::io::Write;

use candle_core::{Tensor, Var};
use dist_core::{Error, Result};

use self::trials::{Comparison, Point, Trials};
use crate::pass;

/// The points at which a fault must show. One may lie on a kink or a jump of the loss by chance.
const POINTS: u64 = 3;

pub(crate) struct Leaf {
    pub(crate) name: String,
    pub(crate) var: Var,
}

/// Runs the forward pass with the same samples and seed each time, and returns its outputs.
pub(crate) type Forward<'a> = &'a mut dyn FnMut() -> Result<Vec<Tensor>>;

enum Finding {
    Nothing,
    /// Two passes with the same weights differ, so no difference proves anything.
    Random,
    /// The outputs depend on these leaves, which get no gradient.
    Unreached(Vec<usize>),
    /// The gradient is wrong by this share, up to the leaf `last`. It is right from `next` on.
    Wrong {
        share: f64,
        last: usize,
        next: Option<usize>,
    },
}

/// Fails if the gradient of `forward` for `leaves` is cut. `subject` is what errors call it.
pub(crate) fn run(subject: &str, leaves: &[Leaf], forward: Forward<'_>) -> Result<()> {
    if leaves.is_empty() {
        return Ok(());
    }
    let mut trials = Trials::new(leaves, forward)?;
    let finding = search(&mut trials);
    pass::forget_stopped();
    trials.put_back()?;
    let reason = match finding {
        Ok(Finding::Nothing) => return Ok(()),
        Ok(Finding::Unreached(unreached)) => report::unreached(leaves, &unreached),
        Ok(Finding::Wrong { share, last, next }) => {
            report::wrong(share, &leaves[last], next.map(|next| &leaves[next]))
        }
        Ok(Finding::Random) => return warn(&report::not_checked(subject, report::RANDOM)),
        // The real pass has succeeded, so this is no reason to end the run.
        Err(error) => {
            let cause = format!("it failed when it ran again with other weights: {error}");
            return warn(&report::not_checked(subject, &cause));
        }
    };
    Err(Error::invalid(format_args!("the gradient of {subject} is cut"), reason))
}

fn warn(text: &str) -> Result<()> {
    // Unlike `eprintln!`, this does not panic if nothing is reading.
    writeln!(std::io::stderr(), "warning: {text}").ok();
    Ok(())
}

fn search(trials: &mut Trials<'_>) -> Result<Finding> {
    for number in 0..POINTS {
        let point = trials.visit(number)?;
        if !point.is_finite() {
            return Err(Error::external("its outputs or its gradient were not finite"));
        }
        if !trials.repeats(&point)? {
            return Ok(Finding::Random);
        }
        if number == 0 && point.has_max_pool {
            warn(report::MAX_POOL)?;
        }
        let is_last = number + 1 == POINTS;
        if trials.matter(&point, &point.unreached)? && trials.repeats(&point)? {
            if is_last {
                return Ok(Finding::Unreached(point.unreached));
            }
        } else if let Comparison::Off(share) = trials.test(&point, &point.order)? {
            if is_last {
                return locate(trials, &point, share);
            }
        } else {
            break;
        }
    }
    Ok(Finding::Nothing)
}

/// A cut spoils the gradients of what comes before it, so halving finds the last leaf before one.
fn locate(trials: &mut Trials<'_>, point: &Point, share: f64) -> Result<Finding> {
    let mut suspects = 0..point.order.len();
    while suspects.len() > 1 {
        let middle = suspects.start + suspects.len() / 2;
        match trials.test(point, &point.order[middle..suspects.end])? {
            Comparison::Agrees => suspects.end = middle,
            Comparison::Off(_) | Comparison::Unclear => suspects.start = middle,
        }
    }
    let next = point.order.get(suspects.end).copied();
    Ok(Finding::Wrong { share, last: point.order[suspects.start], next })
}
