//! The pods of a Kubeflow job. Kubeflow starts one process in each, and gives it the `PET_`
//! variables, which are the options of the torchrun that it expects there.

use super::launchers::{DEFAULT_PORT, address};
use super::variables::{Result, VariableError, Variables};
use super::{Environment, Launcher, MAX_RANKS};

/// Whether `RANK` and `WORLD_SIZE` are the ones that a `PyTorchJob` gives to a whole pod, and not
/// those of a launcher inside it. Its `WORLD_SIZE` counts the ranks that torchrun would start.
pub(super) fn set_the_rank(variables: &Variables) -> bool {
    let number = |name| variables.number(name, 0..=MAX_RANKS).ok().flatten();
    let Some(pods) = number("PET_NNODES") else { return false };
    // It may also be a word, such as "auto".
    let ranks_per_pod = number("PET_NPROC_PER_NODE").unwrap_or(1);
    !variables.is_set("LOCAL_RANK")
        && number("RANK").is_some_and(|rank| number("PET_NODE_RANK") == Some(rank))
        && number("WORLD_SIZE").is_some_and(|size| [pods, pods * ranks_per_pod].contains(&size))
}

/// Each pod is one rank.
pub(super) fn pod(variables: &Variables) -> Result<Environment> {
    let pods = pod_count(variables)?;
    if pods == 1 {
        return Ok(Environment::bare(None, 0, 1));
    }
    let missing = |name| {
        let why = format_args!(
            "PET_NNODES says that the job has {pods} pods: give the job a master replica, or run \
             the program under `torchrun --no-python`"
        );
        VariableError::missing(name, why)
    };
    let rank = variables.number("PET_NODE_RANK", 0..=pods - 1)?;
    let rank = rank.ok_or_else(|| missing("PET_NODE_RANK"))?;
    let host_variable = variables.first_set(&["PET_MASTER_ADDR", "MASTER_ADDR"]);
    let host = variables.text(host_variable)?.ok_or_else(|| missing(host_variable))?;
    let port_variable = variables.first_set(&["DISTKIT_PORT", "PET_MASTER_PORT", "MASTER_PORT"]);
    let port = variables.port(port_variable)?.unwrap_or(DEFAULT_PORT);
    Ok(Environment {
        local_rank: Some(0),
        local_size: Some(1),
        node: Some(rank),
        master: address(host_variable, host, port)?,
        ..Environment::bare(Some(Launcher::Kubeflow), rank, pods)
    })
}

/// An elastic job gives `MIN:MAX`, and leaves the numbering of its pods to torchrun.
fn pod_count(variables: &Variables) -> Result<usize> {
    let text = variables.text("PET_NNODES")?.unwrap_or_default();
    let (least, most) = text.split_once(':').unwrap_or((&text, &text));
    let count = least.trim().parse().ok();
    count.filter(|count| least == most && (1..=MAX_RANKS).contains(count)).ok_or_else(|| {
        let expected = "a fixed number of pods; an elastic job needs `torchrun --no-python`";
        VariableError::wrong("PET_NNODES", &text, expected)
    })
}
