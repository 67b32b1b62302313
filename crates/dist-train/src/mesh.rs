use std::collections::BTreeMap;

use dist_comm::Group;
use dist_core::{Error, Result};

use crate::agreement::same_everywhere;
use crate::config::Config;

/// A job's ranks, arranged as replicas × pipeline stages × tensor-parallel ranks, like PyTorch's
/// `DeviceMesh`. It also carries the config that a trainer runs with.
///
/// Neighbouring ranks share a layer, then a pipeline, so that the busiest traffic stays on one
/// host.
#[derive(Debug)]
pub struct Mesh {
    pub(crate) config: Config,
    /// The group that the user gave. The trainer makes no call on it, and only watches the user's.
    pub(crate) given: Group,
    pub(crate) world: Group,
    /// The ranks that hold the same part of the model, parameter servers included.
    pub(crate) data: Group,
    pub(crate) pipeline: Group,
    /// The pipeline's ranks again, for tied weights, whose tags must not meet the executor's.
    pub(crate) ties: Group,
    pub(crate) tensor: Group,
}

impl Mesh {
    /// Collective: arranges the ranks of `group` as `config` asks. It fails if the config is
    /// invalid for that many ranks, or if the ranks' configs differ in more than `threads`. The
    /// mesh has groups of its own, so its messages never mix with those on `group`.
    pub fn new(group: &Group, config: &Config) -> Result<Self> {
        config.validate(group.size()).inspect_err(|error| group.abort(error))?;
        same_config(group, config)?;
        let rank = group.rank();
        let per_replica = config.stages * config.tensor;
        let in_pipeline = rank / per_replica * config.tensor + rank % config.tensor;
        Ok(Self {
            config: config.clone(),
            given: group.clone(),
            world: group.split(0, 0)?,
            data: group.split(rank % per_replica, 0)?,
            pipeline: group.split(in_pipeline, 0)?,
            ties: group.split(in_pipeline, 0)?,
            tensor: group.split(rank / config.tensor, 0)?,
        })
    }

    /// Returns the tensor-parallel group: the ranks that split each layer with this one. Build
    /// tensor-parallel layers on it.
    pub fn tensor_group(&self) -> &Group {
        &self.tensor
    }

    pub(crate) fn groups(&self) -> [&Group; 5] {
        [&self.world, &self.data, &self.pipeline, &self.ties, &self.tensor]
    }

    /// The ranks of the data group that compute gradients. They come first.
    pub(crate) fn workers(&self) -> usize {
        self.data.size() - self.config.servers
    }

    /// The ranks of the data group that hold the shards of the parameters.
    pub(crate) fn owners(&self) -> std::ops::Range<usize> {
        if self.config.servers > 0 { self.workers()..self.data.size() } else { 0..self.data.size() }
    }

    /// Passes a result on, and ends the job if it is an error: the other ranks would wait.
    pub(crate) fn or_abort<R>(world: &Group, result: Result<R>) -> Result<R> {
        result.inspect_err(|error| world.abort(error))
    }
}

fn same_config(group: &Group, config: &Config) -> Result<()> {
    let values: BTreeMap<String, serde_json::Value> =
        serde_json::to_value(config).and_then(serde_json::from_value).map_err(Error::external)?;
    // Hosts may differ in their cores.
    let shared = values.into_iter().filter(|(key, _)| key != "threads");
    let description = shared.map(|(key, value)| (key, value.to_string())).collect();
    same_everywhere(group, "configurations", &description)
}
