//! The keys of one of a model's JSON files, with errors that name the key.

use dist_core::{Error, Result};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

#[derive(Clone, Debug, Default)]
pub(crate) struct Keys(pub(crate) Map<String, Value>);

impl Keys {
    pub(crate) fn parse(json: &str) -> Result<Self> {
        serde_json::from_str(json).map(Self).map_err(Error::external)
    }

    /// The value under the first of `names` that is there. `default` is that of `transformers`,
    /// whose files leave out what equals it.
    pub(crate) fn get<V: DeserializeOwned>(&self, names: &[&str], default: V) -> Result<V> {
        let found = names.iter().find_map(|name| self.0.get_key_value(*name));
        found.map_or(Ok(default), |(name, value)| {
            V::deserialize(value).map_err(|error| Error::invalid(name, error))
        })
    }

    /// Fails if one of these keys has another value than the one that switches its feature off.
    #[cfg(feature = "nn")]
    pub(crate) fn require_plain<const N: usize>(&self, plain: [(&str, Value); N]) -> Result<()> {
        for (key, plain) in plain {
            if let Some(value) =
                self.0.get(key).filter(|&value| *value != plain && !value.is_null())
            {
                return Err(Error::invalid(key, format_args!("{value} is not supported")));
            }
        }
        Ok(())
    }

    /// The values of a key that may have one, a list of them, or none.
    pub(crate) fn list<V: DeserializeOwned>(&self, name: &str) -> Result<Vec<V>> {
        match self.0.get(name) {
            Some(Value::Array(_)) => self.get(&[name], Vec::new()),
            _ => self.get::<Option<V>>(&[name], None).map(Vec::from_iter),
        }
    }

    /// Those of a key's tokens that the model has. Small models often keep GPT-2's, which they lack.
    pub(crate) fn tokens(&self, name: &str, vocabulary: usize) -> Result<Vec<u32>> {
        let listed = self.list::<i64>(name)?.into_iter();
        let tokens = listed.filter_map(|token| u32::try_from(token).ok());
        Ok(tokens.filter(|&token| (token as usize) < vocabulary).collect())
    }
}
