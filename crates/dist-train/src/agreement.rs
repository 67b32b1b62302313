//! Checks that two descriptions are of the same thing, and names the first difference.

use std::collections::BTreeMap;

use dist_comm::Group;
use dist_core::{Error, Result};

/// Named facts, such as a model's parameters with their shapes.
pub(crate) type Description = BTreeMap<String, String>;

/// The first name at which the two differ, and what each says of it.
pub(crate) fn difference<'a>(
    one: &'a Description,
    other: &'a Description,
) -> Option<(&'a str, [&'a str; 2])> {
    let name =
        one.keys().chain(other.keys()).filter(|&name| one.get(name) != other.get(name)).min()?;
    Some((name, [one, other].map(|side| side.get(name).map_or("absent", String::as_str))))
}

/// Collective: fails on every rank unless all describe their `subject` alike.
pub(crate) fn same_everywhere(group: &Group, subject: &str, mine: &Description) -> Result<()> {
    let mine = serde_json::to_vec(mine).map_err(Error::external)?;
    // Comparing with rank 0 first keeps the usual case to one copy, however many ranks there are.
    let mut len = [mine.len() as u64];
    group.broadcast(&mut len, 0)?;
    let mut first = mine.clone();
    first.resize(len[0] as usize, 0);
    group.broadcast(&mut first, 0)?;
    let all = group.all_gather_vecs(if mine == first { &[][..] } else { &mine })?;
    let Some(rank) = all.iter().position(|json| !json.is_empty()) else { return Ok(()) };
    let parse = |json| serde_json::from_slice::<Description>(json).map_err(Error::external);
    let (first, other) = (parse(&first)?, parse(&all[rank])?);
    let (name, [here, there]) = difference(&first, &other).unwrap_or_default();
    let reason = format_args!("`{name}` is {here} on rank 0 and {there} on rank {rank}");
    Err(Error::invalid(format_args!("the ranks have different {subject}"), reason))
}
