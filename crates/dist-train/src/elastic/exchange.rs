//! Carries a plan out, and serves what a rank then has to its new trainer.

use std::borrow::Cow;
use std::collections::BTreeMap;

use dist_comm::Group;
use dist_core::state::{Placement, Snapshot, Source, TensorInfo};
use dist_core::{Error, Result};

use super::held::{Held, Part};
use super::plan::{Need, Plan, Segment};

/// The program has sent no message of its own yet, and would hardly choose this tag.
const TAG: u32 = u32::MAX - 1;

/// What one rank has of one step's state.
pub(super) struct Gathered<'a> {
    values: BTreeMap<String, String>,
    tensors: BTreeMap<String, (TensorInfo, Parts<'a>)>,
}

type Parts<'a> = Vec<(Part, Cow<'a, [u8]>)>;

/// Collective. `fresh` is the state of the trainer that has just been built.
pub(super) fn exchange<'a>(
    group: &Group,
    plan: &Plan<'_>,
    held: Option<&'a Held>,
    fresh: &Snapshot<'_>,
) -> Result<Gathered<'a>> {
    let rank = group.rank();
    let held = held.filter(|_| plan.holders.contains(&rank));
    let first = held.filter(|_| plan.holders[0] == rank);
    let values = first.map_or(Ok(Vec::new()), |held| serde_json::to_vec(&held.values));
    let values = group.all_gather_vecs(&values.map_err(Error::external)?)?;
    let values = serde_json::from_slice(&values[plan.holders[0]]).map_err(Error::external)?;
    let mut gathered = Gathered { values, tensors: BTreeMap::new() };

    // All ranks go through the messages in one order, so no two wait for each other.
    for need in &plan.needs {
        let own_bytes = |segment: &Segment| {
            let held = held.expect("the plan names only holders");
            let part = &held.catalogue.0[need.name].parts[segment.part];
            &held.bytes[need.name][segment.part][part.bytes_of(&segment.run, need.entry.dtype)]
        };
        if need.rank != rank {
            let mut own = need.segments.iter().filter(|segment| segment.holder == rank);
            own.try_for_each(|segment| group.send(own_bytes(segment), need.rank, TAG))?;
            continue;
        }
        let Need { entry, part, .. } = *need;
        let bytes = match &need.segments[..] {
            [only] if only.holder == rank => Cow::Borrowed(own_bytes(only)),
            segments => {
                let mut bytes = vec![0; part.run.len() * entry.dtype.size()];
                for segment in segments {
                    let place = &mut bytes[part.bytes_of(&segment.run, entry.dtype)];
                    match segment.holder {
                        holder if holder == rank => place.copy_from_slice(own_bytes(segment)),
                        holder => group.recv(place, holder, TAG)?,
                    }
                }
                Cow::Owned(bytes)
            }
        };
        let info = TensorInfo::new(entry.dtype, entry.shape.clone(), Vec::from_iter(entry.owner));
        let (_, parts) = gathered.tensors.entry(need.name.into()).or_insert((info, Vec::new()));
        parts.push((part.clone(), bytes));
    }
    gathered.add_own_copies(held, fresh);
    Ok(gathered)
}

impl<'a> Gathered<'a> {
    /// Adds the tensors that are this rank's alone, under its new number.
    fn add_own_copies(&mut self, held: Option<&'a Held>, fresh: &Snapshot<'_>) {
        for (name, tensor) in fresh.tensors() {
            let (Placement::PerRank(rank), built) = &tensor.parts[0] else { continue };
            let old =
                held.and_then(|held| Some((held.catalogue.0.get(name)?, &held.bytes[name][0])));
            let (dtype, shape, bytes) = match old {
                Some((entry, bytes)) => (entry.dtype, &entry.shape, Cow::Borrowed(&bytes[..])),
                None => (tensor.dtype, &tensor.shape, Cow::Owned(built.to_vec())),
            };
            let info = TensorInfo::new(dtype, shape.clone(), vec![*rank]);
            let whole = Part::new(&Placement::Replicated, shape);
            self.tensors.insert(name.into(), (info, vec![(whole, bytes)]));
        }
    }
}

impl Source for Gathered<'_> {
    fn value(&self, name: &str) -> Result<Option<String>> {
        Ok(self.values.get(name).cloned())
    }

    fn describe(&self, name: &str) -> Result<Option<TensorInfo>> {
        Ok(self.tensors.get(name).map(|(info, _)| info.clone()))
    }

    fn read(&self, name: &str, placement: &Placement, bytes: &mut [u8]) -> Result<()> {
        let what = format_args!("carrying tensor `{name}` to the new group");
        let found = self.tensors.get(name).and_then(|(info, parts)| {
            let asked = Part::new(placement, &info.shape);
            let (part, values) = parts.iter().find(|(part, _)| part.contains(&asked))?;
            values.get(part.bytes_of(&asked.run, info.dtype))
        });
        let Some(found) = found else {
            let reason = format_args!("the state loads {placement:?}, which it does not save");
            return Err(Error::invalid(what, reason));
        };
        Error::expect_equal(what, found.len(), bytes.len())?;
        bytes.copy_from_slice(found);
        Ok(())
    }
}
