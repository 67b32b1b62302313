//! Which of Slurm's processes are ranks, and its compressed lists. Neither list is ever expanded,
//! so a huge one costs nothing.

use super::variables::{Result, Variables};
use crate::os;

/// Above it are the batch script, `salloc`'s shell and the step that adopts `ssh` logins. Slurm
/// prints these as large numbers or as negative ones.
const MAX_NORMAL_STEP: i64 = 0xffff_fff0;

/// Slurm tells a batch script and an interactive shell too that they are task 0 of many, though no
/// other task runs this program. A step of one task is free to start its own ranks.
pub(super) fn is_one_of_several_tasks(variables: &Variables) -> Result<bool> {
    if !variables.is_set("SLURM_PROCID") {
        return Ok(false);
    }
    let is_special = |id: i64| !(0..=MAX_NORMAL_STEP).contains(&id);
    let is_outside_a_step = match variables.text("SLURM_STEP_ID")? {
        Some(id) => id.trim().parse().is_ok_and(is_special),
        // A script may well use ENVIRONMENT for something of its own.
        None => {
            variables.is_set("SLURM_TASK_PID")
                || variables.text("ENVIRONMENT")?.as_deref() == Some("BATCH")
        }
    };
    let is_first = variables.text("SLURM_PROCID")?.as_deref() == Some("0");
    let is_only = variables.text(size_variable(variables))?.as_deref() == Some("1");
    Ok(!(is_outside_a_step || is_first && (is_only || was_typed_into_a_shell(variables)?)))
}

pub(super) fn size_variable(variables: &Variables) -> &'static str {
    variables.first_set(&["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"])
}

/// `srun -n 4 --pty bash` and `srun -n 4 --pty PROGRAM` set the same variables. But an interactive
/// shell gives each command a process group of its own, while a script stays in the task's.
fn was_typed_into_a_shell(variables: &Variables) -> Result<bool> {
    if !variables.is_set("SLURM_PTY_PORT") {
        return Ok(false);
    }
    let Some(task) = variables.number("SLURM_TASK_PID", 0..=usize::MAX)? else { return Ok(true) };
    // A step that is started from such a shell inherits the variable, but has no terminal.
    let input = std::fs::read_link(format!("/proc/{task}/fd/0"));
    let has_no_terminal = input.is_ok_and(|input| !input.starts_with("/dev/pts"));
    Ok(!has_no_terminal && os::process_group().is_some_and(|group| group as usize != task))
}

/// The entry for `node` in a list such as `2(x3),1`, which stands for `2,2,2,1`.
pub(super) fn tasks_on_node(list: &str, node: usize) -> Option<usize> {
    let mut nodes_to_skip = node;
    for run in list.split(',') {
        let (tasks, nodes) = match run.split_once("(x") {
            Some((tasks, rest)) => (tasks, rest.strip_suffix(')')?.parse().ok()?),
            None => (run, 1),
        };
        let tasks = tasks.parse().ok().filter(|&tasks| tasks > 0)?;
        match nodes_to_skip.checked_sub(nodes) {
            Some(rest) => nodes_to_skip = rest,
            None => return Some(tasks),
        }
    }
    None
}

/// The first host of a list such as `n[01-03,07],gpu5` or `rack[1-2]n[08-11]`.
pub(super) fn first_host(list: &str) -> Option<String> {
    let mut host = String::new();
    let mut rest = list;
    loop {
        let plain = rest.find(['[', ',']).unwrap_or(rest.len());
        host.push_str(&rest[..plain]);
        let Some(bracketed) = rest[plain..].strip_prefix('[') else { break };
        let (ranges, after) = bracketed.split_once(']')?;
        let is_number = |text: &str| !text.is_empty() && text.bytes().all(|b| b.is_ascii_digit());
        if !ranges.split([',', '-']).all(is_number) {
            return None;
        }
        host.push_str(ranges.split([',', '-']).next()?);
        rest = after;
    }
    let is_name = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
    (!host.is_empty() && host.chars().all(is_name)).then_some(host)
}

/// A port below Linux's ephemeral range that differs between neighbouring jobs and steps.
pub(super) fn step_port(job: usize, step: usize) -> u16 {
    const FIRST: usize = 20_000;
    const COUNT: usize = 9_000;
    const STRIDE: usize = 61;
    (FIRST + (job % COUNT * STRIDE + step % COUNT) % COUNT) as u16
}
