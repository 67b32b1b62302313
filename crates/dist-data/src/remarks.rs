//! What happened to records that the user must hear of, with how often and where first.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::summary::{DataSummary, Dropped, counted};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Remark {
    NoText,
    NoCompletion,
    NoLoss,
    AboveHeader,
    RepeatedHeader,
    NoPrompt,
    ToolsAsText,
    MessageLeftOut,
}

/// Where a record is.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Place {
    /// The number of its file among those that are read.
    pub(crate) file: usize,
    /// Its line, or in parquet its row, from 1.
    pub(crate) line: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Remarks(BTreeMap<Remark, (usize, Place)>);

impl Remarks {
    pub(crate) fn add(&mut self, remark: Remark, place: Place) {
        self.0.entry(remark).or_insert((0, place)).0 += 1;
    }

    pub(crate) fn report(&self, summary: &mut DataSummary, describe: impl Fn(Place) -> String) {
        for (remark, &(records, first)) in &self.0 {
            let first = describe(first);
            let (is_dropped, reason) = match remark {
                Remark::NoText => (true, "it has no text"),
                Remark::NoCompletion => (true, "its completion is empty"),
                Remark::NoLoss => (true, "it has no assistant's token to learn"),
                Remark::AboveHeader => (true, "it is a title above the header"),
                Remark::RepeatedHeader => (true, "it repeats the header"),
                Remark::NoPrompt => (false, "the prompt is empty"),
                Remark::ToolsAsText => {
                    (false, "the chat template has no form for tools, so they are written as JSON")
                }
                Remark::MessageLeftOut => (false, "the chat template leaves out a message's text"),
            };
            if is_dropped {
                summary.dropped.push(Dropped { records, reason: reason.into(), first });
            } else {
                let records = counted(records, "record");
                summary.notes.push(format!("in {records}, first at {first}, {reason}"));
            }
        }
    }
}
