use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, Result};

/// The ranks that save and resume together.
#[derive(Clone)]
pub(super) enum Team {
    Alone,
    #[cfg(feature = "comm")]
    Group(dist_comm::Group),
}

impl Team {
    pub(super) fn rank(&self) -> usize {
        match self {
            Self::Alone => 0,
            #[cfg(feature = "comm")]
            Self::Group(group) => group.rank(),
        }
    }

    pub(super) fn size(&self) -> usize {
        match self {
            Self::Alone => 1,
            #[cfg(feature = "comm")]
            Self::Group(group) => group.size(),
        }
    }

    fn exchange(&self, mine: Vec<u8>) -> Result<Vec<Vec<u8>>> {
        match self {
            #[cfg(feature = "comm")]
            Self::Group(group) if group.size() > 1 => Ok(group.all_gather_vecs(&mine)?),
            _ => Ok(vec![mine]),
        }
    }

    /// Every rank's message, or an error on every rank if any of them has one.
    pub(super) fn agree(&self, outcome: Result<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        let (mut message, failure) = match outcome {
            Ok(message) => (message, None),
            Err(error) => (error.to_string().into_bytes(), Some(error)),
        };
        message.push(failure.is_some().into());
        let messages = self.exchange(message);
        let mut messages = failure.map_or(messages, Err)?;
        for (rank, message) in messages.iter_mut().enumerate() {
            if message.pop() != Some(0) {
                return Err(Error::Rank { rank, message: String::from_utf8_lossy(message).into() });
            }
        }
        Ok(messages)
    }

    /// [`Team::agree`] on small values.
    pub(super) fn agree_on<T>(&self, outcome: Result<T>) -> Result<Vec<T>>
    where
        T: Serialize + DeserializeOwned,
    {
        let garbled = |error| Error::invalid("agreeing on a checkpoint", error);
        let message = outcome.and_then(|value| serde_json::to_vec(&value).map_err(garbled));
        let messages = self.agree(message)?;
        messages.iter().map(|message| serde_json::from_slice(message).map_err(garbled)).collect()
    }

    /// This rank's own result, or an error on every rank if any of them has one.
    pub(super) fn all_succeed<T>(&self, outcome: Result<T>) -> Result<T> {
        let mut kept = None;
        self.agree_on(outcome.map(|value| kept = Some(value)))?;
        Ok(kept.expect("no rank failed"))
    }
}
