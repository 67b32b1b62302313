//! The ways to make a group.

use crate::{Error, Group, Options, Result};

impl Group {
    /// The group that this process's launcher describes, or a group of one if there is none.
    pub fn from_env(options: &Options) -> Result<Self> {
        if std::env::var_os("RANK").is_some() {
            return Err(Error::invalid("from_env", "only the memory back end is built so far"));
        }
        Ok(in_process(1, options)?.remove(0))
    }
}

pub(crate) fn in_process(size: usize, options: &Options) -> Result<Vec<Group>> {
    crate::post_office::groups(size, options.timeout)
}
