use dist_comm::Group;
use dist_core::Result;

use crate::{Config, agreement};

/// A job's ranks, arranged as replicas × pipeline stages × tensor-parallel ranks.
///
/// Neighbouring ranks share a layer, then a pipeline, so that the busiest traffic stays on one host.
#[derive(Debug)]
pub struct Mesh {
    pub(crate) config: Config,
    pub(crate) world: Group,
    /// The ranks that hold the same part of the model, parameter servers included.
    pub(crate) data: Group,
    pub(crate) pipeline: Group,
    /// The pipeline's ranks again, for tied weights, whose tags must not meet the executor's.
    pub(crate) ties: Group,
    pub(crate) tensor: Group,
}

impl Mesh {
    /// Collective: checks `config`, and that every rank has the same one, and arranges `group`.
    /// The mesh's traffic never crosses `group`'s own.
    pub fn new(group: &Group, config: &Config) -> Result<Self> {
        config.validate(group.size()).inspect_err(|error| group.abort(error))?;
        agreement::same_config(group, config)?;
        let (rank, per_replica) = (group.rank(), config.stages * config.tensor);
        let in_pipeline = rank / per_replica * config.tensor + rank % config.tensor;
        Ok(Self {
            config: config.clone(),
            world: group.split(0, 0)?,
            data: group.split(rank % per_replica, 0)?,
            pipeline: group.split(in_pipeline, 0)?,
            ties: group.split(in_pipeline, 0)?,
            tensor: group.split(rank / config.tensor, 0)?,
        })
    }

    /// The ranks that split each layer with this one. Build tensor-parallel layers on it.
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

    /// The ranks of the data group among which each parameter is shared out.
    pub(crate) fn owners(&self) -> std::ops::Range<usize> {
        if self.config.servers > 0 { self.workers()..self.data.size() } else { 0..self.data.size() }
    }

    /// Passes a result on, and ends the job if it is an error: the other ranks would wait.
    pub(crate) fn or_abort<R>(world: &Group, result: Result<R>) -> Result<R> {
        result.inspect_err(|error| world.abort(error))
    }
}
