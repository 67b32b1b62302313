//! Slurm's compressed lists. Neither is ever expanded, so a huge one costs nothing.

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
